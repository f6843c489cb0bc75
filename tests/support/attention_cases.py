"""Launches of attention and of its gradient, for the engines that cut them into tiles."""

from typing import NamedTuple

import numpy as np

from graph.verify.bits.operands import Case, Maker


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    vdim: int

    def scores(self):
        return self.batch, self.heads, self.queries, self.keys

    def operands(self):
        """The shapes of q, k, v and the result."""
        times = self.queries, self.keys, self.keys, self.queries
        heads = self.heads, self.kv_heads, self.kv_heads, self.heads
        dims = self.dim, self.dim, self.vdim, self.vdim
        return [(self.batch, time, n * dim) for time, n, dim in zip(times, heads, dims)]


def both_passes(sizes, given, blank, causal=False, mask=None, bias=None, p=0.0):
    """Forward, and then backward. given(*shape) makes an input, and blank(*shape) an output."""
    q, k, v, g = (given(*shape) for shape in sizes.operands())
    dq, dk, dv, out = (blank(*shape) for shape in sizes.operands())
    stats = blank(*sizes.scores()[:3], 2)
    dbias = None if bias is None else blank(*sizes.scores())
    options = mask, bias, np.array([5, 9]) if p else None
    params = sizes.heads, sizes.kv_heads, int(causal), 0.3, p, 3
    return (
        Case("attention", [out, stats], [q, k, v, *options], params),
        Case("attention_grad", [dq, dk, dv, dbias], [g, q, k, v, stats, *options], params),
    )


def with_holes(m, sizes):
    """A mask that hides single pairs, and whole tiles between tiles that are seen."""
    seen = m.normal(*sizes.scores()) > -1
    seen[:, :, :64, 64:128] = seen[:, :, 64:128, :64] = seen[:, 0, 3:4] = seen[..., 5:6] = False
    return seen


def hard_passes(dtype, sizes, hiding):
    m = Maker(dtype)
    options = {
        "causal": {"causal": True},
        "mask": {"mask": with_holes(m, sizes), "p": 0.25},
        "padding": {"mask": np.broadcast_to(np.arange(sizes.keys) > 69, sizes.scores())},
        "bias": {"bias": np.where(with_holes(m, sizes), m.normal(*sizes.scores()), -np.inf)},
    }[hiding]
    forward, backward = both_passes(sizes, m.normal, m.blank, **options)
    g, q, k, v = backward.ins[:4]
    # Each of these must reach the sums of the pairs that are seen, and no others.
    v[0, 5:6, 0] = v[0, -2:-1, -1] = g[0, 3:4, 0] = np.inf
    if hiding != "causal":
        k[0, 5:6, 0] = np.nan
    if hiding in ("mask", "bias"):
        q[0, 3:4, 0] = np.nan
    return forward, backward
