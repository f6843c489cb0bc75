"""What a strict profile counts as arithmetic in PyTorch, and as the work of a kernel."""

from contextlib import nullcontext

import pytest


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def watch(torch):
    from graph.verify.torch_watch import TorchWatch

    return TorchWatch()


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda torch, x: x.mul_(2), {"mul_"}),
        (lambda torch, x: torch.mul(x, 2, out=x), {"mul"}),
        (lambda torch, x: torch._foreach_mul_([x], 2), {"_foreach_mul_"}),  # it returns nothing
        (lambda torch, x: torch.nn.functional.linear(x, x), {"mm"}),
        (lambda torch, x: torch.nn.functional.pad(x, (0, 1)), set()),
        (lambda torch, x: torch.concat([x, x]).type_as(x.double()), set()),
        (lambda torch, x: x.T.contiguous().flatten().bfloat16(), set()),
        (lambda torch, x: x.unsqueeze_(0), set()),
    ],
)
def test_arithmetic_is_named_and_copies_are_not(torch, watch, call, named, inference):
    with torch.inference_mode() if inference else nullcontext():
        x = torch.ones(2, 3)
        with watch:
            call(torch, x)
    assert watch.fallbacks == {f"{name} ran in PyTorch" for name in named}


def test_a_kernel_may_read_the_values_of_a_sparse_weight(torch, watch):
    weight, out = torch.eye(3).to_sparse(), torch.empty(3)
    with watch:
        watch._launched((weight.values(), out))
    watch.trace_to_kernels({"output": out})
    assert not watch.fallbacks


def test_an_empty_operand_gives_no_credit_to_other_empty_tensors(torch, watch):
    with watch:
        watch._launched((torch.empty(0), torch.ones(3)))
        out = torch.cat([torch.empty(0), torch.ones(3)])
    watch.trace_to_kernels({"output": out, "cache": torch.empty(0)})
    assert watch.fallbacks == {"output came from no Triton kernel"}
