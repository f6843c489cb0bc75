"""Shows what the rewrites have made of a PyTorch function."""

from unittest import mock

import pytest
import torch
from support.lowered import assert_like_eager

from graph.torch.lower import lowering
from graph.torch.rewrites import rewrite

FUSED = "scaled_dot_product_attention"


def rewritten(fn, *args, compare=assert_like_eager):
    """Checks a function against eager, and gives the calls that were lowered, by name."""
    programs, calls = [], {}

    def spy(*given):
        programs.append(rewrite(*given))
        return programs[-1]

    with mock.patch.object(lowering, "rewrite", spy):
        compare(fn, *args)
    for call in programs[0].calls:
        calls.setdefault(str(call.op).removeprefix("aten.").split(".")[0], []).append(call)
    return calls


def cases(table):
    return pytest.mark.parametrize("fn", table.values(), ids=table)


def floats(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).requires_grad_() for shape in shapes]
