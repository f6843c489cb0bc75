"""The shipped sources compile for real GPUs, and the host packs what each kernel declares."""

import re
from collections import defaultdict
from functools import cache

import pytest

from arena import Arena
from graph.engines.cuda import compiler
from graph.engines.cuda.launches import LOWERINGS
from graph.engines.cuda.lowering import Lowering, pack
from graph.engines.numpy import NumpyEngine
from graph.verify.bits.hard_cases import long_sums
from graph.verify.bits.kernel_cases import FAMILIES, cases
from graph.verify.bits.operands import Mirror

pytest.importorskip("cupy")


def declared(ptx):
    """Each kernel's parameters after the status word: "u64", "f64", or the bytes of a struct."""
    parameter = re.compile(r"\.param (?:\.align 8 \.b8 \w+\[(\d+)\]|\.(\w+) )")
    return {
        kernel: tuple(int(size) if size else kind for size, kind in parameter.findall(listed))[1:]
        for kernel, listed in re.findall(r"\.entry (\w+)\((.*?)\)", ptx, re.S)
    }


def packed_as(argument):
    if isinstance(argument, tuple | bytes):
        return len(pack([argument], 0, 0))
    return "f64" if isinstance(argument, float) else "u64"


@cache
def launched():
    """By module and kernel, each list of arguments that the kernel cases give rise to."""
    mirror, found = Mirror(NumpyEngine(Arena())), defaultdict(lambda: defaultdict(set))
    for dtype in ("float32", "float64"):
        every = (case for family in (*FAMILIES, long_sums) for case in cases(family, dtype))
        for case in (case for case in every if case.kernel in LOWERINGS):
            launch, lowering = mirror.launch_of(case.kernel, case.outs, case.ins), Lowering(108)
            LOWERINGS[case.kernel](lowering, launch.outs, launch.ins, case.params)
            for grid in lowering.grids:
                found[grid.module][grid.kernel].add(tuple(map(packed_as, grid.arguments)))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("module", compiler.modules(), ids=lambda it: f"{it.name}{it.bits}")
def test_a_module_compiles_and_its_launches_match_its_signatures(module, arch):
    cubin, ptx = compiler.compile_source(compiler.source(module), arch)
    assert cubin.startswith(b"\x7fELF") and f".target sm_{arch}" in ptx
    signatures, launches = declared(ptx), launched()[module]
    assert launches == {kernel: {signatures[kernel]} for kernel in launches}
    # A kernel that moves only integers is taken from one of the two modules.
    twin = launched()[module._replace(bits=96 - module.bits)]
    assert set(signatures) == {*launches, *twin}
    assert not re.search(r"\b(atom|red)\.", ptx)
    # These are the marks of NVIDIA's maths library, and of rounding that is not IEEE's.
    assert not re.search(r"\.(approx|full|ftz)\b|__internal_", ptx)


def test_a_wrong_source_raises_with_its_file_and_line():
    text = compiler.source(compiler.Module("dropout", 32)).replace("return;", "retrun;", 1)
    with pytest.raises(RuntimeError, match=r"dropout\.cu\(\d+\): error.*retrun"):
        compiler.compile_source(text, 80)
    with pytest.raises(RuntimeError, match="this GPU is sm_35"):
        compiler.compile_source(text, 35)


def test_a_binary_depends_on_the_headers_that_it_includes_and_on_no_others():
    included = compiler.headers(compiler.source(compiler.Module("dropout", 32)))
    assert {b"dropout.h", b"common.cuh", b"cuda_constants.h"} <= included.keys()
    assert b"gemm.cuh" not in included


def test_binaries_are_cached_and_a_damaged_one_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    text = compiler.source(compiler.Module("dropout", 32))
    cubin = compiler.binary(text, 80)
    (kept,) = (tmp_path / "pinarena").iterdir()
    kept.write_bytes(kept.read_bytes()[:-9])
    assert compiler.binary(text, 80) == cubin
    monkeypatch.setattr(compiler, "compile_source", None)
    assert compiler.binary(text, 80) == cubin
