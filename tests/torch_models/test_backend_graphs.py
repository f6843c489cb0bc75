"""The backend takes whatever graph Dynamo gives it, and gives what eager PyTorch gives."""

import pytest
import torch
from support.backend import (
    assert_like_eager,
    compiled,
    counting_plans,
    counting_traces,
    normal,
)
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from graph import GraphError
from graph.torch import FallbackWarning

pytestmark = pytest.mark.filterwarnings("error::graph.torch.FallbackWarning")


@pytest.fixture(autouse=True)
def _fresh():
    torch._dynamo.reset()
    torch.manual_seed(0)


def test_a_model_over_new_sizes_is_traced_once_for_each_graph_of_dynamos():
    model = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Tanh(), nn.Linear(5, 2)).double()
    with counting_traces() as traces:
        assert_like_eager(model, *[(normal(n, 4),) for n in (3, 4, 6, 4, 9)])
    assert len(traces) == 2  # Dynamo's first graph has fixed sizes


def test_symbolic_integers_and_floats_go_in_and_out():
    def f(x, n, scale, eps):
        y = nn.functional.layer_norm(x[:n] * scale, x.shape[1:], eps=eps)
        return y, x.shape[0] * 2 + n, scale * 2, y.shape[0] > 2

    calls = [(normal(5, 3), 3, 1.5, 0.1), (normal(7, 3), 4, 2.5, 0.1), (normal(7, 3), 4, 0.5, 0.3)]
    assert_like_eager(f, *calls, dynamic=True)


def test_a_count_of_steps_and_a_float_need_no_new_plans():
    def f(x, step, rate):
        return x * (1 - 1 / step) * rate + step

    with counting_plans() as plans:
        assert_like_eager(f, *[(normal(3), n, n / 7) for n in range(2, 7)], dynamic=True)
    assert len(plans) == 1


def test_graph_breaks():
    def f(x, w):
        y = (x @ w).tanh()
        return y * x if y.sum() > 0 else (y + 1) @ w

    x, w = normal(3, 3), normal(3, 3)
    assert assert_like_eager(f, (x, w), ((-x).detach().requires_grad_(), w)) == 4


def test_results_share_memory_as_they_do_in_eager():
    def f(x, w):
        y = x * w
        first, second = y.exp().split(2, 1)
        of_inputs = x.T, x[1], w.detach(), x.contiguous()
        alone = (y + 1)[:, -1], y.sum(0).expand(2, 4), (y * 2).T
        return y, y, y.view(-1), y[1:].detach(), first, second, of_inputs, alone

    assert_like_eager(f, (normal(3, 4), normal(3, 4)), (normal(5, 4), normal(5, 4)))


def test_inputs_of_any_layout_and_dtype():
    def f(turned, expanded, ids, mask, empty):
        copy = turned.contiguous().mul_(2)
        picked = torch.where(mask, expanded, copy)[ids]
        return picked, turned.T.view(-1) * 2, turned.exp(), ids + 1, ~mask, empty + 1, empty.sum()

    def args():
        turned = normal(4, 3, grad=False).T.requires_grad_()
        expanded = normal(4, grad=False).expand(3, 4).requires_grad_()
        ids = torch.tensor([2, 9, 0, 9], dtype=torch.int32)[::2]
        return turned, expanded, ids, torch.rand(3, 4) > 0.5, normal(0, 2)

    assert_like_eager(f, args())


def test_writes_to_inputs():
    def f(x, w, total, count):
        with torch.no_grad():
            w.clamp_(-0.5, 0.5)
        total[1:] += (x * w)[1:]
        count.add_(1)
        return (total * w).sin(), count

    assert_like_eager(f, (normal(3), normal(3), normal(3, grad=False), torch.tensor(3).int()))


def test_an_input_is_read_by_backward_as_it_was_before_the_write():
    x = normal(4)
    hidden = x * 1
    compiled(lambda h: h.sin_() * 2)(hidden).sum().backward()
    torch.testing.assert_close((hidden, x.grad), (x.sin(), 2 * x.cos()))


def test_a_write_to_an_input_that_overlaps_another_runs_in_pytorch():
    def f(a, b):
        a.add_(1)
        return b * 2

    ours, memory = compiled(f, fallback="warn"), torch.zeros(8)
    assert ours(memory[:4], memory[4:]).tolist() == [0, 0, 0, 0]
    with pytest.warns(FallbackWarning, match="shares memory"):
        assert ours(memory[:4], memory[2:6]).tolist() == [4, 4, 0, 0]


def test_modes_inside_the_graph_and_the_one_that_it_leaves():
    def f(x):
        with torch.no_grad():
            frozen = x.exp()
        with torch.autocast("cpu", enabled=False):
            y = x * frozen
        with torch.inference_mode():
            guess = y + 1
        return y.sin(), frozen, guess

    assert_like_eager(f, (normal(3),))

    def switch_off(x):
        y = x * 2
        torch.set_grad_enabled(False)
        return y, y * 3

    with torch.enable_grad():
        tracked, untracked = compiled(switch_off)(normal(3))
        assert tracked.requires_grad and not (untracked.requires_grad or torch.is_grad_enabled())


class Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        y, largest = x.exp(), x.argmax()
        ctx.save_for_backward(x)
        ctx.y, ctx.scale = y, scale
        ctx.mark_non_differentiable(largest)
        return y.round(), largest

    @staticmethod
    def backward(ctx, grad, _):
        return grad * ctx.saved_tensors[0] * ctx.y * ctx.scale, None


def test_custom_gradients_hooks_and_checkpoints():
    def f(x, w, scale):
        rounded, largest = Round.apply(x, scale)
        y = checkpoint(lambda h: (h @ w).tanh(), rounded, use_reentrant=False)
        y.register_hook(lambda grad: grad * x)
        return y.sin(), largest

    calls = [(normal(3), normal(3, 3), scale) for scale in (0.3, 0.2, 0.1)]
    with counting_plans() as plans:
        assert assert_like_eager(f, *calls, fullgraph=True) == 3
    assert len(plans) == 2


def test_only_the_branch_that_is_taken_runs():
    def f(x):
        y = x * 2
        return torch.cond(y.min() > 0, lambda z: z.log(), lambda z: z.cos(), (y,)) + x

    positive = (normal(3, grad=False).abs() + 1).requires_grad_()
    assert assert_like_eager(f, (positive,), ((-positive).detach().requires_grad_(),)) == 6


def test_a_while_loop():
    def f(x):
        return torch.while_loop(lambda h: h.sum() < 50, lambda h: (h * 2,), (x.exp(),))

    assert_like_eager(f, (normal(3, grad=False),))


def test_shapes_that_depend_on_values_fall_back_with_one_warning():
    def f(x):
        y = x.exp()
        return y[y > 1].sin() * y.sum().item()

    with pytest.warns(FallbackWarning, match=r"getitem, at .*test_backend_graphs.py:\d+") as caught:
        assert_like_eager(f, (normal(9),), (normal(9),), fallback="warn", fullgraph=True)
    assert len([it for it in caught if it.category is FallbackWarning]) == 1
    with pytest.raises(GraphError, match=r'getitem.*"fallback": "warn"'):
        compiled(f, fullgraph=True)(normal(9))


def test_an_op_with_no_rule_warns_once_and_keeps_the_saves_of_each_call():
    def f(x):
        return torch.linalg.inv(x * 2).sin()

    ours, inputs = compiled(f, fallback="warn"), [normal(n, n) for n in (2, 3, 3)]
    with pytest.warns(FallbackWarning, match=r"linalg_inv.*test_backend_graphs.py:\d+") as caught:
        results = [*map(ours, inputs)]
    assert len([it for it in caught if it.category is FallbackWarning]) == 1
    for y, x in [*zip(results, inputs)] * 2:
        found = torch.autograd.grad(y.sum(), x, retain_graph=True)
        torch.testing.assert_close(found, torch.autograd.grad(f(x).sum(), x))


def test_custom_ops_with_no_result_take_effect_at_each_call():
    def double(x):
        x.mul_(2)

    seen = []
    with torch.library._scoped_library("backend_test", "FRAGMENT") as library:
        library.define("note(Tensor x) -> ()")
        library.define("double_(Tensor(a!) x) -> ()")
        library.impl("note", lambda x: seen.append(x.tolist()), "CPU")
        library.impl("double_", double, "CPU")
        for name in "note", "double_":
            library.impl(name, lambda x: None, "Meta")

        def f(x):
            y = x + 1
            torch.ops.backend_test.double_(y)
            torch.ops.backend_test.note(y)
            return y + 1

        ours = compiled(f, fallback="warn")
        with pytest.warns(FallbackWarning, match="double_"):
            assert [ours(torch.tensor([n])).item() for n in (1.0, 2.0)] == [5, 7]
    assert seen == [[4], [6]]


def test_a_hook_sees_the_gradient_from_both_sides_of_a_read():
    def f(x):
        y = x * 2
        before = y.sin()
        z = y * y.sum().item()
        y.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
        return before + z

    assert_like_eager(f, (normal(3),), fullgraph=True)


def test_a_tangent_is_not_dropped():
    ours, x = compiled(lambda x: x.sin(), fallback="warn"), normal(3, grad=False)
    ours(x)
    with forward_ad.dual_level(), pytest.warns(FallbackWarning, match="forward-mode"):
        found = forward_ad.unpack_dual(ours(forward_ad.make_dual(x, torch.ones_like(x))))
    torch.testing.assert_close(found.tangent, x.cos())


def test_transforms_of_torch_func():
    def f(x):
        return torch.func.grad(lambda y: y.sin().sum())(x * 2) + torch.vmap(torch.sum)(x.T)

    assert assert_like_eager(f, (normal(3, 3),), fullgraph=True) == 1


def test_recurrent_modules_run_here_and_other_backends_are_left_as_they_were():
    lstm, graphs = nn.LSTM(3, 4).double(), []
    assert assert_like_eager(lstm, (normal(5, 2, 3),), fullgraph=True) == 1
    torch.compile(lstm, backend=lambda module, _: graphs.append(module) or module)(normal(5, 2, 3))
    assert not graphs


def test_distributions():
    def f(logits, mean, action):
        normal = torch.distributions.Normal(mean, logits.exp())
        return torch.distributions.Categorical(logits=logits).log_prob(action), normal.entropy()

    args = normal(3, 4), normal(3, 4), torch.tensor([0, 3, 1])
    assert assert_like_eager(f, args, fullgraph=True) == 1
