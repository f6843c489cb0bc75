"""The WGSL library of scalar functions, which the build translates from csrc/kernels/shared/.

It needs only core WGSL. `I64` is `long long` and `F64` is `double`, each a `vec2<u32>` with the low
word first. Every entry point must start by setting `opaque_zero` to a zero that it reads from a
buffer: that keeps the driver from rewriting the arithmetic. A storage buffer is safest. lavapipe
compiles a uniform's value into the shader if a branch or a loop's bound depends on it and on other
uniforms alone, and then the barrier is gone. The library offers:

- `formula_<name>_<t>`, for t in f32, f64 and i64: those of formulas.h and integer_formulas.h.
- `cast_<a>_to_<b>`, for a and b in f32, f64, i64, bool and bf16, which is a `u32` of stored bits.
- Each function, struct and enum constant of the headers that csrc/wgsl/library.c includes, under
  its C name, such as `pk_exp`, `pk_random_draw` or `PK_SUM_LANES`. Those of the float64 build end
  in `_f64`. An `int` is an `i32`, a pointer is a `ptr<function, T>`, and `hyper` is an
  `array<F64, PK_HYPER_COUNT>`. In place of a null pointer there are `pk_unclipped_grad_scale` and
  `pk_plain_sgd_update`. Functions that take a `void *` are left out.
- The base library in csrc/wgsl/, with `is_nan`, `opaque`, `infinity`, `nan`, `i64_from_i32`,
  `i64_less`, and correctly rounded arithmetic such as `f32_divide` and `f64_add`.

Mesa's lavapipe ends all loops of an invocation after 65,535 iterations in total. Arithmetic, casts
and most float32 formulas have no loop. A formula that works in double and an int64 division or
power take under 150 iterations, but a float64 remainder up to 3,000.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Set
from functools import cache, lru_cache
from pathlib import Path

from graph.engines import _kernels

_ALWAYS = ("opaque_zero", "I64", "F64")
_NAME = re.compile(r"(?<![\w.])[A-Za-z]\w*")
_COMMENT = re.compile("//.*")
_DEFINITION = re.compile(r"^(?=(?:fn|const|struct|alias|var<\w+>) )", re.MULTILINE)
_UNFLUSHED = "_unflushed"


def split(text: str) -> dict[str, str]:
    """The definitions in some WGSL, with no comments, by name. Each begins a line."""
    named = {}
    for definition in _DEFINITION.split(_COMMENT.sub("", text))[1:]:
        name = _NAME.findall(definition.split(None, 2)[1])[0]
        if name in named:
            raise ValueError(f"the WGSL defines {name} twice")
        named[name] = definition.strip()
    return named


def closure(roots: Iterable[str], names: Set[str], text_of: Callable[[str], str]) -> set[str]:
    """The roots, and all of `names` that their definitions lead to."""
    found, waiting = set(), [*roots]
    while waiting:
        if (name := waiting.pop()) not in found:
            found.add(name)
            waiting += names & _mentions(text_of(name))
    return found


@lru_cache(maxsize=4096)
def _mentions(text: str) -> frozenset[str]:
    return frozenset(_NAME.findall(_COMMENT.sub("", text)))


@cache
def definitions(unflushed: bool = False) -> dict[str, str]:
    """Every definition of the library, by name. `link` explains `unflushed`."""
    named = split(Path(_kernels.__file__).with_name("library.wgsl").read_text("utf-8"))
    for name in [name for name in named if name.endswith(_UNFLUSHED)]:
        variant = named.pop(name)
        if unflushed:
            named[name.removesuffix(_UNFLUSHED)] = variant.replace(_UNFLUSHED, "")
    return named


@cache
def constant(name: str) -> int:
    """The value of an enum constant of the C headers, such as `PK_SUM_CHUNK`."""
    return int(definitions()[name].removeprefix(f"const {name} = ").removesuffix(";"))


def link(source: str, unflushed: bool = False) -> str:
    """The source, followed by the definitions that it needs, so that its lines keep their numbers.

    With `unflushed`, float32 keeps its subnormals even where the driver flushes them to zero, at
    the price of a test and a rarely taken branch in each addition and multiplication.
    """
    named = definitions(unflushed)
    names = closure([*_ALWAYS, *named.keys() & _mentions(source)], named.keys(), named.__getitem__)
    return "\n\n".join([source, *(named[name] for name in sorted(names))]) + "\n"
