"""Judges one call of a PyTorch function, run through the tracer and the table, against eager."""

import contextlib
from enum import IntEnum

import torch
from support.lowered import cotangents, run_eager, run_lowered

from graph.torch import compile_step
from graph.torch.errors import Refused
from graph.torch.trace.nesting import flatten

RTOL, ATOL = 1e-4, 1e-5
OUR_DRAWS, EAGER_DRAWS = 24, 200
# By the Kolmogorov-Smirnov test, samples of one distribution are this far apart 5 times in 10^6.
LARGEST_DISTANCE = 0.55


class Verdict(IntEnum):
    """An op gets the largest verdict of its samples."""

    UNTESTED = 0
    """Eager PyTorch raises too."""
    NOT_OURS = 1
    """It is right, but no rule ran: PyTorch folded it to a constant, or it returns its argument."""
    RIGHT = 2
    UNINITIALISED = 3
    """Only its shapes and dtypes can be right, and they are."""
    RANDOM = 4
    """Its shapes and dtypes are right, and its draws are distributed as eager's are."""
    FALLS_BACK = 5
    REFUSED = 6
    WRONG = 7
    CRASHES = 8


class MismatchError(Exception):
    pass


def judge(fn, args, kwargs, *, uninitialised=False, static=True, compiled=False):
    """The verdict, and a reason if it is worse than RANDOM. With `compiled`, the values that are
    judged come from `compile_step`, and so through fusion and the memory plan."""
    state = torch.get_rng_state()
    try:
        expected = run_eager(fn, args, kwargs)
    except Exception:
        return Verdict.UNTESTED, ""
    random = not torch.equal(state, torch.get_rng_state())
    ours = _repeated(fn, OUR_DRAWS) if random else fn
    try:
        *found, lowering = run_lowered(ours, args, kwargs, fallback="warn", static=static)
        if compiled and not random:
            found = _run_compiled(fn, args, kwargs, expected[0])
    except Refused as error:
        return Verdict.REFUSED, str(error)
    except Exception as error:
        return Verdict.CRASHES, repr(error)
    try:
        _check_kinds(found[0][0] if random else found[0], expected[0])
        if random:
            _check_draws(found[0], _repeated(fn, EAGER_DRAWS)(*args, **kwargs))
        elif not uninitialised:
            _check_values(found, expected, lambda: _in_float64(fn, args, kwargs))
    except MismatchError as error:
        return Verdict.WRONG, str(error)
    if lowering.fallbacks:
        call, reason = lowering.fallbacks[0]
        return Verdict.FALLS_BACK, f"{call.op}: {reason}"
    if random or uninitialised:
        return Verdict.RANDOM if random else Verdict.UNINITIALISED, ""
    return Verdict.RIGHT if hasattr(lowering, "call") else Verdict.NOT_OURS, ""


def map_tensors(function, item):
    tensors, nesting = flatten(item, torch.is_tensor)
    return nesting.build(map(function, tensors))


def _tensors(item):
    return flatten(item, torch.is_tensor)[0]


class _KeepsGradients(torch.optim.SGD):
    def step(self, closure=None):
        pass


def _run_compiled(fn, args, kwargs, expected):
    """As `run_eager`. The tensors that require gradients are the step's parameters."""
    leaves, nesting = flatten((args, kwargs), torch.is_tensor)
    leaves = [t.detach().clone().requires_grad_(t.requires_grad) for t in leaves]
    seeds = cotangents([t for t in _tensors(expected) if t.requires_grad])

    def with_loss(*inputs):
        given = iter(inputs)
        args, kwargs = nesting.build(t if t.requires_grad else next(given) for t in leaves)
        result = fn(*args, **kwargs)
        tracked = [t for t, it in zip(_tensors(result), _tensors(expected)) if it.requires_grad]
        return sum((t * seed).sum() for t, seed in zip(tracked, seeds)), result

    parameters = [t for t in leaves if t.requires_grad]
    step = compile_step(with_loss, _KeepsGradients(parameters) if seeds and parameters else None)
    _, result = step(*[t for t in leaves if not t.requires_grad])
    return result, [t.grad for t in leaves], leaves


def _repeated(fn, count):
    def repeated(*args, **kwargs):
        calls = [map_tensors(lambda t: t.detach().clone(), (args, kwargs)) for _ in range(count)]
        return [fn(*args, **kwargs) for args, kwargs in calls]

    return repeated


def _check_kinds(result, expected):
    """Compares all but the values of tensors: shapes, dtypes, nesting and Python numbers."""
    kinds = [map_tensors(lambda t: (tuple(t.shape), t.dtype), it) for it in (result, expected)]
    if kinds[0] != kinds[1]:
        raise MismatchError(f"it gives {kinds[0]}, not {kinds[1]}")


def _named(run):
    result, grads, after = run
    yield from ((f"result {i}", t) for i, t in enumerate(_tensors(result)))
    yield from ((f"argument {i} afterwards", t) for i, t in enumerate(after))
    for i, (grad, t) in enumerate(zip(grads, after)):
        yield f"gradient {i}", torch.zeros_like(t) if grad is None else grad


def _in_float64(fn, args, kwargs):
    def widened(t):
        return t.detach().double().requires_grad_(t.requires_grad) if t.is_floating_point() else t

    with contextlib.suppress(Exception):
        return dict(_named(run_eager(fn, *map_tensors(widened, (args, kwargs)))))
    return {}


def _check_values(found, expected, in_float64):
    """Where rounding matters, as in a sum that cancels, float64 is the judge: our error may then
    be a few times eager's own. A gradient that PyTorch makes NaN may be anything here, and one
    that it makes infinite may be NaN."""
    for (name, ours), (_, theirs) in zip(_named(found), _named(expected), strict=True):
        ours, theirs = ours.detach(), theirs.detach()
        if not theirs.is_floating_point():
            off = ours != theirs
        else:
            rtol = max(RTOL, torch.finfo(theirs.dtype).eps)  # one unit in bfloat16's last place
            off = ~torch.isclose(ours, theirs, rtol, ATOL, equal_nan=True)
            if name.startswith("gradient"):
                off &= ~(theirs.isnan() | theirs.isinf() & ours.isnan())
            if off.any() and (exact := in_float64().get(name)) is not None:
                rounding = (theirs - exact).abs().nan_to_num(0, 0).max()
                off &= ~((ours - exact).abs() <= 4 * rounding + rtol * exact.abs() + ATOL)
        if off.any():
            raise MismatchError(
                f"{name} has {ours[off][:3].tolist()}, not {theirs[off][:3].tolist()}, "
                f"in {int(off.sum())} of {off.numel()} elements"
            )


def _statistics(draw):
    """The level, the spread and the order of one draw's elements."""
    x = torch.cat([t.detach().double().flatten() for t in _tensors(draw)]).asinh().nan_to_num(0)
    weights = torch.linspace(-1, 1, len(x), dtype=x.dtype)
    return torch.stack([x.sum(), x.diff().abs().sum(), x @ weights]) / max(len(x), 1)


def _check_draws(ours, theirs):
    ours, theirs = [torch.stack([*map(_statistics, it)]) for it in (ours, theirs)]
    for first, second in ((ours, theirs), (theirs, ours)):
        bounds = first[:, None]
        below = (first <= bounds).double().mean(1)
        distance = (below - (second <= bounds + RTOL).double().mean(1)).max()
        if distance > LARGEST_DISTANCE:
            raise MismatchError(f"its draws are {distance:.2f} from eager's in distribution")
