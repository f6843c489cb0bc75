"""The shipped sources compile for real GPUs, and the host packs what each kernel declares."""

import re
import struct
from collections import defaultdict
from functools import cache

import pytest
from support.forms import chained, each_tile, use_tile
from support.grids import lowered, shaped

from arena import Arena
from graph.engines import _kernels
from graph.engines.cuda import compiler
from graph.engines.cuda.launches import LOWERINGS
from graph.engines.cuda.launches.matmul import TILES
from graph.engines.cuda.lowering import Lowering, pack
from graph.engines.dtypes import DTYPE_NAMES, FLOAT32
from graph.engines.numpy import NumpyEngine
from graph.engines.program import ARITIES, MAX_STEPS, Program, single
from graph.engines.tensor import MAX_RANK
from graph.verify.bits.hard_cases import long_sums
from graph.verify.bits.kernel_cases import FAMILIES, cases
from graph.verify.bits.operands import Case, Mirror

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
    assert_portable_bits(ptx)


def assert_portable_bits(ptx):
    assert not re.search(r"\b(atom|red)\.", ptx)
    # These are the marks of NVIDIA's maths library, and of rounding that is not IEEE's.
    assert not re.search(r"\.(approx|full|ftz)\b|__internal_", ptx)


def elf_section(cubin, name):
    table, size, count, of_names = struct.unpack_from("<40xQ10xHHH", cubin)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + n * size) for n in range(count)]
    names = cubin[sections[of_names][1] :]
    return next(cubin[at : at + n] for label, at, n in sections if names.startswith(name, label))


def local_bytes(cubin):
    """The largest stack frame, spills included, which is attribute 0x11 of each function."""
    sizes = re.findall(rb"\x04\x11\x08\x00.{4}(.{4})", elf_section(cubin, b".nv.info\0"), re.S)
    return max(int.from_bytes(size, "little") for size in sizes)


def test_local_memory_shows():
    text = """extern "C" __global__ void k(int *x) {
        int table[100];
        for (int i = 0; i < 100; i++) table[x[i]] = i;
        *x = table[*x];
    }"""
    assert local_bytes(compiler.compile_source(text, 90)[0]) == 400


def test_a_function_with_no_execution_space_is_a_device_function():
    """NVRTC 13.0 counts the generic lambdas of elementwise.cuh as such functions."""
    text = 'int one() { return 1; } extern "C" __global__ void k(int *x) { *x = one(); }'
    assert ".entry k(" in compiler.compile_source(text, 90)[1]


def straight_code(case, arch=90):
    """The PTX of a map or a matmul, which must keep all in registers and divide no index."""
    (grid,) = lowered(case).grids
    cubin, ptx = compiler.compile_source(compiler.source(grid.module), arch)
    assert declared(ptx) == {grid.kernel: tuple(map(packed_as, grid.arguments))}
    assert local_bytes(cubin) == 0 and ".local" not in ptx
    assert_portable_bits(ptx)
    formulas = " ".join(map(str, case.params))
    assert re.search("remainder|floor_divide", formulas) or not re.search(r"(div|rem)\.[su]", ptx)
    return ptx


def accesses(ptx, kind):
    """The sizes in bits of the loads ("ld") or the stores ("st") of global memory, in order."""
    found = re.findall(rf"\b{kind}\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", ptx)
    return [int(count or 1) * int(bits) for count, bits in found]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_every_formula_compiles_to_straight_code(dtype):
    names = _kernels.INTEGER_FORMULAS if dtype == "int64" else _kernels.FORMULAS
    x = shaped(64, dtype=dtype)
    for first in range(0, len(names), MAX_STEPS // 2):
        steps = []  # the results are added up, so that the compiler can drop none
        for name in names[first : first + MAX_STEPS // 2]:
            last = 3 + len(steps)
            steps += (name, (0, 1, 2, 3)[: ARITIES[name]]), ("add", (last, last + 1))
        program = Program(x.dtype, 4, (), tuple(steps), (3 + len(steps),))
        straight_code(Case("map", [x], [x] * 4, (program,)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_every_cast_and_the_most_axes_compile_to_straight_code(dtype):
    x = shaped(*[4] * MAX_RANK, dtype=dtype)
    every = [shaped(*x.shape, dtype=name) for name in DTYPE_NAMES]
    ins = [*every, x.permute(range(MAX_RANK)[::-1])]
    program = chained(dtype, len(ins), ["add"] * len(every))
    straight_code(Case("map", [it for it in every if it.dtype != x.dtype], ins, (program,)))
    straight_code(Case("map", [x], [], (single(None, x.dtype, (1,)),)), 80)


@pytest.mark.parametrize(
    ("dtype", "wide"), [("float32", [128]), ("float64", [128, 128]), ("bfloat16", [64])]
)
def test_a_map_moves_four_elements_at_once_where_the_layout_allows(dtype, wide):
    x, per_channel = shaped(8, 16, 64, dtype=dtype), shaped(16, 1, dtype=dtype)
    program, element = single("add", x.dtype, (None, None)), 8 * x.dtype.itemsize
    ptx = straight_code(Case("map", [x], [x, per_channel], (program,)))
    # One more of each serves the odd end of a row, and the first load is of the status word.
    assert sorted(accesses(ptx, "ld")[1:]) == [element] * 3 + wide
    assert sorted(accesses(ptx, "st")) == [element, *wide]
    odd = x.narrow(2, 1, 63)
    ptx = straight_code(Case("map", [odd], [odd, per_channel], (program,)), 80)
    assert accesses(ptx, "st") == [element] * 4


def linear(dtype, program, transposed=True):
    """A layer with a bias and a residual."""
    x, weight, y = (shaped(*it, dtype=dtype) for it in [(512, 256), (256, 256), (512, 256)])
    ins = [x, weight.swapped() if transposed else weight, shaped(256, dtype=dtype)]
    return Case("matmul", [y] * len(program.outputs), ins + [y] * (program.inputs - 2), (program,))


@pytest.mark.slow
@each_tile
def test_a_matmul_has_wide_loads_and_its_epilogue_in_registers(dtype, tile, monkeypatch):
    use_tile(monkeypatch, dtype, tile)
    for arch, transposed in (90, True), (80, False):
        case = linear(dtype, chained(dtype, 3, ["add", "gelu_tanh", "add"], 2), transposed)
        ptx = straight_code(case, arch)
        run = min(tile.nr * case.outs[0].dtype.itemsize * 8, 128)
        assert set(accesses(ptx, "ld")[1:]) == {128, run} and set(accesses(ptx, "st")) == {run}
        assert ptx.rindex("bar.sync") < ptx.index("st.global")


@pytest.mark.slow
def test_the_largest_tile_spills_for_no_layout_and_no_epilogue(monkeypatch):
    use_tile(monkeypatch, "float32", TILES[FLOAT32][0])
    ptx = straight_code(linear("bfloat16", chained("float32", 2, ["add", "relu"], 1)))
    assert set(accesses(ptx, "ld") + accesses(ptx, "st")) == {64}
    straight_code(linear("float32", chained("float32", 16, ["power", "sin", "add", "gelu"] * 8)))
    odd, even = shaped(255, 255), shaped(256, 256)
    straight_code(Case("matmul", [shaped(3, 255, 255)], [shaped(3, 255, 255), odd], (None,)))
    straight_code(Case("matmul_accumulate", [even], [even.swapped(), even]))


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
