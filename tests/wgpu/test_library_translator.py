"""The translator in csrc/wgsl/, on C that the shared headers do not have today."""

import ctypes
import importlib
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.wgsl import check, samples

SOURCES = Path(__file__).parents[2] / "csrc" / "wgsl"
# Functions of `long long a`, with `int i`, `unsigned u` and `unsigned short s` cut from it.
EXPRESSIONS = [
    "i < u + 1",
    "i + 0x80000000",
    "i + 2147483648",
    "(a < 0 ? i : u) + 0ll",
    "s - 40000 + ~s + -u",
    "(i >> 3) + (u >> 3) + (a >> 35) + ((unsigned long long)a >> 35)",
    "i / 7 + i % 7 + a / -7 + a % 7u + -7 / 2 + -7 % 2",
    "(float)u + (double)i / 3",
    "(int)(i * 0.3f) + (float)(a >> 2)",
    "!a + (a && s) - (i <= s)",
    "(1.0000000596046448f > 1) + (0x1p-149f * 0x1p127f * 0x1p30f + s)",
    "(0.1f + 0.2f) * 0x1p30 + (0.1f + 0.2) * 0x1p50",
]


@pytest.fixture
def generate(monkeypatch):
    monkeypatch.syspath_prepend(SOURCES)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # a new file in csrc/ causes a rebuild
    return importlib.import_module("generate")


def test_conversions_and_constants_are_those_of_a_c_compiler(generate, tmp_path):
    head = "(long long a) { int i = a; unsigned u = a; unsigned short s = a; return"
    source = "".join(f"long long f{n}{head} {it}; }}\n" for n, it in enumerate(EXPRESSIONS))
    (tmp_path / "f.c").write_text(source)
    flags = ["-w", "-fwrapv", "-ffp-contract=off", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, "f.c", "-o", "f.so"], cwd=tmp_path, check=True)
    compiled, (a,) = ctypes.CDLL(str(tmp_path / "f.so")), samples(np.int64, 1, 500)
    expected = {}
    for n in range(len(EXPRESSIONS)):
        function = ctypes.CFUNCTYPE(ctypes.c_longlong, ctypes.c_longlong)((f"f{n}", compiled))
        expected["i64", f"f{n}(a)"] = np.array([function(it) for it in a.tolist()])
    check(expected, a, definitions="\n".join(generate.Build(source, "").definitions.values()))


@pytest.mark.parametrize(
    ("source", "named"),
    [
        ("int f(int x) { while (x) x--; return x; }", "While"),
        ("int f(int x) { return x++; }", "operator p\\+\\+"),
        ("int f(int x) { return x ? (x = 1) : 2; }", "Assignment"),
        ("int f(int x) { return f(x); }", "recursion of f"),
        ("int f(int x) { return x << 32; }", "shift of 32 bits by 32"),
        ("int f(int x) { return x + 1 / 0; }", "division by zero"),
        ("int f(long x) { return x; }", "type long"),
        ("int f(int *x) { *x = 1; return 0; }", "both a result and an output"),
        ("void f(int x[2]) { x[0] = 1; }", "not const"),
        ("int f(const int *x) { return x[1]; }", "whose length"),
        ("float f(float x) { return expf(x); }", "call of expf"),
        ("float f(float x) { return fmaf(x, x, x); }", "fused multiply-add"),
        ("int count;", "global"),
    ],
)
def test_unsupported_c_stops_the_build_and_is_named(generate, tmp_path, source, named):
    (tmp_path / "f.i").write_text(f'# 7 "header.h"\n{source}')
    with pytest.raises(SystemExit, match=f"header.h:7.*no translation of .*{named}"):
        generate.main(tmp_path / "f.i", tmp_path / "f.i", tmp_path / "out.wgsl")
    assert not (tmp_path / "out.wgsl").exists()
