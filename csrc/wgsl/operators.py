"""C's operators. Constants are folded here, and the base library does what WGSL cannot."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from values import (
    BOOL,
    UINT,
    Unsupported,
    Value,
    call,
    common_type,
    constant,
    convert,
    equal,
    negation,
    promoted,
)

_ARITHMETIC = {"+": "add", "-": "subtract", "*": "multiply", "/": "divide", "%": "remainder"}
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": np.fmod,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
}


def unary(symbol: str, value: Value) -> Value:
    if symbol == "!":
        return negation(convert(value, BOOL))
    value = convert(value, promoted(value.type))
    if symbol == "+":
        return value
    if symbol == "~":
        return binary("^", value, constant(value.type, -1))
    if symbol != "-":
        raise Unsupported(f"the operator {symbol} inside an expression")
    if value.type.kind != "f":
        return binary("-", constant(value.type, 0), value)
    if value.known is not None:
        return constant(value.type, -value.known)
    return call(value.type, f"{value.type.prefix}_negate", value)


def binary(symbol: str, a: Value, b: Value) -> Value:
    if symbol in ("&&", "||"):
        return _logical(symbol[0], convert(a, BOOL), convert(b, BOOL))
    if symbol in ("<<", ">>"):
        return _shift(symbol, convert(a, promoted(a.type)), convert(b, UINT))
    if symbol in (">", ">="):
        return binary(symbol.replace(">", "<"), b, a)
    if symbol == "!=":
        return negation(binary("==", a, b))
    type_ = common_type(a.type, b.type)
    a, b = convert(a, type_), convert(b, type_)
    if a.known is not None and b.known is not None:
        return _fold(symbol, a, b)
    if symbol in ("==", "<", "<="):
        return _compare(symbol, a, b)
    if type_.kind == "f":
        if symbol == "/" and _has_exact_reciprocal(b):
            symbol, b = "*", constant(type_, 1 / b.known)
        return call(type_, f"{type_.prefix}_{_ARITHMETIC[symbol]}", a, b)
    if type_.bits == 64 and symbol in _ARITHMETIC:
        return call(
            type_, f"{type_.prefix if symbol in '/%' else 'i64'}_{_ARITHMETIC[symbol]}", a, b
        )
    return Value(type_, f"({a.text} {symbol} {b.text})")


def _fold(symbol: str, a: Value, b: Value) -> Value:
    if symbol in ("/", "%") and a.type.kind != "f":
        if b.known == 0:
            raise Unsupported("an integer division by zero")
        if symbol == "/":
            return constant(a.type, (int(a.known) - int(np.fmod(a.known, b.known))) // int(b.known))
    with np.errstate(all="ignore"):
        result = _FOLDS[symbol](a.known, b.known)
    return constant(BOOL if symbol in ("==", "<", "<=") else a.type, result)


def _has_exact_reciprocal(value: Value) -> bool:
    if value.known is None:
        return False
    fraction, exponent = math.frexp(value.known)
    return abs(fraction) == 0.5 and abs(exponent) < 126


def _logical(symbol: str, a: Value, b: Value) -> Value:
    """Neither side has an effect, so both are evaluated and there is no branch."""
    for one, other in ((a, b), (b, a)):
        if one.known is not None:
            return one if bool(one.known) == (symbol == "|") else other
    return Value(BOOL, f"({a.text} {symbol} {b.text})")


def _shift(symbol: str, value: Value, places: Value) -> Value:
    type_ = value.type
    if places.known is not None and places.known >= type_.bits:
        raise Unsupported(f"a shift of {type_.bits} bits by {places.known} places")
    if value.known is not None and places.known is not None:
        return constant(type_, _FOLDS[symbol](int(value.known), int(places.known)))
    if type_.bits == 32:
        return Value(type_, f"({value.text} {symbol} {places.text})")
    function = "i64_shift_left" if symbol == "<<" else f"{type_.prefix}_shift_right"
    return call(type_, function, value, places)


def _compare(symbol: str, a: Value, b: Value) -> Value:
    prefix = a.type.prefix
    if symbol == "==":
        return equal(a, b)
    if a.type.kind == "f":
        return call(BOOL, f"{prefix}_less" if symbol == "<" else f"{prefix}_less_equal", a, b)
    if a.type.bits == 32:
        return Value(BOOL, f"({a.text} {symbol} {b.text})")
    less = f"{prefix}_less"
    return call(BOOL, less, a, b) if symbol == "<" else negation(call(BOOL, less, b, a))
