"""Views, rearrangements, lookups and scatters give what eager PyTorch gives, with no fallback."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.lowered import assert_like_eager, run_lowered

from graph.torch import compile_step
from graph.torch.errors import ValueDependent


def views(x, i, mask):
    yield from (x.view(-1, 4), x.transpose(0, 1).reshape(-1), x[:, 1:, None].expand(2, 2, 3, 4))
    yield from (x[-1, :, 1::2], x.narrow(2, -3, 2), x.mT, x.movedim(0, 2).flatten(1), x[:, 5:])
    yield from (*x.split([1, 3], -1), *x.chunk(2, 1), *x.unbind(1), *x.tensor_split(3, 2))
    yield from (x.mT.diagonal(1, 2, 1), x.mT.unfold(1, 3, 1), x.unfold(2, 2, 2))
    yield from (x[..., 1].as_strided((3, 3), (1, 2)), torch.as_strided_copy(x[1], (2,), (3,)))


def rearrangements(x, i, mask):
    yield torch.cat([x, torch.zeros(0, dtype=torch.float64), mask.expand(2, 3, 4)], 1)
    yield from (torch.stack([x, mask.expand_as(x)], -1), x.repeat(2, 1, 1, 2), x.tril(-1))
    yield from (x.repeat_interleave(2, 1), x.flip(0, 2), x.roll((1, -2), (1, 2)), x.roll(5))
    yield from (F.pad(x, (1, -1, 0, 2), value=2), F.pad(x[:0], (1, 1) * 3), x.diag_embed(1, 0, 2))
    yield from (F.pad(x, (2, -1, 1, 1), mode) for mode in ("reflect", "replicate", "circular"))
    yield from (F.pixel_shuffle(x.view(4, 2, 3), 2), F.pixel_unshuffle(x.view(3, 2, 4), 2))
    yield from (x.slice_scatter(x[:, :2] * 2, 1, 0, 3, 2), x.select_scatter(x[:, 0] * 2, 1, -1))
    yield x.diagonal_scatter(x[:, 0, :3] * 2, 0, 1, 2)


def lookups(x, i, mask):
    yield from (x[:, i], x[:, i - 3], x[i % 2, :, i], x[:, i[:, None], -i], x[[0, -1], :, i[:2]])
    yield from (x.index_select(2, i), x.gather(2, i.expand(1, 2, 4)), x.take(-i), F.one_hot(i, 4))
    yield x.repeat_interleave(i, 2, output_size=5)
    edges = x.detach().sort().values
    yield from (torch.searchsorted(edges, x.detach(), right=right) for right in (False, True))
    yield from (torch.bucketize(i, edges[0, 0]), torch.searchsorted(i.sort().values, 1.5))


def picks(x, i, mask):
    first, last, y = i[1], -i[2], x * 1
    yield from (x[first], x[..., last], x[None, last, i, first], x[first, :, x[0, 0].argmax()])
    row = y[:, last]
    y[first, 1:] += 1
    y[last][first, i[:2]] = x[0, 0, :2].exp()
    y.detach()[..., first] = 7
    yield from (y, row, torch.tensor([[x[0, 0, 0], 2], [first, i[:1]]]))
    yield torch.as_tensor([first, 3], dtype=torch.float64)
    plane = np.eye(*x.shape[:2], dtype=bool)
    yield from (x[plane, first], x[plane.tolist(), first])


def known_masks(x, i, mask):
    off = ~torch.eye(3, 4, dtype=torch.bool)
    yield from (x[:, off], x.masked_select(off), x[0][torch.where(off)], off.nonzero() + i[0])
    yield x.repeat_interleave(torch.tensor([2, 0, 1]), 1)


def scatters(x, i, mask):
    at, source = i.expand(2, 2, 4), x.exp()[:, :2]
    yield from (x.scatter(2, at, source), x.scatter(1, at, 1.5), x.scatter_add(2, at, source))
    for reduce in ("sum", "prod", "mean", "amax", "amin"):
        yield x.scatter_reduce(2, at, source.round(), reduce)
        yield x.scatter_reduce(2, at, source, reduce, include_self=False)
    yield from (x.index_add(2, i, x * x, alpha=2), x.index_copy(1, i[:2], source))
    yield from (
        x.index_fill(2, i, x.sum()),
        x.index_fill(1, -i, 2),
        x.put(i, x[0, 0], True),
        x.masked_scatter(mask, -x),
    )


def puts(x, i, mask):
    ys = [x * 1 for _ in range(7)]
    ys[0][:, i[:2]] = x[:, :1] * 2
    ys[1][i[1:3] % 2, :, -i[:2]] = x[0, :, 0]
    ys[2][:, mask] = 0
    ys[3][:, mask] = x[0, :2].flatten()[:6].exp()
    ys[4][mask.any(1)[:2]] = x[0, 0] * 3
    ys[5][:, i] += 1
    ys[6][x > 0] = x.mean()
    yield from (*ys, x.index_put((i % 2, i), x[0, 0], True), x[0].index_put((mask,), x.sum(), True))


def many_axes(x, i, mask):
    cube = x.repeat(22, 1, 1).flatten()[:512].view(*[2] * 9)
    yield from (cube.permute(*range(8, -1, -1)).reshape(8, 64), cube.transpose(0, 4).flatten(2))
    yield x[:, :, :, None, None, None, None, None, None].expand(2, 3, 4, 1, 2, 1, 1, 1, 2)[0]


def large_fills(x, i, mask):
    n = 2**18 + 2
    made = torch.arange(n), torch.arange(3, n, 0.5), torch.linspace(-1, 1, n), torch.eye(600, 500)
    yield from (*made, x.new_full((n,), 3), torch.ones(n, dtype=torch.bool))


def arguments():
    x = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    return x, torch.tensor([2, 0, 1, 2]), torch.arange(12).view(3, 4) % 2 == 0


@pytest.mark.parametrize(
    "family",
    [views, rearrangements, lookups, picks, known_masks, scatters, puts, many_axes, large_fills],
)
def test_a_family_is_like_eager(family):
    assert_like_eager(lambda *args: [*family(*args)], *arguments())


def test_empty_holds_zeros():
    made = run_lowered(lambda x: (torch.empty(3), torch.empty_like(x)), [torch.ones(2)])[0]
    assert [it.tolist() for it in made] == [[0, 0, 0], [0, 0]]


def test_views_launch_nothing():
    def fn(x):
        y = x.view(2, 4, 6).mT[None, :, 1:].expand(3, 2, 5, 4).unbind(1)[1].chunk(2, 1)[0]
        return y.diagonal().unfold(0, 2, 1).exp()

    assert sum(it.launches for it in compile_step(fn).profile(torch.ones(8, 6), repeat=1).rows) == 1


@pytest.mark.parametrize(
    ("fn", "bad"),
    [
        (lambda x, i: x[i], -4),
        (lambda x, i: x[i[0]], 3),
        (lambda x, i: x[[0], i], 4),
        (lambda x, i: x.index_select(0, i), -1),
        (lambda x, i: x.index_select(1, i), 4),
        (lambda x, i: x.gather(1, i.expand(3, 1)), -1),
        (lambda x, i: x.scatter(1, i[None], 1), -1),
        (lambda x, i: x.index_copy(0, i, x[:1]), -1),
        (lambda x, i: x.index_put((i * 0, i), x.sum()), 4),
        (lambda x, i: F.one_hot(i, 3), 3),
        (lambda x, i: x.masked_scatter(x > i, x[0]), 0),
        (lambda x, i: x.index_put((x > i,), x[0]), 0),
    ],
)
def test_a_bad_index_raises_as_in_eager(fn, bad):
    args = torch.ones(3, 4), torch.tensor([bad])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        fn(*args)
    with pytest.raises(eager.type, match=r"test_shape_rules.py:\d+"):
        compile_step(fn, fallback="error")(*args)


def test_a_mask_that_depends_on_values_is_refused():
    with pytest.raises(ValueDependent, match=r"aten\.index\.Tensor"):
        run_lowered(lambda x: x[x > 0], [torch.ones(3)])
