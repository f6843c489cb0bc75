"""Constants that follow from the shapes are computed once, with the bits of our own kernels."""

import pytest
import torch
from support.lowered import run_lowered
from support.patterns import rewritten


def table(steps):
    angles = steps[:, None] * 10000 ** (-steps / 37)
    return angles.cos().softmax(-1) + angles.sin().cumsum(0) + angles.mean(0).log1p()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_folded_table_has_the_bits_of_one_that_is_computed_in_each_step(dtype):
    def folded(x):
        return x * table(torch.arange(len(x), dtype=dtype))

    ones, steps = torch.ones(37, dtype=dtype), torch.arange(37, dtype=dtype)
    assert list(rewritten(folded, ones)) == ["mul"]
    computed = run_lowered(table, (steps,))[0]
    assert torch.equal(run_lowered(folded, (ones,))[0], computed)
    assert not torch.equal(table(steps), computed)


def test_a_constant_that_only_pytorch_can_compute_is_folded_too():
    calls = rewritten(lambda x: x * torch.special.airy_ai(torch.arange(3.0)), torch.ones(3))
    assert list(calls) == ["mul"]


def test_memory_that_is_not_initialised_is_never_folded():
    def fn(x):
        strided = torch.ones(1).new_empty_strided((3,), (1,))
        return x + strided + torch.empty_permuted((2, 3), (1, 0))

    torch.use_deterministic_algorithms(True)  # PyTorch then fills such memory with NaN
    try:
        result = run_lowered(fn, (torch.ones(3),))[0]
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(result, torch.ones(2, 3))
