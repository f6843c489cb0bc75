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
from functools import cache, lru_cache
from pathlib import Path

from graph.engines import _kernels

_ALWAYS = ("opaque_zero", "I64", "F64")
_NAME = re.compile(r"(?<![\w.])[A-Za-z]\w*")
_UNFLUSHED = "_unflushed"


@cache
def definitions(unflushed: bool = False) -> dict[str, str]:
    """The whole library, by name, which is a definition's second word."""
    text = Path(_kernels.__file__).with_name("library.wgsl").read_text()
    named = {_NAME.findall(it.split(None, 2)[1])[0]: it for it in text.strip().split("\n\n")}
    for name in [name for name in named if name.endswith(_UNFLUSHED)]:
        variant = named.pop(name)
        if unflushed:
            named[name.removesuffix(_UNFLUSHED)] = variant.replace(_UNFLUSHED, "")
    return named


def _mentions(source: str) -> set[str]:
    return definitions().keys() & _NAME.findall(re.sub("//.*", "", source))


@cache
def _needs(name: str, unflushed: bool) -> frozenset[str]:
    """A definition and all that it depends on."""
    others = _mentions(definitions(unflushed)[name]) - {name}
    return frozenset([name]).union(*(_needs(other, unflushed) for other in others))


@lru_cache(maxsize=256)
def link(source: str, unflushed: bool = False) -> str:
    """The source, followed by the definitions that it needs. So its lines keep their numbers.

    With `unflushed`, float32 keeps its subnormals even where the driver flushes them to zero, at
    the price of a test and a rarely taken branch in each addition and multiplication.
    """
    names = {it for name in _mentions(source).union(_ALWAYS) for it in _needs(name, unflushed)}
    return "\n\n".join([source, *(definitions(unflushed)[name] for name in sorted(names))]) + "\n"
