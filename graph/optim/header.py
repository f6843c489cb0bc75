"""What the header of a weights file says of optimizers: which they are, and their options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from graph.engines.errors import GraphError
from graph.optim.base import Optimizer
from graph.optim.fused import Adam, AdamW
from graph.optim.groups import Group, Options, is_number

_DAMAGED = "its pinarena header is damaged"


def optimizers_header(opts: Sequence[Optimizer]) -> dict[str, Any]:
    entries = [_entry(opt) for opt in opts]
    return {"optimizers": entries} if len(entries) > 1 else {"optimizer": entries[0]}


def options_to_load(
    header: dict[str, Any], opts: Sequence[Optimizer], strict: bool
) -> list[list[Options]]:
    """For each group of each optimizer, the saved values of "lr" and of any option that either side
    has set since its optimizer was made. The others stay as the constructor was told."""
    entries = [header["optimizer"]] if "optimizer" in header else header.get("optimizers", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise GraphError(_DAMAGED)
    if not (opts and entries):
        if opts and strict:
            raise GraphError("it holds no optimizer state: load it without one")
        return []
    saved, ours = [str(entry.get("kernel")) for entry in entries], [_kind(opt) for opt in opts]
    if saved != ours:
        raise GraphError(
            f"it holds the state of {' and '.join(saved)}, not of {' and '.join(ours)}"
        )
    try:
        return [_options(entry, opt, strict) for entry, opt in zip(entries, opts)]
    except (TypeError, KeyError, IndexError, AttributeError):
        raise GraphError(_DAMAGED) from None


def _kind(opt: Optimizer) -> str:
    if isinstance(opt, Adam) and not isinstance(opt, AdamW):
        return type(opt).__name__  # it shares its kernel with AdamW, but not its meaning
    return opt.kernel or type(opt).__name__


def _entry(opt: Optimizer) -> dict[str, Any]:
    rates = [group.get("lr") for group in opt.param_groups]
    return {
        "kernel": _kind(opt),
        "lr": rates if len(rates) > 1 else rates[0],
        "groups": [
            {
                "options": {
                    key: it for key, it in group.items() if key != "params" and _is_plain((key, it))
                },
                "altered": sorted(key for key in group.altered if isinstance(key, str)),
            }
            for group in opt.param_groups
        ],
    }


def _is_plain(option: Any) -> bool:
    if type(option) is tuple:
        return all(map(_is_plain, option))
    return isinstance(option, str | bool | None) or is_number(option)


def _options(entry: dict[str, Any], opt: Optimizer, strict: bool) -> list[Options]:
    rates = entry["lr"] if isinstance(entry["lr"], list) else [entry["lr"]]
    if len(rates) != len(opt.param_groups):
        if strict:
            raise GraphError(
                f"its optimizer has {len(rates)} groups of parameters, not "
                f"{len(opt.param_groups)}. Use strict=False to load all but their options"
            )
        return []
    groups = entry.get("groups", [{"options": {}, "altered": []}] * len(rates))
    return [_changes(groups[i], rates[i], group) for i, group in enumerate(opt.param_groups)]


def _changes(saved: dict[str, Any], lr: Any, group: Group) -> Options:
    keys = saved["options"].keys() & {*saved["altered"], *group.altered}
    changes = {key: _tuples(saved["options"][key]) for key in keys}
    return changes | {"lr": lr} if "lr" in group else changes


def _tuples(option: Any) -> Any:
    return tuple(map(_tuples, option)) if isinstance(option, list) else option
