"""The one table of kernel signatures, which every engine implements.

Unless a kernel says otherwise: its float operands share one dtype, indices are int64, tensors are
contiguous, outputs are written whole and never read, and any axis may be empty. `name?` may be
None, and `*name` stands for any number. A param is an int, or a float where it is marked `:f`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

Flops = Callable[[Sequence[Any], Sequence[Any], Sequence[Any]], float]


@dataclass(frozen=True)
class Kernel:
    name: str
    outs: str
    ins: str
    params: str = ""
    updates: bool = False
    """It also reads its outputs."""
    checks: str = ""
    """What it calls an index that it may report as out of range."""
    in_place: tuple[tuple[int, int], ...] = ()
    """(out, in) pairs that may be the same memory, if they have the same layout."""
    strided_rows: bool = False
    """Its outputs need unit stride only in their last axis."""
    flops: Flops | None = None
    """Arithmetic of a launch (outs, ins, params), where that and not memory sets its time."""


def _attention_flops(products: int, first: int) -> Flops:
    def count(outs: Sequence[Any], ins: Sequence[Any], params: Sequence[Any]) -> float:
        q, k = ins[first : first + 2]
        keys = k.shape[1] - (min(q.shape[1], k.shape[1]) / 2 if params[1] else 0)
        return 2 * products * q.size * keys

    return count


def _conv_flops(y: Any, weight: Any) -> float:
    return 2 * y.size * weight.size / weight.shape[0]


_CONV = "stride_h stride_w top left dilation_h dilation_w groups"
_POOL = "kind size_h size_w stride_h stride_w top left dilation_h dilation_w divisor"

_TABLE = [
    # Runs a Program on every element. Inputs broadcast to the one shape of the outputs. Any strides
    # and dtypes. Any output may be the same memory as an input of the same layout.
    Kernel("map", "*outs", "*ins", "program", strided_rows=True),
    # out[i] = start + i * step, in int64.
    Kernel("arange", "out", "", "start step"),
    # a (..., m, k) @ b (..., k, n), with any strides; leading axes broadcast. Each element is one
    # chain of fused multiply-adds from zero, in the order of k. With a program, the product is its
    # first input, the extras (as in map) are the others, and outs are its outputs; without one
    # there is one out. Outs have unit stride in their last axis, and the first has the product's
    # dtype. No out overlaps any input.
    Kernel(
        "matmul",
        "*outs",
        "a b *extras",
        "program?",
        strided_rows=True,
        flops=lambda outs, ins, params: 2 * outs[0].size * ins[0].shape[-1],
    ),
    # x (outer, n, inner), any strides -> out (outer, inner). kind: 0 sum / divisor, 1 max, 2 min.
    # NaN propagates. A result depends only on its n values and their order. x may be int64, with
    # a divisor of 1.
    Kernel("reduce", "out", "x", "kind divisor:f"),
    # Over the rows of x (rows, n). kind: 0 softmax, 1 log_softmax, 2 logsumexp, whose y is (rows,).
    Kernel("softmax", "y", "x", "kind", in_place=((0, 0),)),
    # `saved` is y, or x for logsumexp.
    Kernel("softmax_grad", "dx", "g saved", "kind", in_place=((0, 0),)),
    # x (rows, n); weight and bias (n,); stats (rows, 2) holds mean and 1 / sqrt(variance + eps).
    # With center = 0 the mean is taken as zero: RMS norm.
    Kernel("norm", "y stats", "x weight? bias?", "eps:f center"),
    # `addend` (rows, n) is added to dx: the gradient that a residual connection brings.
    Kernel(
        "norm_grad",
        "dx? dweight? dbias?",
        "g x weight? stats addend?",
        "center",
        in_place=((0, 0), (0, 4)),
    ),
    # logits (rows, n), targets (rows,). reduction: 0 none, with loss (rows,); 1 sum; 2 mean.
    # stats (rows, 2) holds each row's max and log of its shifted sum. count () is the int64 number
    # of targets that are not ignored.
    Kernel(
        "cross_entropy",
        "loss stats count",
        "logits targets",
        "ignore_index reduction",
        checks="target",
    ),
    # g has the shape of the loss.
    Kernel(
        "cross_entropy_grad",
        "dlogits",
        "logits targets stats count g",
        "ignore_index reduction",
        in_place=((0, 0),),
    ),
    # q (batch, queries, heads * dim), k (batch, keys, heads * dim), v (batch, keys, heads * vdim).
    # These, out, g and the gradients need unit stride only in their last axis. mask is bool
    # (batch, heads, queries, keys) with any strides. stats is (batch, heads, queries, 2), private
    # to the engine. key and stream are as in dropout, which is indexed like the mask.
    Kernel(
        "attention",
        "out stats",
        "q k v mask? key?",
        "heads causal p:f stream",
        flops=_attention_flops(2, first=0),
    ),
    Kernel(
        "attention_grad",
        "dq dk dv",
        "g q k v stats mask? key?",
        "heads causal p:f stream",
        strided_rows=True,
        flops=_attention_flops(5, first=1),
    ),
    # out[i] = table[ids[i]], for ids (n,) and table (rows, width).
    Kernel("embedding", "out", "ids table", checks="id"),
    # dtable[ids[i]] += g[i], in the order of i.
    Kernel("embedding_grad", "dtable", "ids g", updates=True, checks="id"),
    # out[o, j, i] = x[o, indices[o, j, i], i], for x (outer, n, inner), which may also be int64.
    # The inputs have any strides. An index from -n to -1 counts from the end.
    Kernel("gather", "out", "indices x", checks="index"),
    # dx[o, indices[o, j, i], i] += g[o, j, i], in the order of j. The inputs have any strides.
    Kernel("gather_grad", "dx", "indices g", updates=True, checks="index"),
    # Over the rows of x (rows, n), n a power of two. For half = 1, 2, 4...: each pair (a, b) that
    # is half apart becomes (a + b, a - b). Last, times scale.
    Kernel("hadamard", "y", "x", "scale:f", in_place=((0, 0),)),
    # y = x / (1 - p) where kept, else x * 0. key is int64 (seed, counter). Whether element i is
    # kept depends on key, stream and i alone, in the same way on every engine.
    Kernel("dropout", "y", "x key", "p:f stream", in_place=((0, 0),)),
    # x (batch, groups * ins, h, w), weight (groups * outs, ins, kh, kw), bias (groups * outs,).
    # y[n, o, i, j] = bias[o] + the sum over c, a, b of weight[o, c, a, b] * x[n, o // outs * ins
    # + c, i * stride_h + a * dilation_h - top, j * stride_w + b * dilation_w - left], with x zero
    # outside its bounds. y's shape implies the padding below and to the right. Only the batch may
    # be empty, and no sum's order depends on it, except in the weight's gradient.
    Kernel("conv2d", "y", "x weight bias?", _CONV, flops=lambda o, i, _: _conv_flops(o[0], i[1])),
    Kernel("conv2d_dx", "dx", "g weight", _CONV, flops=lambda o, i, _: _conv_flops(i[0], i[1])),
    Kernel("conv2d_dw", "dweight", "g x", _CONV, flops=lambda o, i, _: _conv_flops(i[0], o[0])),
    # x (planes, h, w) -> y (planes, oh, ow), where only planes may be empty. Windows lie as in
    # conv2d, and only their elements inside x count. kind: 0 max, which is -inf of nothing and
    # propagates NaN; 1 sum / divisor; 2 sum / the elements inside x; 3 sum / the elements inside
    # x and its padding of top and left on both sides; 4 the mean of rows floor(i * h / oh) up to
    # ceil((i + 1) * h / oh), and columns likewise, which ignores the other params. Only max has
    # a dilation other than 1.
    Kernel("pool2d", "y", "x", _POOL),
    # Only max has x. A window's gradient goes to its last NaN, or else to its first maximum, in
    # row-major order. An element adds up its windows' gradients in a fixed order.
    Kernel("pool2d_grad", "dx", "g x?", _POOL),
    # x (outer, channels, inner), not empty -> each channel's mean and biased variance.
    Kernel("batch_stats", "mean variance", "x"),
    # g and x as above, but they may be empty; the others (channels,). With z = (x - mean) * rstd,
    # and sums over a channel's n elements: dbias = sum(g), dweight = sum(g * z), and
    # dx = (g - dbias / n - z * dweight / n) * scale.
    Kernel("batch_norm_grad", "dx? dweight? dbias?", "g x mean rstd scale", in_place=((0, 0),)),
    # For each pair: to = source, or to += source where its param is 1.
    Kernel("accumulate", "*to", "*sources", "*adds", updates=True),
    # total (), always float64, is the sum of the squares of every element.
    # The tensors may mix float32 and float64.
    Kernel("sum_squares", "total", "*tensors"),
    # One update of all parameters, as PyTorch's. Outs are (parameter, m, v, int64 step count) for
    # each; ins are their gradients, then hyper, then squares. hyper is float64 (lr, weight_decay,
    # max_grad_norm, beta1, beta2, eps). With squares, the total from sum_squares, gradients count
    # as scaled by min(1, max_grad_norm / (sqrt(squares) + 1e-6)). Params: maximize, then for each
    # parameter whether it decays. For AMSGrad, each has the largest v so far before its count.
    Kernel("adamw", "*state", "*grads hyper squares?", "maximize *decays", updates=True),
    # Likewise, with (parameter, momentum buffer?, step count) for each, and hyper (lr,
    # weight_decay, max_grad_norm, momentum, dampening, nesterov).
    Kernel("sgd", "*state", "*grads hyper squares?", "maximize *decays", updates=True),
]

KERNELS = {kernel.name: kernel for kernel in _TABLE}
