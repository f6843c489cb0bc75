"""Stands in for NVRTC. On a GPU each form of map and matmul is a compilation of its own, and the
harnesses meet thousands of forms, which would take g++ most of an hour.

So the emulator reads the macros that bound_form.h defines out of a source, and hands their numbers
to one build of the rest. That runs the form's own text through the kernel's own code. It does not
show that the text compiles, or what a compiler makes of it: test_forms.py and test_nvrtc.py do,
for a sample.
"""

import re
from functools import cache
from itertools import accumulate, chain

from support.emulator import build

from graph.engines.program import FORMULA_IDS

_HEADER = (build.HERE / "bound_form.h").read_text()
_BOUND = re.findall(r"^#define (\w+).*(?:section|ROWS_OF)\(\d", _HEADER, re.MULTILINE)
_DEFINITION = re.compile(rf"^#define ({'|'.join(_BOUND)})(?:\(X\))? (.*)\n", re.MULTILINE)


def _numbers(definition):
    words = re.findall(r"formula_(\w+)|(\d+)", definition)
    return [FORMULA_IDS[formula] if formula else int(number) for formula, number in words]


def compiled_image(text):
    return bytes(build.module(text))


def bound_image(text):
    """As driver.cpp takes it: the path of a library, and on a second line the form's numbers."""
    form, marker, rest = text.partition("#line 1")
    definitions = dict(_DEFINITION.findall(form))
    if not (marker and definitions):
        return compiled_image(text)
    sections = [_numbers(definitions.get(name, "")) for name in _BOUND]
    offsets = accumulate(map(len, sections), initial=len(sections) + 1)
    numbers = " ".join(map(str, chain(offsets, *sections)))
    return bytes(_shared_build(_DEFINITION.sub("", form), marker + rest)) + f"\n{numbers}".encode()


@cache
def _shared_build(unbound, rest):
    types = "".join(re.findall(r"#define (?:PK_REAL_BITS|INTEGERS) .*\n", unbound))
    formulas = build.module(types + (build.HERE / "formulas.cpp").read_text())
    return build.module(f'{unbound}#include "bound_form.h"\n{rest}', formulas)
