"""The row kernels and attention on more threads than heads, channels or blocks of rows."""

import numpy as np
import pytest
from support import launch
from support.rows import (
    assert_same_bits,
    attention,
    batch_norm,
    cross_entropy,
    native,
    norm,
    normal,
    reduce,
)

pytestmark = pytest.mark.usefixtures("isa")


def assert_threads_change_no_bit(kernels, *args):
    alone = kernels(native(), *args)
    for threads in (2, 3, 7, 16, 64):
        assert_same_bits(kernels(native(threads), *args), alone)


def two_heads_on_one(queries, keys):
    """q, k, v and g."""
    shapes = (queries, 2 * 19), (keys, 19), (keys, 24), (queries, 2 * 24)
    return [normal(seed, (1, *shape), "float32") for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("hiding", ["nothing", "mask", "bias"])
def test_attention(causal, hiding):
    q, k, v, g = two_heads_on_one(131, 150)
    window = np.tri(131, 150, 13, bool) & ~np.tri(131, 150, -37, bool)
    window[:, :5] = window[7] = False
    bias = np.where(window, normal(9, window.shape, "float32"), -np.inf)
    mask = {"nothing": None, "mask": window, "bias": bias}[hiding]
    if mask is not None:
        k[0, 2] = v[0, 149] = q[0, 7] = g[0, 7] = np.nan
    assert_threads_change_no_bit(attention, q, k, v, g, 2, causal, mask, 0.2, 2)


def test_attention_where_only_the_first_query_sees_the_first_key():
    mask = np.ones((131, 150), bool)
    mask[1:, 0] = False
    assert_threads_change_no_bit(attention, *two_heads_on_one(131, 150), 2, False, mask, 0.0, 2)


def test_threads_share_the_packed_keys_of_a_head(monkeypatch):
    shapes = [(1, 512, 256)] * 4
    q, k, v, g = (normal(seed, shape, "float32") for seed, shape in enumerate(shapes))
    sizes, allocate = [], launch._poisoned
    monkeypatch.setattr(launch, "_poisoned", lambda n, label: sizes.append(n) or allocate(n, label))
    attention(native(16), q, k, v, g, 1, True)
    assert len(sizes) == 2
    assert max(sizes) < 16 * (k.nbytes + v.nbytes) / 2


@pytest.mark.parametrize("shape", [(7, 4099), (70, 1030), (1100, 70)])
def test_norm(shape):
    x, g = (normal(seed, shape, "float32") for seed in range(2))
    assert_threads_change_no_bit(norm, x, g, *normal(2, (2, shape[1]), "float32"), True)


@pytest.mark.parametrize("shape", [(37, 2, 1000), (3, 1, 30001), (1500, 50, 1), (700, 3, 7)])
def test_batch_norm(shape):
    assert_threads_change_no_bit(batch_norm, *normal(0, (2, *shape), "float32"))


@pytest.mark.parametrize("shape", [(1500, 3), (70, 1001)])
def test_cross_entropy(shape):
    targets = np.random.default_rng(1).integers(shape[1], size=shape[0])
    targets[::5] = -100
    logits, g = normal(0, shape, "float32"), np.ones((), "float32")
    assert_threads_change_no_bit(cross_entropy, logits, targets, g, 2)


@pytest.mark.parametrize("shape", [(1, 20001, 10), (3, 700, 105)])
def test_reduce(shape):
    assert_threads_change_no_bit(reduce, normal(0, shape, "float32"), 0)
