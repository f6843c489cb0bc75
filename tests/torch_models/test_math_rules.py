"""The rules for arithmetic, reductions and products give what eager PyTorch gives."""

import warnings
from functools import partial
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from support.lowered import assert_like_eager, run_lowered
from support.op_verdicts import Verdict, judge, map_tensors

from graph import ops
from graph.torch import compile_step
from graph.torch.ir.schemas import aten
from graph.torch.lower.table import RULES, Rule


def normal(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=dtype, generator=generator).requires_grad_()


def test_everyday_ops():
    def fn(x, y, n):
        return [
            *(x + y, x - 2, 1 - x, x * y, x / y, torch.add(x, y, alpha=2), x**2, 2**x, -x, n / 2),
            *(x.exp(), x.tanh(), F.gelu(x), F.silu(x), x.relu(), x.softmax(-1), x.log_softmax(0)),
            *(x > y, (n >= 1) & (n != 2), ~(n < 1), torch.where(x > 0, x, 0.5), x.clamp(-1, 1)),
            *(x.masked_fill(n == 0, -1e9), torch.min(x, y), x.double(), n.float(), x.clone()),
            *(x.sum(), x.mean(-1, keepdim=True), x.var(0), x.std(), x.norm(dim=1), x.amax(0)),
            *(x.max(1), x.argmax(), x.topk(2), x.sort(0), x.cumsum(1), x.logsumexp(1), n.any()),
            *(x @ y, torch.einsum("ij,j->i", x, y), n // 2, n % 2, n @ n, x.prod(1)),
        ]

    assert_like_eager(fn, normal(3, 4), normal(4), torch.arange(4))


def assert_right(fn, *args):
    """As `assert_like_eager`, but only the gradients that are finite in PyTorch must be equal."""
    verdict, reason = judge(fn, args, {})
    assert verdict == Verdict.RIGHT, reason


def grid(*axes):
    return [it.flatten().clone() for it in torch.meshgrid(*map(torch.tensor, axes), indexing="ij")]


EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, 3, -3, 6, 25, -25, inf, -inf, nan]
UNARY = {
    name: getattr(module, name)
    for module, names in [
        (torch, "abs sign sqrt rsqrt reciprocal square log log1p exp expm1 frac round logit sinc"),
        (torch, "nan_to_num lgamma erfc erfinv angle acos atanh tanh sigmoid"),
        (F, "relu leaky_relu hardsigmoid softplus mish"),
        (F, "logsigmoid hardshrink softshrink softsign silu"),
        (torch.special, "entr ndtr"),
    ]
    for name in names.split()
} | {
    "clamp": lambda x: (x.clamp(-1, 1), x.clamp(min=0), x.clamp_max(0), x.clamp(2, 1)),
    "powers": lambda x: (x**0, x**1, x**2, x**-1, x**-2, x**1.5, 2**x, 0**x),
    # Eager has no one answer at a pole of digamma, or for these slopes at NaN.
    "digamma": lambda x: (x + 0.25).digamma(),
    "elu": lambda x: [f(x.nan_to_num(0, inf, -inf)) for f in (F.elu, F.celu, F.selu)],
    "hard": lambda x: [f(x.nan_to_num(0, inf, -inf)) for f in (F.relu6, F.hardtanh, F.hardswish)],
    "root": lambda x: x**0.5,
    "threshold": lambda x: F.threshold(x, 0.5, 7),
    "logit with eps": lambda x: torch.logit(x, 0.1),
}
BINARY = {
    name: getattr(torch, name)
    for names in [
        "maximum minimum fmax fmin clamp_min clamp_max pow div remainder fmod atan2 hypot",
        "copysign logaddexp logaddexp2 xlogy",
    ]
    for name in names.split()
} | {
    "rounded": lambda a, b: [torch.div(a, b, rounding_mode=it) for it in ("floor", "trunc")],
    "clamp": lambda a, b: torch.clamp(a, b, torch.ones_like(a)),
    "clamp at a tie": lambda a, b: (torch.clamp(a, b, b), torch.clamp(a, torch.zeros_like(a), b)),
    "xlog1py": torch.special.xlog1py,
}


@pytest.mark.parametrize("name", UNARY)
def test_kinks_and_poles_under_any_gradient(name):
    x, weights = grid(EDGES, [1, 0, nan])
    assert_right(lambda x, w: map_tensors(w.mul, UNARY[name](x)), x.requires_grad_(), weights)


@pytest.mark.parametrize("name", BINARY)
def test_ties_and_poles_of_two_operands(name):
    a, b, weights = grid(EDGES, EDGES, [1, 0, nan])

    def fn(a, b, w):
        return map_tensors(w.mul, BINARY[name](a, b))

    assert_right(fn, a.requires_grad_(), b.requires_grad_(), weights)


ROWS = {
    "max": lambda x: (x.max(1), x.min(1), x.argmax(1), x.argmin()),
    "amax": lambda x: (x.amax(1), x.amin(1), x.aminmax(dim=1)),
    "whole": lambda x: [f(row) for row in x for f in (torch.max, torch.median, torch.nanmedian)],
    "median": lambda x: (x.median(1), x[:5].nanmedian(1), x.sort(stable=True, descending=True)),
    "spread": lambda x: (x.std(1), x.var(1, correction=-1), torch.std_mean(x[:6], 1, False)),
    "norms": lambda x: [x.norm(p, 1) for p in (2, 1, 0, 0.5, 1.5, 3, -1, inf, -inf)],
    "normalize": lambda x: (F.normalize(x), F.cosine_similarity(x, x.flip(1)), x.renorm(2, 0, 1)),
    "products": lambda x: (x.prod(1), x.cumprod(1)),
    "running": lambda x: (x.cummax(1), x.cummin(1), x.cumsum(1)),
    "logcumsumexp": lambda x: x.logcumsumexp(1),
    "softmax": lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)),
    "nan": lambda x: (x.nansum(1), x.nanmean(1), x.count_nonzero(1), x.any(1), x.all(1)),
    "distances": lambda x: (torch.cdist(x[:4], x[:4]), F.pdist(x[:4], 1), x[0].dist(x[0])),
    "euclidean": lambda x: torch.cdist(x[:4], x[:4], compute_mode="use_mm_for_euclid_dist"),
}


@pytest.mark.parametrize("name", ROWS)
def test_rows_with_ties_zeros_and_nan(name):
    rows = [[0.0] * 4, [2, 2, 2, 2], [1, 3, 3, 1], [0, -2, 0, 5], [1, nan, 4, nan], [nan] * 4]
    rows += [[-inf, -inf, 1, 2], [1, inf, -inf, 0], [-inf] * 4]
    assert_right(ROWS[name], torch.tensor(rows, requires_grad=True))


def test_type_promotion():
    def fn(x, wide, n, mask, small):
        operands = [x, wide, wide[0], x[0], n, n[0], mask, small, 3, 0.1, True]
        pairs = [(a, b) for a in operands[:8] for b in operands]
        return [(a * b, a / b, a > b, torch.where(mask, a, b)) for a, b in pairs]

    n, small = torch.tensor([2**24 + 1, -3]), torch.tensor([200, 3], dtype=torch.uint8)
    x, wide = torch.tensor([0.1, 2.0**24]), torch.tensor([0.1, 1e-3], dtype=torch.float64)
    assert_like_eager(fn, x, wide, n, torch.tensor([True, False]), small, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.uint8], ids=str)
def test_integers_are_exact(dtype):
    def fn(a, b):
        matrix = a[:12].view(3, 4)
        return [
            *(a + b, a - b, a * b, a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc")),
            *(a & b, a | b, a ^ 5, ~a, a << b, a >> b, a >> 1, a**2, a.abs(), -a, a.clamp(1, 9)),
            *(a.sum(), a.prod(), a.cumsum(0), a.max(), a.median(), a.dot(b), a == -1, a < 300),
            *(matrix @ matrix.T, matrix @ b[:4], torch.einsum("ij,kj->ik", matrix, matrix)),
        ]

    values = [torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1, -7, 7, 2, 63, 64, -1]
    a, b = [it.to(dtype) for it in grid([*values, 0], values)]
    assert_like_eager(fn, a, b, rtol=0, atol=0)


def test_bools_are_closed_under_sums_and_products():
    def fn(a, b):
        return a + b, a * b, a ^ b, a | True, a.max(), a.sum(), a.cumsum(0), a.maximum(b), a.sort()

    assert_like_eager(fn, *grid([False, True], [False, True]))


def test_an_integer_divided_by_zero_raises():
    with pytest.raises(RuntimeError, match=r"ZeroDivisionError.*test_math_rules.py"):
        run_lowered(lambda a, b: a // b, (torch.tensor([4, 5]), torch.tensor([2, 0])))


@pytest.mark.parametrize("shape", [(), (1,), (0, 3), (3, 0)], ids=str)
def test_tensors_with_no_axes_or_no_elements(shape):
    functions = "sum mean prod logsumexp softmax cumsum cummax logcumsumexp sort any std nansum"
    functions += " amax argmax max median" if shape[-1:] != (0,) else ""

    def fn(x):
        return [getattr(x, name)(-1) for name in functions.split()], x.sum(), x.norm(dim=-1)

    with warnings.catch_warnings(action="ignore"):
        assert_right(fn, normal(*shape))


def test_special_functions_have_the_digits_of_float64():
    def fn(x, unit):
        return x.lgamma(), x.digamma(), x.erfc(), unit.erfinv()

    x = torch.cat([torch.linspace(-9.3, 25, 60), torch.logspace(-20, 20, 9)]).double()
    unit = torch.cat([torch.linspace(-12, 12, 41).double().tanh(), torch.tensor([1e-30])])
    assert_like_eager(fn, x, unit, rtol=1e-11, atol=0)
    # PyTorch's own slope of digamma has only nine digits.
    assert_like_eager(fn, x.requires_grad_(), unit.requires_grad_(), rtol=2e-9, atol=0)


def test_gradients_of_gradients():
    def fn(x):
        y = x.clamp(-1, 1) ** 2 * x.abs() + F.hardswish(x) + x.relu() * x.maximum(x.flip(0))
        (slope,) = torch.autograd.grad(y.sum() + x.norm() + x.max() ** 2, x, create_graph=True)
        return slope.square().sum()

    assert_like_eager(fn, normal(7))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_float_argument_needs_no_new_plan(dtype):
    def fn(x, n, c):
        return [
            *(x + c, c - x, x * c, c / x, x / c, x % c, x.abs() ** c, c**x, n * c, x > c, n < c),
            *(x.add(x, alpha=c), x.addcmul(x, x, value=c), x.lerp(-x, c), x.clamp(1 - c, 1 + c)),
            x.fmod(c),
            *(x.masked_fill(x > 0, c), torch.where(x > 0, x, c), x.addmm(x, x, beta=c, alpha=c)),
        ]

    x, n = normal(3, 3, dtype=dtype).detach(), torch.arange(3)
    step, plans = compile_step(fn, fallback="error"), []
    for c in (0.1, 0.7, 2.0):
        for ours, theirs in zip(step(x, n, c), fn(x, n, c), strict=True):
            torch.testing.assert_close(ours, theirs, rtol=1e3 * torch.finfo(dtype).eps, atol=0)
        plans.append(step.plan)
    assert step.traces == 1
    assert all(plan is plans[0] for plan in plans)


def test_what_changes_nothing_launches_nothing():
    def kernels(fn):
        step = compile_step(fn, fallback="error")
        return [(row.kernel, row.detail) for row in step.profile(x, repeat=1).rows]

    def roundabout(x):
        same = (x.float().clone().contiguous() * 1 / 1).type_as(x) ** 1
        return torch.add(same[None].sum(0), x, alpha=1).exp()

    x = normal(3, 4).detach()
    assert kernels(roundabout) == kernels(lambda x: (x + x).exp())


def test_the_judge_finds_a_wrong_value_gradient_or_distribution(monkeypatch):
    def verdict(op, wrong, fn):
        monkeypatch.setitem(RULES, op, Rule(wrong, ("x",), ()))
        return judge(fn, (normal(9),), {})[0]

    assert verdict(aten.sin, lambda x: ops.sin(x) * 1.001, torch.sin) == Verdict.WRONG
    assert verdict(aten.cos, lambda x: ops.stop_gradient(ops.cos(x)), torch.cos) == Verdict.WRONG
    assert verdict(aten.tan, lambda x: x.missing, torch.tan) == Verdict.CRASHES
    for low, expected in ((0, Verdict.RANDOM), (0.5, Verdict.WRONG)):
        draw = partial(ops.uniform, low, size=9)
        assert verdict(aten.rand_like, lambda x, draw=draw: draw(), torch.rand_like) == expected
    assert judge(lambda x: torch.ones_like(x).exp(), (normal(9),), {})[0] == Verdict.NOT_OURS
