"""Writes in place and through views: the cases that random programs do not reach."""

import copy

import pytest
import torch
from support.lowered import assert_like_eager, run_lowered
from torch import nn

from graph.torch import compile_step
from graph.torch.errors import Refused, TracingWarning


def matrix(*shape):
    return torch.randn(shape or (4, 4), generator=torch.Generator().manual_seed(1)).requires_grad_()


def through_unusual_views(x):
    results = [x * 1 for _ in range(8)] + [x.t() * 1, x.t() * 1]
    results[0].expand(3, 4, 4)[1, 2].mul_(3)
    results[1].expand(3, 4, 4).detach()[0, 1].add_(5)
    results[2].as_strided((2, 2), (5, 1), 3).copy_(x[:2, :2].exp())
    results[3].unfold(0, 2, 1)[2].mul_(2)
    results[4].view(-1)[3:9].neg_()
    torch.einsum("ii->i", results[5]).add_(x[0])
    results[6].mT.mul_(x.detach().tril())
    results[7].fill_diagonal_(2)
    results[8].t().view(-1)[3:9].mul_(2)
    results[9].as_strided((3,), (2,), 1).zero_()
    kept = torch.zeros(4)
    kept.expand(2, 4).fill_(3)
    return results, kept


def with_outs(x):
    x, table, empty = x.detach(), torch.zeros(3, 4, dtype=torch.float64), torch.empty(0)
    torch.add(x[0], x[1], out=table[1])
    torch.cat([x, x], out=empty)
    values, indices = torch.zeros(2, 4), torch.zeros(4, dtype=torch.long)
    torch.max(x, 0, out=(values[1], indices))
    return table, empty, values, indices


def with_new_data(x):
    before, row = x.data, x.detach()[0]
    x.data = x.data.sign()
    y = x * 3 + row
    x.data = before
    counts = torch.zeros(2)
    counts.data = before[1:] > 0
    return y + x, counts


def with_dropout_off(x):
    y = x * 1
    nn.functional.dropout(y, 0.5, training=False).mul_(2)
    return y


def with_new_layouts(x):
    y = x[:3] * 1
    row = y[2].view(2, 2)
    y.t_().unsqueeze_(0)[0, 1].mul_(2)
    return y, row, y.as_strided((2,), (5,)), (x * 1).as_strided_((2, 2), (1, 2), 1)


@pytest.mark.parametrize(
    "fn", [through_unusual_views, with_outs, with_new_data, with_dropout_off, with_new_layouts]
)
def test_a_write_is_like_eager(fn):
    assert_like_eager(fn, matrix(), static=fn is not with_new_layouts)


def loops(x):
    states, sums, prefix = torch.zeros(3, 6, 4), x[:, None] * torch.ones(6, 1), x.new_ones(6, 4)
    for t in range(6):
        states[:, t] = (states[:, t - 1] + x).tanh()
        sums[:, t, :2] += states[:, t, 2:]
        sums[:, t // 2, 3] -= x[:, 0]
        prefix[t] = prefix[: t + 1].sum(0) * 0.5 + x[0]
        with torch.no_grad():
            prefix[t, 0] = states[0, t, 0]
    return states, sums, prefix


def test_loops_of_writes_are_like_eager():
    assert_like_eager(loops, matrix(3, 4))


def test_writes_have_second_derivatives():
    def fn(x):
        y = torch.zeros(2, 4)
        y[0], y[1, 1:] = x.diagonal() ** 2, x[0].unfold(0, 2, 1).sum(1)
        return torch.autograd.grad((y**3).sum(), x, create_graph=True)

    assert_like_eager(fn, matrix())


@pytest.mark.parametrize("tracked", [False, True])
def test_the_work_of_a_loop_of_writes_is_linear_in_its_length(tracked):
    def bytes_moved(length):
        x = torch.randn(8, length, 16, requires_grad=tracked)

        def fn():
            out = torch.zeros(x.shape)
            for t in range(length):
                out[:, t] += (out[:, t - 1] + x[:, t]).tanh()
            return out.sum()

        step = compile_step(fn, torch.optim.SGD([x]) if tracked else None)
        return sum(row.nbytes for row in step.profile(repeat=1).rows)

    assert bytes_moved(18) < 3.3 * bytes_moved(6)


def test_python_may_read_a_constant_that_was_written():
    def fn(x):
        sizes = torch.ones(2, dtype=torch.long)
        sizes[1] = 3
        return x.split(sizes.tolist())

    assert_like_eager(fn, matrix())


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda x: x.view(-1)[1:].add_(x.view(-1)[:-1]), "reads memory that it also writes"),
        (lambda x: x.mul_(x.t()), "reads memory that it also writes"),
        (lambda x: x[0].expand(2, 4).add_(1), "elements share memory|single memory location"),
        (lambda x: x.unfold(0, 2, 1).add_(1), "elements share memory"),
        (lambda x: torch.neg(x[0], out=x * 1), "would resize"),
        (lambda x: x.unsqueeze_(0), "changes the shape"),
        (lambda x: (x * 1).resize_(2), "changes the shape"),
        (lambda x: setattr(x, "data", x[0]), "another shape"),
        (lambda x: x.view(torch.int32).zero_(), "view of another dtype"),
    ],
)
@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_a_write_with_no_clear_meaning_is_refused(write, message):
    with pytest.raises((Refused, RuntimeError), match=message):
        run_lowered(lambda x: [write(x), x][1:], [torch.ones(4, 4)], fallback="warn")


def train(model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=0.5)
    return compile_step(lambda x: loss_of(model, x), optimizer, fallback="error")


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda model, x: model(x).sigmoid().add_(1).sum(),
        lambda model, x: [y := model(x), y[0].square().sum(), y[1].zero_()][1],
        lambda model, x: [model(x).sum(), x.zero_()][0],
    ],
)
def test_a_write_to_what_backward_needs_is_refused_as_in_eager(loss_of):
    model = nn.Linear(4, 4)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss_of(model, torch.ones(2, 4)).backward()
    with pytest.raises(Refused, match=r"test_writes.py:\d+.* has saved for backward"):
        train(model, loss_of)(torch.ones(2, 4))


def test_such_a_write_through_data_gives_a_warning():
    step = train(nn.Linear(4, 4), lambda model, x: [model(x).sum(), x.data.zero_()][0])
    with pytest.warns(TracingWarning, match="from the new values"):
        step(torch.ones(2, 4))


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.replaced = nn.Linear(4, 4), nn.Parameter(torch.ones(4))
        self.register_buffer("queue", torch.zeros(3, 4))
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, x):
        self.linear.bias.requires_grad_(False).mul_(0.9).requires_grad_(True)
        self.linear.weight.data.clamp_(-0.3, 0.3)
        y = self.linear(x.detach_()).relu_() + self.replaced.clone().zero_()
        loss = (y @ self.queue.clone().t()).square().mean() + (y - self.mean).square().mean()
        self.queue[1:] = self.queue[:-1].clone()
        self.queue[0] = y[0].detach()
        self.mean.data = 0.5 * self.mean + 0.5 * y.mean(0)
        return loss


def test_steps_that_write_their_state_follow_eager():
    torch.manual_seed(0)
    model, x = Stateful(), torch.randn(5, 4)
    twin, twins_x = copy.deepcopy(model), x.clone()
    step = train(model, lambda model, x: model(x.clone()) + x.mul_(2).mean())
    optimizer = torch.optim.AdamW(twin.parameters(), 0.1, weight_decay=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        loss = twin(twins_x.clone()) + twins_x.mul_(2).mean()
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(step(x), loss)
    torch.testing.assert_close((model.state_dict(), x), (twin.state_dict(), twins_x))
