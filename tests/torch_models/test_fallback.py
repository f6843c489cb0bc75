"""Ops for which there is no rule run in PyTorch."""

import pytest
import torch
from support.lowered import assert_like_eager, leaf, run_lowered

from graph import GraphError


@torch.library.custom_op("fallback_test::cube", mutates_args=())
def cube(x: torch.Tensor, factor: float) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.from_numpy(x.numpy(force=True) ** 3 * factor), (x > 0).to(torch.int8)


def _keep(ctx, inputs, output):
    ctx.save_for_backward(inputs[0])
    ctx.factor = inputs[1]


cube.register_fake(lambda x, factor: (torch.empty_like(x), torch.empty_like(x, dtype=torch.int8)))
cube.register_autograd(
    lambda ctx, grad, _: (3 * ctx.factor * ctx.saved_tensors[0] ** 2 * grad, None),
    setup_context=_keep,
)


@torch.library.custom_op("fallback_test::count", mutates_args=("total",))
def count(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    assert total.dtype == torch.int32
    total.add_((x > 0).sum())
    return x * 2


count.register_fake(lambda x, total: torch.empty_like(x))


@torch.library.custom_op("fallback_test::wrong", mutates_args=())
def wrong(x: torch.Tensor) -> torch.Tensor:
    return x[1:].clone()


wrong.register_fake(torch.empty_like)


def fallen_back(fn, *args):
    return [str(call.op) for call, _ in assert_like_eager(fn, *args, fallback="warn").fallbacks]


def test_ops_with_several_results_and_strided_operands_have_eagers_gradients():
    def fn(a, b):
        q, r = torch.linalg.qr(a.flip(0).T)
        cubed, signs = cube(b.expand(2, 3), 0.5)
        return q, r.sum(), cubed, signs + 127

    assert fallen_back(fn, leaf(3, 4), leaf(3)) == [
        "aten.linalg_qr.default",
        "fallback_test.cube.default",
    ]


def test_an_op_that_writes_an_argument_leaves_its_earlier_value_whole():
    def fn(x, total):
        before = total.clone()
        return count(x, total), before

    assert fallen_back(fn, leaf(5).detach(), torch.tensor(3, dtype=torch.int32))


def test_an_op_with_no_derivative_raises_only_if_its_gradient_is_needed():
    x = leaf(4).detach().abs().requires_grad_()
    assert fallen_back(lambda x: torch.igamma(x, x.detach()).detach() * x, x)
    with pytest.raises(NotImplementedError, match="derivative"):
        run_lowered(lambda x: torch.igamma(x, x.detach()), (x,), fallback="warn")


def test_a_random_op_leaves_pytorchs_generator_alone_and_each_node_draws_its_own():
    x, state = torch.full((64,), 5.0), torch.get_rng_state()
    (a, b), *_ = run_lowered(lambda x: (torch.poisson(x), torch.poisson(x)), (x,), fallback="warn")
    assert not torch.equal(a, b)
    assert torch.equal(state, torch.get_rng_state())


def test_a_shape_function_that_is_wrong_is_an_error():
    with pytest.raises(GraphError, match=r"wrong#\d+: it gave the shape \(2,\), but \(3,\)"):
        run_lowered(wrong, (torch.ones(3),), fallback="warn")


def test_an_op_of_pytorchs_with_no_shape_function_runs_in_pytorch():
    def quantise(x):
        return torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -8, 7)

    assert assert_like_eager(quantise, leaf(4, 3), fallback="warn", static=False).fallbacks
