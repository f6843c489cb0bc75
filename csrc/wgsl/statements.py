"""Translates the body of a C function into lines of WGSL."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from expressions import Scope
from operators import binary
from pycparser import c_ast
from values import DOUBLE, INT, VOID, Type, Unsupported, Value, convert

_STEPS = {"++": "+", "p++": "+", "--": "-", "p--": "-"}
_MOST_UNROLLED = 32


def walk(node: c_ast.Node) -> Iterator[c_ast.Node]:
    yield node
    for child in node:
        yield from walk(child)


@contextmanager
def located(node: c_ast.Node) -> Iterator[None]:
    """Gives an error the node's place in the source, unless it has a more exact one."""
    try:
        yield
    except Unsupported as error:
        if len(error.args) == 1 and node.coord:
            error.args += (node.coord,)
        raise


def _change(node: c_ast.Node) -> tuple[c_ast.Node, str, c_ast.Node] | None:
    """The target, operator and operand of a node that assigns."""
    if isinstance(node, c_ast.Assignment):
        return node.lvalue, node.op[:-1], node.rvalue
    if isinstance(node, c_ast.UnaryOp) and node.op in _STEPS:
        return node.expr, _STEPS[node.op], c_ast.Constant("int", "1")
    return None


def assigned_names(body: c_ast.Node) -> set[str]:
    """The variables of which the body changes any part."""
    names = set()
    for target, _, _ in filter(None, map(_change, walk(body))):
        while isinstance(target, c_ast.ArrayRef | c_ast.StructRef):
            target = target.name
        if isinstance(target, c_ast.ID):
            names.add(target.name)
    return names


def indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Body:
    """Locals get a trailing underscore, since WGSL reserves hundreds of common words."""

    def __init__(self, body: c_ast.Node, result: Type) -> None:
        self.assigned = assigned_names(body)
        self.result = result

    def bind(self, name: str, value: Value, scope: Scope) -> list[str]:
        """Declares a variable, unless the name can simply stand for its value."""
        changes = name in self.assigned
        if not changes and (value.known is not None or value.into):
            if value.into:
                array, index = value.into
                scope.names[name] = Value(value.type, "", into=(array, Value(INT, f"{name}_")))
                return [f"let {name}_ = {convert(index, INT).text};"]
            scope.names[name] = value
            return []
        if value.type.kind == "pointer":
            raise Unsupported("a pointer that changes")
        scope.names[name] = Value(value.type, f"{name}_")
        return [f"{'var' if changes else 'let'} {name}_ = {value.text};"]

    def block(self, node: c_ast.Node | None, scope: Scope) -> list[str]:
        items = node.block_items if isinstance(node, c_ast.Compound) else node and [node]
        scope, lines = scope.inner(), list[str]()
        for item in items or ():
            lines += self.statement(item, scope)
            if lines and lines[-1].startswith("return"):
                break
        return lines

    def statement(self, node: c_ast.Node, scope: Scope) -> list[str]:
        with located(node):
            return self._statement(node, scope)

    def _statement(self, node: c_ast.Node, scope: Scope) -> list[str]:
        if _change(node):
            return self._assignment(node, scope)
        match node:
            case c_ast.Decl():
                type_ = scope.type_of(node)
                if "static" in node.storage and node.name in self.assigned:
                    raise Unsupported("a static variable that changes")
                zero = Value(type_, f"{type_.wgsl}()")
                value = scope.initial(node.init, type_) if node.init else zero
                return self.bind(node.name, value, scope)
            case c_ast.DeclList() | c_ast.ExprList():
                return [line for part in node for line in self.statement(part, scope)]
            case c_ast.Return() if node.expr:
                return [f"return {convert(scope.value(node.expr), self.result).text};"]
            case c_ast.If():
                return self._branch(node, scope)
            case c_ast.For() if node.cond and node.next:
                return self._unrolled(node, scope.inner()) or self._loop(node, scope.inner())
            case c_ast.FuncCall():
                return [f"{scope.value(node).text};"]
            case c_ast.Cast() if scope.type_of(node.to_type) == VOID:
                scope.value(node.expr)
                return []
        raise Unsupported(f"a statement of the kind {type(node).__name__}")

    def _assignment(self, node: c_ast.Node, scope: Scope) -> list[str]:
        change = _change(node)
        assert change
        target, symbol, operand = change
        lines = []
        if isinstance(operand, c_ast.Assignment):
            lines, operand = self._assignment(operand, scope), operand.lvalue
        place, value = scope.value(target), scope.value(operand)
        value = binary(symbol, place, value) if symbol else value
        return [*lines, f"{place.text} = {convert(value, place.type).text};"]

    def _branch(self, node: c_ast.If, scope: Scope) -> list[str]:
        condition = scope.condition(node.cond)
        if condition.known is not None:
            taken = self.block(node.iftrue if condition.known else node.iffalse, scope)
            return ["{", *indented(taken), "}"] if taken else []
        lines = [f"if {condition.text} {{", *indented(self.block(node.iftrue, scope))]
        if node.iffalse:
            lines += ["} else {", *indented(self.block(node.iffalse, scope))]
        return [*lines, "}"]

    def _unrolled(self, node: c_ast.For, scope: Scope) -> list[str] | None:
        """A short counted loop as straight code. One over doubles stays a loop, since each of
        their operations takes a driver long to compile."""
        step = _change(node.next)
        if not (step and isinstance(node.init, c_ast.DeclList) and len(node.init.decls) == 1):
            return None
        (counter,) = node.init.decls
        names = assigned_names(node.stmt)
        if getattr(step[0], "name", None) != counter.name or counter.name in names:
            return None
        changed = [scope.names[name].type for name in names if name in scope.names]
        if any(DOUBLE in (it, it.element, *it.members.values()) for it in changed):
            return None
        type_ = scope.type_of(counter)
        count, lines = scope.initial(counter.init, type_), list[str]()
        for _ in range(_MOST_UNROLLED + 1):
            scope.names[counter.name] = count
            goes_on = scope.condition(node.cond).known
            if count.known is None or goes_on is None:
                return None
            if not goes_on:
                return lines
            lines += ["{", *indented(self.block(node.stmt, scope)), "}"]
            operand = scope.value(step[2])
            count = convert(binary(step[1], count, operand) if step[1] else operand, type_)
        return None

    def _loop(self, node: c_ast.For, scope: Scope) -> list[str]:
        start = self.statement(node.init, scope) if node.init else []
        body = ["{", *indented(self.block(node.stmt, scope)), "}"]
        body += self.statement(node.next, scope)
        loop = [f"while {scope.condition(node.cond).text} {{", *indented(body), "}"]
        return ["{", *indented(start + loop), "}"]
