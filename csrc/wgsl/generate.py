"""Writes the WGSL library: the base library of this folder, and the translation of library.c.

    python generate.py FLOAT32_BUILD FLOAT64_BUILD OUTPUT

The builds are preprocessed C, in the subset that the shared headers use. Anything else is an
error that names the construct. In the output, a blank line ends each definition.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from pathlib import Path

from expressions import SCALAR_TYPES, Scope
from pycparser import CParser, c_ast
from statements import Body, indented, located, walk
from values import INT, VOID, Type, Unsupported, Value, bit_cast, call, constant, convert

BASE_FILES = ("int64.wgsl", "float32.wgsl", "subnormals.wgsl", "float64.wgsl")


class Build:
    """One preprocessed source, whose functions and structs all get `suffix` after their names."""

    def __init__(self, source: str, suffix: str) -> None:
        self.suffix = suffix
        self.scope = Scope(dict(SCALAR_TYPES), self._call)
        self.definitions: dict[str, str] = {}
        self.functions: dict[str, c_ast.FuncDef] = {}
        self.prototypes: dict[str, c_ast.FuncDecl] = {}
        self._open: set[str] = set()
        for node in CParser().parse(source).ext:
            with located(node):
                self._declare(node)
        for name, node in self.functions.items():
            if not any(map(_is_void_pointer, walk(self.prototypes[name]))):
                with located(node):
                    self._define(name, ())

    def _declare(self, node: c_ast.Node) -> None:
        match node:
            case c_ast.FuncDef():
                self.functions[node.decl.name] = node
                self.prototypes.setdefault(node.decl.name, node.decl.type)
            case c_ast.Decl(type=c_ast.FuncDecl()):
                self.prototypes[node.name] = node.type
            case c_ast.Decl(type=c_ast.Enum()):
                self._enum(node.type)
            case c_ast.Typedef(type=c_ast.TypeDecl(type=c_ast.Enum())):
                self._enum(node.type.type)
                self.scope.types[node.name] = INT
            case c_ast.Typedef(type=c_ast.TypeDecl(type=c_ast.Struct())):
                self._struct(node.name, node.type.type)
            case c_ast.Typedef():
                self.scope.types[node.name] = self.scope.type_of(node.type)
            case _:
                raise Unsupported(f"a global of the kind {type(node).__name__}")

    def _enum(self, node: c_ast.Enum) -> None:
        number = -1
        for entry in node.values.enumerators:
            number = self.scope.integer(entry.value) if entry.value else number + 1
            self.scope.names[entry.name] = constant(INT, number)
            self.definitions[entry.name] = f"const {entry.name} = {number};"

    def _struct(self, name: str, node: c_ast.Struct) -> None:
        members = {member.name: self.scope.type_of(member) for member in node.decls}
        type_ = self.scope.types[name] = Type(name + self.suffix, kind="struct", members=members)
        lines = indented([f"{member}: {it.wgsl}," for member, it in members.items()])
        self.definitions[type_.wgsl] = "\n".join([f"struct {type_.wgsl} {{", *lines, "}"])

    def _parameters(self, name: str) -> dict[str, Type]:
        """The names are those of the definition, and the types those of the last prototype."""
        named, typed = self.functions[name].decl.type.args or (), self.prototypes[name].args or ()
        return {a.name: self.scope.type_of(b) for a, b in zip(named, typed) if a.name}

    def _call(self, name: str, arguments: list[Value]) -> Value:
        if name not in self.functions:
            raise Unsupported(f"a call of {name}, which the source does not define")
        passed, nulls = [], []
        for (parameter, type_), value in zip(
            self._parameters(name).items(), arguments, strict=True
        ):
            if type_.kind == "pointer" and value.known is not None and not value.known:
                nulls.append(parameter)
            elif value.into:
                raise Unsupported("an argument that points into an array")
            else:
                passed.append(convert(value, type_))
        match self.functions[name].body.block_items:
            case [c_ast.Return(expr=c_ast.FuncCall(name=c_ast.ID(name="bit_cast")))]:
                return bit_cast(*passed)
        result = self.scope.type_of(self.prototypes[name].type)
        return call(result, self._define(name, nulls), *passed)

    def _define(self, name: str, nulls: Sequence[str]) -> str:
        """WGSL has no null pointer, so a function has a version for each set of null arguments."""
        full_name = "_without_".join([name, *nulls]) + self.suffix
        if full_name in self.definitions:
            return full_name
        if name in self._open:
            raise Unsupported(f"the recursion of {name}")
        self._open.add(name)
        node, result = self.functions[name].body, self.scope.type_of(self.prototypes[name].type)
        body, scope = Body(node, result), self.scope.inner()
        _check_effects(self.prototypes[name], result)
        declared, lines = [], []
        for parameter, type_ in self._parameters(name).items():
            given = f"{parameter}_given" if parameter in body.assigned else f"{parameter}_"
            known = parameter not in nulls if type_.kind == "pointer" else None
            scope.names[parameter] = Value(type_, given, known)
            if parameter in body.assigned:
                lines += body.bind(parameter, scope.names[parameter], scope)
            if parameter not in nulls:
                declared.append(f"{given}: {type_.wgsl}")
        lines += body.block(node, scope)
        returns = "" if result == VOID else f" -> {result.wgsl}"
        head = f"fn {full_name}({', '.join(declared)}){returns} {{"
        self.definitions[full_name] = "\n".join([head, *indented(lines), "}"])
        self._open.remove(name)
        if re.search(r"\bf(32|64)_fma\(", self.definitions[full_name]):
            raise Unsupported("a fused multiply-add", node.coord)
        return full_name


def _check_effects(prototype: c_ast.FuncDecl, result: Type) -> None:
    """Both sides of a select are evaluated, and an array is passed as a copy."""
    for parameter in prototype.args or ():
        if isinstance(parameter.type, c_ast.ArrayDecl) and "const" not in parameter.quals:
            raise Unsupported("an array parameter that is not const", parameter.coord)
        is_output = isinstance(parameter.type, c_ast.PtrDecl) and "const" not in parameter.quals
        if is_output and result != VOID:
            raise Unsupported("a function with both a result and an output", parameter.coord)


def _is_void_pointer(node: c_ast.Node) -> bool:
    match node:
        case c_ast.PtrDecl(type=c_ast.TypeDecl(type=c_ast.IdentifierType(names=["void"]))):
            return True
    return False


def base_definitions() -> list[str]:
    text = "".join((Path(__file__).parent / name).read_text() for name in BASE_FILES)
    code = "\n".join(line for line in text.splitlines() if line and not line.startswith("//"))
    return re.split(r"\n(?=[a-z])", code)


def main(float32_build: str, float64_build: str, output: str) -> None:
    translated: dict[str, str] = {}
    try:
        for path, suffix in ((float32_build, ""), (float64_build, "_f64")):
            for name, text in Build(Path(path).read_text(), suffix).definitions.items():
                if translated.setdefault(name, text) != text:
                    raise Unsupported(f"{name}, which differs between the two builds")
    except Unsupported as error:
        construct, *place = error.args
        sys.exit(f"{place[0] if place else path}: error: WGSL has no translation of {construct}")
    Path(output).write_text("\n\n".join([*base_definitions(), *translated.values()]) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
