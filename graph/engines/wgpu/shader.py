"""The WGSL of a grid: its function, the accessors of its operands, and an entry point.

Every buffer is bound once, whole and writable, as an array of words. WebGPU forbids two writable
bindings that overlap, and operands often share a buffer. An operand that lies across several pages
chooses among them at each access.
"""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path
from typing import NamedTuple

from graph.engines.wgpu import library

TYPES = {"float32": "f32", "float64": "f64", "int64": "i64", "bool": "bool", "bfloat16": "bf16"}
"""By a dtype's name, what the library's functions call it."""
_MACRO = re.compile(r"\b[A-Z][A-Z_]*\b")


class Signature(NamedTuple):
    """What a grid's source depends on, apart from where its tensors lie."""

    function: str
    by_groups: bool
    tensors: tuple[tuple[str, str], ...]
    """Their names and dtypes."""
    absent: tuple[str, ...]
    numbers: tuple[tuple[str, str], ...]
    """The names and types of its own fields in `args`."""
    macros: tuple[tuple[str, str], ...]


class Form(NamedTuple):
    """All that a grid's source depends on."""

    signature: Signature
    bindings: tuple[tuple[int, ...], ...]
    """For each tensor, the bindings of the pages that it touches, in order."""
    bundled: int = 0
    """In a bundle, how many grids its table has room for. Each tensor then has all bindings."""

    def fields(self) -> list[tuple[str, str]]:
        parts = ("start", "page") if self.bundled else ("start",)
        places = [f"{name}_{part}" for part in parts for name, _ in self.signature.tensors]
        return [*self.signature.numbers, *[(it, "i32") for it in ("fault", *places, "first_group")]]


class _Storage(NamedTuple):
    """How an element `at` is read from the words of a page, and how `value` is written there."""

    type: str
    itemsize: int
    load: str
    store: str


def _part_of_a_word(bits: int, kind: str, decoded: str, encoded: str) -> _Storage:
    """Other threads write the rest of the word, so a store takes atomics."""
    word, shift = f"at / {32 // bits}u", f"(at % {32 // bits}u * {bits}u)"
    load = decoded.format(f"extractBits(READ({word}), {shift}, {bits}u)")
    clear = f"atomicAnd(&PAGE[{word}], ~({2**bits - 1}u << {shift}));"
    return _Storage(
        kind, bits // 8, load, f"{clear} atomicOr(&PAGE[{word}], {encoded} << {shift});"
    )


_PAIR = (
    "vec2(READ(2u * at), READ(2u * at + 1u))",
    "WRITE(2u * at, value.x); WRITE(2u * at + 1u, value.y);",
)
_STORAGE = {
    "float32": _Storage("f32", 4, "bitcast<f32>(READ(at))", "WRITE(at, bitcast<u32>(value));"),
    "float64": _Storage("F64", 8, *_PAIR),
    "int64": _Storage("I64", 8, *_PAIR),
    "bool": _part_of_a_word(8, "bool", "{} != 0u", "u32(value)"),
    "bfloat16": _part_of_a_word(16, "f32", "pk_from_bfloat16({})", "pk_to_bfloat16(value)"),
}

# The high half of the status word's limit is always zero, which the driver cannot know.
_MAIN = """
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3u, @builtin(local_invocation_index) lane: u32) {{
    {}opaque_zero = load_status(2).y;
    let group = args.first_group + i32(id.x);
    {}
}}"""
_BY_THREADS = """let thread = u32(group) * u32(THREADS) + lane;
    if (load_status(0).x == 0u && thread < u32(args.threads)) {{ {}(i32(thread)); }}"""
_BY_GROUPS = """if (lane == 0u) {{ fault_seen = load_status(0).x; }}
    if (workgroupUniformLoad(&fault_seen) == 0u) {{ {}(group, i32(lane)); }}"""

_ALONE = "@group(0) @binding(0) var<uniform> args: Args;"
_IN_A_BUNDLE = """
struct Bundle {{ first_group: i32, count: i32, @align(16) grids: array<Args, {}> }}
@group(0) @binding(0) var<uniform> bundle: Bundle;
var<private> args: Args;"""


@cache
def _kernels() -> dict[str, str]:
    """The definitions of all files in shaders/, which share one namespace."""
    paths = sorted(Path(__file__).with_name("shaders").glob("*.wgsl"))
    return library.split("\n".join(path.read_text("utf-8") for path in paths))


def source(form: Form, unflushed: bool) -> str:
    function, by_groups, tensors, absent, _, listed_macros = form.signature
    call = (_BY_GROUPS if by_groups else _BY_THREADS).format(function)
    main = _MAIN.format("find_grid(i32(id.x));\n    " if form.bundled else "", call)
    named = {**_kernels(), "main": main}
    for (name, dtype), bindings in zip(tensors, form.bindings):
        named |= _accessors(name, dtype, bindings, bool(form.bundled))
    for name in absent:
        named |= _accessors(name, "float32", None, False)
    macros = dict(listed_macros)

    def expanded(name: str) -> str:
        return _MACRO.sub(lambda word: macros.get(word[0], word[0]), named[name])

    used = sorted(library.closure(["main", "Axes"], named.keys(), expanded))
    text = "\n".join(map(expanded, used))
    pages = sorted({page for bindings in form.bindings for page in bindings})
    fields = "".join(f"    {name}: {kind},\n" for name, kind in form.fields())
    uniform = _IN_A_BUNDLE.format(form.bundled) if form.bundled else _ALONE
    head = f"struct Args {{ @align(16)\n{fields}}}\n{uniform}\n"
    return library.link("\n".join([head, *(_page(page, text) for page in pages), text]), unflushed)


def _page(number: int, text: str) -> str:
    """Its binding, and the functions that read and write a word of it."""
    word, page = "u32", f"page{number}"
    read, write = f"{page}[at]", f"{page}[at] = value"
    if f"(&{page}[" in text:
        word = "atomic<u32>"
        read, write = f"atomicLoad(&{page}[at])", f"atomicStore(&{page}[at], value)"
    return (
        f"@group(0) @binding({number + 1}) var<storage, read_write> {page}: array<{word}>;\n"
        f"fn read{number}(at: u32) -> u32 {{ return {read}; }}\n"
        f"fn write{number}(at: u32, value: u32) {{ {write}; }}"
    )


def _accessors(
    name: str, dtype: str, bindings: tuple[int, ...] | None, bundled: bool
) -> dict[str, str]:
    """A tensor that was left out has no `bindings`."""
    storage, pages = _STORAGE[dtype], bindings or ()

    def in_its_page(statement: str) -> str:
        lines = [f"var at = u32(args.{name}_start + i);"] if pages else []
        for n, page in enumerate(pages):
            line = statement.replace("PAGE", f"page{page}")
            line = line.replace("READ", f"read{page}").replace("WRITE", f"write{page}")
            if n + 1 < len(pages):
                size = f"arrayLength(&page{page}) * 4u / {storage.itemsize}u"
                line = f"if (at < {size}) {{ {line} }} at -= {size};"
                line = f"if (args.{name}_page <= {n}) {{ {line} }}" if bundled else line
            lines.append(line)
        return "\n    ".join(lines)

    load = in_its_page(f"return {storage.load};") or f"return {storage.type}();"
    raising = in_its_page("atomicMax(&PAGE[2u * at + 1u], value); return;")
    return library.split(f"""
const has_{name} = {str(bindings is not None).lower()};
alias Type_{name} = {storage.type};
fn load_{name}(i: i32) -> {storage.type} {{\n    {load}\n}}
fn store_{name}(i: i32, value: {storage.type}) {{\n    {in_its_page(f"{storage.store} return;")}\n}}
fn raise_high_word_{name}(i: i32, value: u32) {{\n    {raising}\n}}""")
