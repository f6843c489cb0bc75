"""Translates C's expressions, and the names of its types."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np
from operators import binary, unary
from pycparser import c_ast
from values import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    UINT,
    ULONG,
    USHORT,
    VOID,
    Type,
    Unsupported,
    Value,
    array_of,
    bit_cast,
    call,
    common_type,
    constant,
    convert,
    pointer_to,
    select,
)

SCALAR_TYPES = {
    "void": VOID,
    "_Bool": BOOL,
    "unsigned short": USHORT,
    "int": INT,
    "unsigned": UINT,
    "long long": LONG,
    "unsigned long long": ULONG,
    "float": FLOAT,
    "double": DOUBLE,
}
_MATHS = {"sqrt": "sqrt", "fabs": "abs", "copysign": "copysign", "fma": "fma"}


@dataclass
class Scope:
    """What the names at some place of the source stand for."""

    types: dict[str, Type]
    call: Callable[[str, list[Value]], Value]
    """Translates a call of a function that the source defines."""
    names: ChainMap[str, Value] = field(default_factory=ChainMap)

    def inner(self) -> Scope:
        return replace(self, names=self.names.new_child())

    def type_of(self, node: c_ast.Node) -> Type:
        match node:
            case c_ast.TypeDecl() | c_ast.Typename() | c_ast.Decl():
                return self.type_of(node.type)
            case c_ast.IdentifierType():
                name = " ".join(node.names)
                if name not in self.types:
                    raise Unsupported(f"the type {name}")
                return self.types[name]
            case c_ast.PtrDecl():
                return pointer_to(self.type_of(node.type))
            case c_ast.ArrayDecl():
                return array_of(self.type_of(node.type), self.integer(node.dim) if node.dim else 0)
        raise Unsupported(f"a type of the kind {type(node).__name__}")

    def integer(self, node: c_ast.Node) -> int:
        known = self.value(node).known
        if known is None:
            raise Unsupported("a size that is not a constant")
        return int(known)

    def condition(self, node: c_ast.Node) -> Value:
        return convert(self.value(node), BOOL)

    def value(self, node: c_ast.Node) -> Value:
        match node:
            case c_ast.Constant():
                return _literal(node.value.lower())
            case c_ast.ID():
                if node.name not in self.names:
                    raise Unsupported(f"the undeclared name {node.name}")
                return self.names[node.name]
            case c_ast.Cast():
                return convert(self.value(node.expr), self.type_of(node.to_type))
            case c_ast.UnaryOp():
                return self._unary(node.op, node.expr)
            case c_ast.BinaryOp():
                a, b = self.value(node.left), self.value(node.right)
                if node.op == "+" and a.type.kind == "array" and a.type.element:
                    return Value(pointer_to(a.type.element), "", into=(a, b))
                return binary(node.op, a, b)
            case c_ast.TernaryOp():
                return self._conditional(node)
            case c_ast.ArrayRef():
                return _element(self.value(node.name), self.value(node.subscript))
            case c_ast.StructRef(type="."):
                whole, member = self.value(node.name), node.field.name
                return Value(whole.type.members[member], f"{whole.text}.{member}")
            case c_ast.FuncCall(name=c_ast.ID()):
                return self._call(node.name.name, [self.value(it) for it in node.args or ()])
        raise Unsupported(f"an expression of the kind {type(node).__name__}")

    def initial(self, node: c_ast.Node, type_: Type) -> Value:
        """The value that a declaration's initialiser gives."""
        if not isinstance(node, c_ast.InitList):
            return convert(self.value(node), type_)
        types = list(type_.members.values())
        if type_.kind == "array" and type_.element:
            types = [type_.element] * (type_.length or len(node.exprs))
            type_ = array_of(type_.element, len(types))
        if len(types) != len(node.exprs):
            raise Unsupported("an initialiser that does not list every element")
        parts = [self.initial(*pair) for pair in zip(node.exprs, types)]
        is_table = type_.kind == "array" and all(part.known is not None for part in parts)
        return replace(call(type_, type_.wgsl, *parts), known=parts if is_table else None)

    def _unary(self, symbol: str, operand: c_ast.Node) -> Value:
        if symbol == "sizeof":
            is_type = isinstance(operand, c_ast.Typename)
            type_ = self.type_of(operand) if is_type else self.value(operand).type
            return constant(ULONG, _size_of(type_))
        value = self.value(operand)
        if symbol != "*":
            return unary(symbol, value)
        if value.type.kind == "pointer" and value.type.element and not value.into:
            return Value(value.type.element, f"(*{value.text})")
        return _element(value, constant(INT, 0))

    def _conditional(self, node: c_ast.TernaryOp) -> Value:
        a, b = self.value(node.iftrue), self.value(node.iffalse)
        type_ = common_type(a.type, b.type)
        return select(self.condition(node.cond), convert(a, type_), convert(b, type_))

    def _call(self, name: str, arguments: list[Value]) -> Value:
        if name == "bit_cast":
            return bit_cast(*arguments)
        if name.removesuffix("f") not in _MATHS:
            return self.call(name, arguments)
        type_ = FLOAT if name.endswith("f") else DOUBLE
        function = f"{type_.prefix}_{_MATHS[name.removesuffix('f')]}"
        return call(type_, function, *(convert(argument, type_) for argument in arguments))


def _size_of(type_: Type) -> int:
    if type_.kind == "array" and type_.element:
        return type_.length * _size_of(type_.element)
    if not type_.bits:
        raise Unsupported(f"the size of {type_.wgsl}")
    return type_.bits // 8


def _element(array: Value, index: Value) -> Value:
    if array.into:
        return _element(array.into[0], binary("+", array.into[1], index))
    if array.type.kind != "array" or not array.type.element:
        raise Unsupported("an index into a pointer whose length no prototype gives")
    index = convert(index, INT)
    if index.known is not None and not 0 <= index.known < array.type.length:
        raise Unsupported(f"the index {index.known} in an array of {array.type.length}")
    if array.known is None:
        return Value(array.type.element, f"{array.text}[{index.text}]")
    # A driver would copy an array to each thread's own memory in order to index it.
    chosen: Value = array.known[0]
    for place, entry in enumerate(array.known[1:], 1):
        chosen = select(binary("==", index, constant(INT, place)), entry, chosen)
    return chosen


def _literal(text: str) -> Value:
    """The text gives the type, since pycparser 2 calls every hexadecimal double a float."""
    is_hex = text.startswith("0x")
    is_float = "p" in text if is_hex else "." in text or "e" in text
    if text[-1] in "'\"" or (text.endswith("l") and is_float):
        raise Unsupported(f"the literal {text}")
    if is_float and not text.endswith("f"):
        return constant(DOUBLE, float.fromhex(text) if is_hex else float(text))
    if is_float:
        exact = Fraction(float.fromhex(text[:-1]) if is_hex else text[:-1])
        return constant(FLOAT, _nearest_float32(exact))
    digits = text.rstrip("ul")
    suffix = text[len(digits) :]
    if suffix.count("l") == 1:
        raise Unsupported(f"the literal {text}")
    number = int(digits, 16 if is_hex else 8 if digits[0] == "0" else 10)
    for type_ in (LONG, ULONG) if "l" in suffix else (INT, UINT, LONG, ULONG):
        is_signed = type_.kind == "i"
        is_allowed = not is_signed if "u" in suffix else is_signed or digits[0] == "0"
        if is_allowed and number < 2 ** (type_.bits - is_signed):
            return constant(type_, number)
    raise Unsupported(f"the literal {text}")


def _nearest_float32(exact: Fraction) -> np.float32:
    """By way of a double it would be rounded twice."""
    last_place = Fraction(2) ** max(int(np.frexp(float(exact))[1]) - 24, -149)
    return np.float32(float(round(exact / last_place) * last_place))
