"""C's types, and values of them as WGSL expressions, with C's conversions."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np


class Unsupported(Exception):
    """Some C that has no translation. Its arguments are the construct and then its place."""


@dataclass(frozen=True)
class Type:
    wgsl: str
    bits: int = 0
    """Of a scalar. Other types have none."""
    kind: str = ""
    """NumPy's letter for a scalar, or "array", "pointer" or "struct"."""
    element: Type | None = None
    length: int = 0
    members: dict[str, Type] = field(default_factory=dict, compare=False)

    @property
    def prefix(self) -> str:
        """How the names of its operations start in the base library."""
        return f"{self.kind}{self.bits}"


VOID = Type("")
BOOL = Type("bool", 8, "b")
USHORT = Type("u32", 16, "u")
INT, UINT = Type("i32", 32, "i"), Type("u32", 32, "u")
LONG, ULONG = Type("I64", 64, "i"), Type("I64", 64, "u")
FLOAT, DOUBLE = Type("f32", 32, "f"), Type("F64", 64, "f")
BIT_CASTS = {FLOAT: UINT, UINT: FLOAT, DOUBLE: ULONG, ULONG: DOUBLE}


def array_of(element: Type, length: int) -> Type:
    return Type(f"array<{element.wgsl}, {length}>", kind="array", element=element, length=length)


def pointer_to(element: Type) -> Type:
    return Type(f"ptr<function, {element.wgsl}>", kind="pointer", element=element)


@dataclass(frozen=True)
class Value:
    """An expression that has no side effect, and needs no more parentheses."""

    type: Type
    text: str
    known: Any = None
    """A constant's number, a constant array's values, or whether a pointer is not null."""
    into: tuple[Value, Value] | None = None
    """For a pointer into an array, that array and the index."""


def as_numpy(type_: Type, number: Any) -> Any:
    """Converts a number as C does."""
    if type_ == BOOL:
        return np.bool_(number != 0)
    if type_.kind == "f":
        return np.array(number).astype(f"f{type_.bits // 8}")[()]
    unsigned = np.array(int(number) % 2**type_.bits, f"u{type_.bits // 8}")
    return unsigned.view(f"{type_.kind}{type_.bits // 8}")[()]


def constant(type_: Type, number: Any) -> Value:
    known = as_numpy(type_, number)
    bits = int(known.view(f"u{type_.bits // 8}"))
    if type_ == BOOL:
        text = "true" if known else "false"
    elif type_.bits == 64:
        text = f"{type_.wgsl}({bits & 0xFFFFFFFF:#x}u, {bits >> 32:#x}u)"
    elif type_ == INT:
        text = f"{known}i" if known >= 0 else f"i32({known})"
    elif type_ != FLOAT:
        text = f"{bits:#x}u"
    elif 2.0**-126 <= abs(float(known)) < math.inf:
        text = f"{float(known)!r}f"
    else:
        # A literal cannot be NaN or infinite, and may lose a subnormal or the sign of a zero: Mesa
        # turns select(0.0, -1.0, c) into -f32(c).
        text = f"f32_from_bits({bits:#x}u)"
    return Value(type_, text, known)


def call(type_: Type, function: str, *arguments: Value) -> Value:
    return Value(type_, f"{function}({', '.join(argument.text for argument in arguments)})")


def select(condition: Value, chosen: Value, other: Value) -> Value:
    if condition.known is not None:
        return chosen if condition.known else other
    return call(chosen.type, "select", other, chosen, condition)


def promoted(type_: Type) -> Type:
    if not type_.bits:
        raise Unsupported(f"arithmetic on a value of type {type_.wgsl or 'void'}")
    return INT if type_.bits < 32 else type_


def common_type(a: Type, b: Type) -> Type:
    """C's usual arithmetic conversions."""
    return max(promoted(a), promoted(b), key=[INT, UINT, LONG, ULONG, FLOAT, DOUBLE].index)


def convert(value: Value, to: Type) -> Value:
    source = value.type
    if source == to:
        return value
    if source.kind == "pointer" and to == BOOL and value.known is not None:
        return constant(BOOL, value.known)
    if not (source.bits and to.bits):
        raise Unsupported(f"a conversion from {source.wgsl} to {to.wgsl}")
    if value.known is not None:
        return constant(to, value.known)
    if source == BOOL:
        return select(value, constant(to, 1), constant(to, 0))
    if to == BOOL:
        return negation(equal(value, constant(source, 0)))
    if to.kind == "f":
        if source.kind != "f":
            value = convert(value, LONG if source.kind == "i" else ULONG)
        return call(to, f"{to.prefix}_from_{value.type.prefix}", value)
    if source.kind == "f":
        return convert(call(LONG, "i64_from_f64", convert(value, DOUBLE)), to)
    return _convert_integer(value, to)


def _convert_integer(value: Value, to: Type) -> Value:
    if to.bits == 64:
        if value.type == INT:
            return call(to, "i64_from_i32", value)
        return Value(to, value.text if value.type.bits == 64 else f"I64({value.text}, 0u)")
    word = f"{to.wgsl}({value.text}{'.x' if value.type.bits == 64 else ''})"
    return Value(to, f"({word} & 0xffffu)" if to == USHORT else word)


def bit_cast(value: Value) -> Value:
    to = BIT_CASTS[value.type]
    if value.known is not None:
        return constant(to, value.known.view(f"{to.kind}{to.bits // 8}"))
    return Value(to, value.text) if to.bits == 64 else call(to, f"bitcast<{to.wgsl}>", value)


def negation(condition: Value) -> Value:
    if condition.known is not None:
        return constant(BOOL, not condition.known)
    return Value(BOOL, f"(!{condition.text})")


def equal(a: Value, b: Value) -> Value:
    """Of two values of one type."""
    if a.type.kind == "f":
        return call(BOOL, f"{a.type.prefix}_equal", a, b)
    if a.type.bits == 64:
        return call(BOOL, "i64_equal", a, b)
    return Value(BOOL, f"({a.text} == {b.text})")
