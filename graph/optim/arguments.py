"""Checks of the optimizers' arguments. They run again whenever an option is set."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from graph.core.parameter import Parameter
from graph.engines.errors import GraphError
from graph.ops.arguments import check_count, check_float, check_nonnegative
from graph.optim.groups import Check, Options

NoDecay = Iterable[Parameter | str] | Callable[[Parameter], bool]
_NOT_OPTIONS = {"self", "__class__", "params", "max_grad_norm", "no_decay"}
_WITHOUT_EFFECT = {"foreach", "fused", "capturable"}


def options_in(arguments: dict[str, Any]) -> dict[str, Any]:
    """The defaults of the groups, from the `locals()` of a constructor."""
    return {key: it for key, it in arguments.items() if key not in _NOT_OPTIONS | _WITHOUT_EFFECT}


def exempt_from_decay(no_decay: NoDecay, params: Sequence[Parameter]) -> frozenset[Parameter]:
    if callable(no_decay):
        return frozenset(filter(no_decay, params))
    if not isinstance(no_decay, Iterable | None):
        raise GraphError(f"no_decay takes parameters, names or a function, not {no_decay!r}")
    exempt = set()
    for item in [no_decay] if isinstance(no_decay, str | Parameter) else no_decay or ():
        if isinstance(item, Parameter):
            exempt.add(item)
        elif named := [p for p in params if isinstance(item, str) and item in p.all_names()]:
            exempt.update(named)
        else:
            raise GraphError(f"no_decay lists {item!r}, but no parameter has that name")
    return frozenset(exempt)


def check_max_grad_norm(limit: Any) -> float | None:
    return None if limit is None else check_nonnegative(limit, "max_grad_norm")


def check_numbers(*names: str) -> Check:
    return partial(_check_numbers, names)


def _check_numbers(names: tuple[str, ...], options: Options) -> None:
    if options.get("differentiable"):
        raise GraphError("differentiable=True is not offered: an update has no gradient")
    for name in names:
        check_nonnegative(options[name], name)


def _length(option: Any) -> int:
    is_vector = isinstance(option, tuple | list) or getattr(option, "ndim", 0) == 1
    return len(option) if is_vector else 0


def check_sgd(options: Options) -> None:
    _check_numbers(("momentum", "dampening", "weight_decay"), options)
    if options["nesterov"] and (options["momentum"] == 0 or options["dampening"] != 0):
        raise GraphError("nesterov needs a momentum above 0, and no dampening")


def check_adam(options: Options) -> None:
    _check_numbers(("eps", "weight_decay"), options)
    _check_betas(options["betas"])


def check_sparse_adam(options: Options) -> None:
    if not check_nonnegative(options["eps"], "eps"):
        raise GraphError("eps must be above 0, or a row whose gradient is zero would become NaN")
    _check_betas(options["betas"])


def _check_betas(betas: Any) -> None:
    if _length(betas) != 2:
        raise GraphError(f"betas must be a pair of numbers, not {betas!r}")
    if 1 in (check_nonnegative(betas[0], "beta1", 1), check_nonnegative(betas[1], "beta2", 1)):
        raise GraphError(f"beta1 and beta2 must be below 1, not {betas!r}")


def check_adamw(options: Options) -> None:
    check_adam(options)
    if not options.get("decoupled_weight_decay", True):
        raise GraphError("AdamW always decouples its weight decay: use Adam")


def check_muon(options: Options) -> None:
    _check_numbers(("momentum", "eps", "weight_decay"), options)
    for p in options["params"]:
        if len(p.shape) != 2:
            raise GraphError(
                f"Muon takes only matrices, and {p.name!r} has shape {p.shape}: give the other "
                "parameters to a second optimizer, as in g.compile([muon, adamw])"
            )
    if _length(coefficients := options["ns_coefficients"]) != 3:
        raise GraphError(f"ns_coefficients must be three numbers, not {coefficients!r}")
    for coefficient in coefficients:
        check_float(coefficient, "each of ns_coefficients")
    if check_count(options["ns_steps"], "ns_steps", 0) >= 100:
        raise GraphError(f"ns_steps must be below 100, not {options['ns_steps']}")
    if (name := options["adjust_lr_fn"]) not in (None, "original", "match_rms_adamw"):
        raise GraphError(f'adjust_lr_fn must be "original" or "match_rms_adamw", not {name!r}')
