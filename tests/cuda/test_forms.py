"""map and matmul are compiled for each form: whichever a launch gets, it has the CPU's bits."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from support.forms import chained, each_tile, use_tile
from support.grids import H100_MULTIPROCESSORS, lowered, shaped
from support.narrow import assert_every_mix_rounds_once
from support.on_device import assert_bits_of_the_cpu, launch_on_gpu

from graph.engines.cuda import compiler, engine, forms
from graph.engines.cuda.driver import Gpu
from graph.engines.cuda.launches.matmul import TILES
from graph.engines.cuda.launches.programs import reciprocal
from graph.engines.dtypes import FLOAT32, FLOAT64, bfloat16
from graph.engines.program import single
from graph.verify.bits.operands import Case, Maker

DTYPES = ["float32", "float64"]


def products(m, tile):
    """Over the edges of a tile and of a panel, with wide accesses and then without."""
    fused = chained(m.dtype.name, 4, ["add", "multiply", "add", "subtract", "tanh"], 2, (0.3,))
    for odd in 4, 3:
        rows, n, k = tile.rows + odd, tile.columns + odd, 2 * tile.depth + odd
        lefts, rights = (
            (m.normal(rows, k), m.normal(k, rows).T),
            (m.normal(k, n), m.normal(n, k).T),
        )
        for a, b in zip(lefts, rights):
            yield Case("matmul", [m.blank(rows, n)], [a, b], (None,))
        yield Case("matmul_accumulate", [m.normal(rows, n)], [lefts[1], rights[0]])
        a, b = m.normal(2, rows, 4), m.normal(4, n)
        extras = [m.normal(n), m.normal(rows, 1), m.normal(n, rows).T]
        outs = [m.blank(2, rows, n), m.blank(2, rows, n + 5)[..., 1:-4]]
        yield Case("matmul", outs, [a, b, *extras], (fused,))


def shifted(m, *shape, by=0, pitch=0):
    """It starts `by` elements into its memory, and its rows have `pitch` more between them."""
    return m.normal(*shape[:-1], shape[-1] + 4 + pitch)[..., by : by + shape[-1]]


def misaligned(m):
    """Each operand in turn starts, or has rows that start, where no wide access may."""
    add = single("add", m.dtype, (None, None))
    for which, layout in product(range(4), [{"by": 1}, {"by": 2}, {"pitch": 1}, {"pitch": 2}]):
        out, *ins = (shifted(m, 20, 20, **(layout if n == which else {})) for n in range(4))
        yield Case("matmul", [out], ins, (add,))
        yield Case("matmul", [out], [ins[0].T, ins[1].T, ins[2]], (add,))
        yield Case("map", [out], ins[:2], (add,))
    for columns in range(1, 10):
        out, x = (shifted(m, 3, 2, columns, pitch=-columns % 4) for _ in range(2))
        yield Case("map", [out], [x, m.normal(3, 1, 1)], (add,))


@each_tile
def test_every_tile_has_the_bits_of_the_cpu(gpu_in_both_orders, monkeypatch, dtype, tile):
    use_tile(monkeypatch, dtype, tile)
    assert_bits_of_the_cpu(products(Maker(dtype), tile))


@pytest.mark.parametrize("tile", TILES[FLOAT32], ids=lambda it: f"{it.rows}x{it.columns}")
def test_every_tile_rounds_once_to_bfloat16(gpu, monkeypatch, tile):
    use_tile(monkeypatch, "float32", tile)
    rng = np.random.default_rng(0)
    for case in products(Maker("float32"), tile):
        assert_every_mix_rounds_once(launch_on_gpu, case, rng)


@pytest.mark.parametrize("dtype", DTYPES)
def test_operands_may_have_any_alignment(gpu, monkeypatch, dtype):
    use_tile(monkeypatch, dtype, TILES[FLOAT64][0])
    assert_bits_of_the_cpu(misaligned(Maker(dtype)))
    for case in misaligned(Maker(dtype)):
        assert_every_mix_rounds_once(launch_on_gpu, case, np.random.default_rng(0))


@pytest.mark.parametrize("which", range(3))
def test_a_wide_access_that_is_misaligned_would_show(emulator, monkeypatch, which):
    monkeypatch.setattr(forms, "misalignment", lambda t, alignment: 0)
    m = Maker("float32")
    out, *ins = (shifted(m, 64, 64, by=int(n == which)) for n in range(3))
    for kernel, program in ("matmul", None), ("map", single("add", FLOAT32, (None, None))):
        with pytest.raises(RuntimeError, match="misaligned address"):
            launch_on_gpu(kernel, [out], ins, (program,))


@pytest.mark.slow
def test_a_form_that_is_compiled_has_the_bits_of_one_that_is_bound(emulator, monkeypatch):
    """As on a GPU, each of these is a build of its own, and the emulator binds nothing."""
    monkeypatch.setattr(compiler, "binary", lambda text, arch: emulator.forms.compiled_image(text))
    monkeypatch.setattr(engine, "gpu_of", cache(Gpu))  # one that has loaded no module yet
    m, wide = Maker("float32"), Maker("float64")
    fused = chained("float32", 2, ["multiply", "gelu", "add", "less"], 3, (0.3,))
    integers = chained("int64", 1, ["multiply", "remainder"], 1, (2**61 + 1, 1000))
    x, ids = m.normal(5, 3, 8), m.integers(-99, 99, 7, 3)
    use_tile(monkeypatch, "float32", tile := TILES[FLOAT32][0])
    _, transposed, accumulated, with_epilogue, *_ = products(m, tile)
    maps = [
        Case("map", [x > 0, x, m.blank(5, 3, 8)], [x, m.normal(3, 1)], (fused,)),
        Case("map", [ids.copy()], [ids[::-1]], (integers,)),
        Case("map", [wide.blank(9)], [], (single(None, wide.dtype, (0.1,)),)),
    ]
    assert_bits_of_the_cpu([*maps, transposed, accumulated, with_epilogue])


def modules_of(*cases):
    return {grid.module for case in cases for grid in lowered(case).grids}


def test_a_new_constant_or_length_compiles_nothing():
    def scaled(by, n):
        return Case("map", [shaped(n)], [shaped(n)], (single("multiply", FLOAT32, (None, by)),))

    def layer(by, k):
        ins = [shaped(1024, k), shaped(k, 256)]
        return Case("matmul", [shaped(1024, 256)], ins, scaled(by, 1).params)

    assert len(modules_of(scaled(2, 1), scaled(-0.0, 7), scaled(1e300, 2**33))) == 1
    assert len(modules_of(layer(2, 4), layer(0.1, 1000))) == 1


def test_constants_round_as_on_the_cpu(gpu):
    m = Maker("float32")
    numbers = 0.0, -0.0, 0.1, 1e-45, 1e-60, 3.4028235677973366e38, -1e300, np.nan
    programs = [single(None, FLOAT32, (number,)) for number in numbers]
    assert_bits_of_the_cpu([Case("map", [m.normal(5)], [], (it,)) for it in programs])


def test_a_reciprocal_divides_every_index_exactly():
    rng = np.random.default_rng(0)
    edges = [2**bits + step for bits in range(1, 49) for step in (-1, 0, 1)]
    for n in [*edges, *rng.integers(1, 2**20, 200).tolist()]:
        multiplier, shift = reciprocal(n)
        last = (2**63 - 1) // n * n
        assert multiplier < 2**64
        for x in 0, n - 1, n, last - 1, last, 2**63 - 1:
            assert x * multiplier >> 63 + shift == x // n


@pytest.mark.parametrize(
    ("m", "n"),
    [(1024, 1024), (1024, 768), (1024, 256), (256, 256), (1, 4096), (8192, 8192)],
)
def test_a_product_fills_the_multiprocessors_with_tiles_no_smaller_than_need_be(m, n):
    (grid,) = lowered(Case("matmul", [shaped(m, n)], [shaped(m, 64), shaped(64, n)], (None,))).grids
    assert grid.blocks >= 0.9 * H100_MULTIPROCESSORS
    assert grid.blocks <= 4 * H100_MULTIPROCESSORS or "ROWS 128" in grid.module.form


def test_an_epilogue_needs_no_scratch_for_a_narrow_result():
    x = shaped(64, 64, dtype="bfloat16")
    case = Case("matmul", [x], [x, x, x], (single("add", bfloat16(), (None, None)),))
    assert lowered(case).scratch_bytes == 0
