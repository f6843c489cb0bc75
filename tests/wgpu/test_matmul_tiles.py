"""The tiles of a product: each has the bits of one chain, and their grids suit a GPU."""

from math import prod

import numpy as np
import pytest
from support.grids import shaped
from support.on_wgpu import GPU_LIMITS, lowered, new_engine

from graph.engines.wgpu.launches import tiles
from graph.engines.wgpu.launches.tiles import Tiling
from graph.verify.bits.operands import Case, Maker, Mirror

TILINGS = {
    256: [(4, 64, 64), (4, 128, 32), (4, 16, 16, 8), (1, 16, 16), (1, 1, 128), (1, 2, 2, 64)],
    64: [(4, 32, 32), (4, 16, 16, 2), (1, 8, 8), (1, 32, 1), (1, 1, 1)],
}


def result_of(engine, kernel, out, a, b):
    mirror = Mirror(engine)
    mirror.launch(kernel, [out], [a, b], (None,) if kernel == "matmul" else ())
    return mirror.read(out)


def with_exact_products(m, *shape):
    """Of 12 bits each, so that it does not matter whether the driver fuses a multiply-add."""
    return (m.normal(*shape).view(np.uint32) & 0xFFFFF000).view(np.float32).copy()


def chains(a, b):
    return np.cumsum(a[..., None] * b[..., None, :, :], axis=-2, dtype=np.float32)[..., -1, :]


@pytest.mark.parametrize("small", [False, True])
def test_every_tiling_has_the_same_bits(retune, small):
    m, engine = Maker("float32"), new_engine(small)
    a, b = m.normal(3, 35, 37), m.normal(3, 37, 21)
    a[0], b[0] = with_exact_products(m, 35, 37), with_exact_products(m, 37, 21)
    results = set()
    for it in TILINGS[64 if small else 256]:
        retune(tiles, "tiling", lambda *_, it=it: Tiling(*it))
        for factors in (a, b), (a.mT.copy().mT, b.mT.copy().mT):
            got = result_of(engine, "matmul", m.blank(3, 35, 21), *factors)
            results.add(got.tobytes())
    assert len(results) == 1
    np.testing.assert_array_equal(got[0], chains(a[0], b[0]))
    np.testing.assert_allclose(got, a @ b, atol=1e-5)


@pytest.mark.parametrize("it", [(4, 16, 16, 8), (1, 2, 2, 64)])
def test_a_chain_of_any_length_keeps_its_order(retune, it):
    """These tiles take the fewest k at a step, and so the most steps."""
    retune(tiles, "tiling", lambda *_: Tiling(*it))
    m, inner = Maker("float32"), 4 * tiles.MAX_INNER - 1
    a, b = with_exact_products(m, 2, inner), with_exact_products(m, inner, 2)
    got = result_of(new_engine(), "matmul", m.blank(2, 2), a, b)
    np.testing.assert_array_equal(got, chains(a, b))


@pytest.mark.parametrize("it", [(4, 16, 16), (1, 4, 4)])
def test_the_padding_of_a_step_keeps_a_sum_of_minus_zero(retune, it):
    retune(tiles, "tiling", lambda *_: Tiling(*it))
    sums, a, b = (np.full((9, 9), x, np.float32) for x in (-0.0, -0.0, 1))
    assert np.signbit(result_of(new_engine(), "matmul_accumulate", sums, a, b)).all()


def grid_of(shape):
    *batch, m, n = shape
    operands = [shaped(*batch, m, 512), shaped(512, n)]
    (grid,) = lowered(Case("matmul", [shaped(*shape)], operands, (None,))).grids
    return grid


@pytest.mark.parametrize("shape", [(1, 50257), (50257, 2)])
def test_a_skinny_product_reads_whole_cache_lines_along_k(shape):
    assert grid_of(shape).arguments["quads"] * 16 >= 128


@pytest.mark.parametrize(
    "shape",
    [
        (1, 768),
        (1, 50257),
        (768, 1),
        (4, 3072),
        (4096, 10),
        (64, 64),
        (128, 512),
        (8192, 768),
        (9999, 4, 4),
    ],
)
def test_a_product_fills_a_gpu_and_is_mostly_not_padding(shape):
    grid = grid_of(shape)
    given = grid.arguments
    results = grid.groups * given["packed"] * prod(given["tile"]) * given["MICRO"] ** 2
    assert grid.groups >= GPU_LIMITS.cores and results < 2 * prod(shape)
    # At each step, every thread copies four elements of the factor that has more lines.
    assert given["packed"] * given["quads"] * max(given["tile"]) * given["MICRO"] == 256
