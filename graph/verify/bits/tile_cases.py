"""The families of kernel_cases.py for attention, windows and recurrences."""

from __future__ import annotations

from itertools import product

import numpy as np

from graph.verify.bits.operands import Case, Cases, Maker


def attentions(m: Maker) -> Cases:
    sizes = [(2, 2, 3, 5, 4, 3), (1, 2, 70, 131, 19, 8), (1, 1, 66, 20, 70, 67), (1, 1, 2, 0, 2, 2)]
    sizes += [(1, 2, 1, 300, 3, 67), (1, 1, 1, 70, 37, 150)]
    for size, masking in product(sizes, (None, "mask", "bias")):
        batch, heads, queries, keys, dim, vdim = size
        scores, kv_heads = (batch, heads, queries, keys), 1 if masking == "bias" else heads
        q = m.normal(batch, queries, heads * dim + 2)[..., 2:]
        k, v = m.normal(batch, keys, kv_heads * dim), m.normal(batch, keys, kv_heads * vdim)
        mask = bias = dbias = key = None
        if masking:
            seen, key = m.normal(batch, 1, queries, keys) > -0.5, np.array([5, 9])
            seen[..., 1:2, :] = seen[..., :2] = seen[..., keys - 1 :] = False
            k[:, 1:2] = v[:, 1:2] = np.nan
        if masking == "mask":
            mask = np.broadcast_to(seen, scores)
        if masking == "bias":
            bias = np.where(seen, m.normal(*scores), -np.inf)
            dbias = m.blank(*scores[:3], keys + 1)[..., 1:]
        params = heads, kv_heads, int(masking == "mask"), 3 / (dim + 4), 0.25 if masking else 0.0, 3
        out, stats = m.blank(batch, queries, heads * vdim), m.blank(*scores[:3], 2)
        grads = [m.blank(*x.shape[:2], x.shape[2] + 1)[..., 1:] for x in (q, k, v)]
        ins = [m.normal(*out.shape), q, k, v, stats, mask, bias, key]
        grad = Case("attention_grad", [*grads, dbias], ins, params)
        yield Case("attention", [out, stats], [q, k, v, mask, bias, key], params, grad)


def convolutions(m: Maker) -> Cases:
    for x, weight, y, params in [
        ((0, 2, 3, 3), (2, 2, 1, 1), (3, 3), (1, 1, 0, 0, 1, 1, 1)),
        ((2, 4, 7, 6), (6, 2, 3, 2), (4, 2), (2, 3, 1, 0, 1, 2, 2)),
        ((3, 35, 20, 19), (34, 35, 2, 1), (20, 19), (1, 1, 1, 0, 1, 1, 1)),
        # Several blocks of terms in y, and in a phase of dx. Then several tiles in an image.
        ((1, 44, 5, 4), (2, 44, 3, 3), (3, 2), (1, 1, 0, 0, 1, 1, 1)),
        ((1, 2, 5, 9), (90, 2, 3, 4), (3, 3), (2, 4, 1, 3, 1, 2, 1)),
        ((1, 2, 70, 40), (2, 1, 3, 2), (35, 20), (2, 2, 1, 0, 1, 1, 2)),
        # A group in each lane, and rows that are whole vectors.
        ((2, 7, 4, 9), (7, 1, 2, 3), (5, 9), (1, 1, 1, 1, 1, 1, 7)),
        ((1, 2, 5, 18), (3, 2, 3, 3), (3, 16), (1, 1, 0, 0, 1, 1, 1)),
        # Sums by columns: in bands of wide planes, and over the images of narrow ones.
        ((1, 2, 67, 18), (2, 1, 3, 3), (67, 18), (1, 1, 1, 1, 1, 1, 2)),
        ((3, 3, 7, 6), (3, 1, 3, 3), (4, 3), (2, 2, 1, 1, 1, 1, 3)),
    ]:
        g = m.normal(x[0], weight[0], *y)
        ins = [m.normal(*x), m.normal(*weight), m.normal(weight[0]) if params[6] == 1 else None]
        yield Case("conv2d", [m.blank(*g.shape)], ins, params)
        yield Case("conv2d_dx", [m.blank(*x)], [g, ins[1]], params)
        yield Case("conv2d_dw", [m.blank(*weight)], [g, ins[0]], params)
    ins = [m.normal(3, 1, 7, 7), m.normal(3, 4200, 7, 7)]  # more tiles than splits
    yield Case("conv2d_dw", [m.blank(1, 4200, 1, 1)], ins, (1, 1, 0, 0, 1, 1, 1))


def poolings(m: Maker) -> Cases:
    for kind, planes in product(range(5), (0, 9)):
        x, params = m.normal(planes, 8, 7).round(), (kind, 3, 2, 2, 1, 1, 1, 1, 1 + (kind == 0), 5)
        x[:1, 2, 2:5], x[5:] = np.nan, x[5:] / 3  # ties, NaNs, and sums that round
        y = planes, 5, 7
        yield Case("pool2d", [m.blank(*y)], [x], params)
        yield Case("pool2d_grad", [m.blank(*x.shape)], [m.normal(*y), None if kind else x], params)


def recurrences(m: Maker) -> Cases:
    for (times, batch, n), lstm, masked in product([(2, 9, 35), (0, 2, 3)], (1, 0), (0, 1)):
        each, wide = (times, batch, n), (times, batch, (3 + lstm) * n)
        inputs, weight, h = m.normal(*wide), m.normal(wide[2], n) / n, m.normal(batch, n)
        bias = None if lstm or masked else m.normal(wide[2])
        c, last_c, dc = (m.normal(batch, n) if lstm else None for _ in range(3))
        mask = m.normal(times, batch) > -0.5 if masked else None
        hs, gates = m.blank(times + 1, batch, n), inputs if masked else m.blank(*wide)
        outs, ins = [gates, m.blank(*each), hs, last_c], [inputs, weight, bias, h, c, mask]
        yield Case("recurrence", [None, None, *outs[2:]], ins, (masked,))
        grads = [gates if masked else m.blank(*wide), None if lstm else m.blank(*wide)]
        saves = [*outs[:3], weight, m.normal(*each), h, c, mask]
        grad = Case("recurrence_grad", [*grads, m.blank(batch, n), dc], saves, (masked,))
        yield Case("recurrence", outs, ins, (masked,), then=grad)
