"""The weights that layers start with."""

from statistics import NormalDist

import numpy as np
import pytest

from graph import GraphError, nn


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_embedding_starts_with_independent_normal_weights(dtype):
    weights = nn.Embedding(1001, 99, dtype=dtype, rng=0).weight.data
    assert weights.dtype == dtype and weights.shape == (1001, 99)
    shares = [(weights < NormalDist().inv_cdf(n / 20)).mean() for n in range(1, 20)]
    np.testing.assert_allclose(shares, np.arange(1, 20) / 20, atol=0.005)
    assert 3.8 < np.abs(weights).max() < 6
    for series in (weights.ravel(), weights.ravel() ** 2 - 1):
        at_each_lag = np.fft.irfft(np.abs(np.fft.rfft(series)) ** 2)
        assert np.abs(at_each_lag[1:]).max() < 0.025 * at_each_lag[0]


def test_a_layer_with_no_inputs_starts_with_a_bias_of_zeros():
    assert nn.Linear(0, 3).bias.data.tolist() == [0, 0, 0]


def test_a_bad_seed_is_named():
    with pytest.raises(GraphError, match=r"manual_seed: seed must be .* from 0, not -1"):
        nn.manual_seed(-1)
