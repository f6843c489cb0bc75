"""Brings a value that release 0.1 pickled up to date, such as a model's `weight.T`."""

from __future__ import annotations

from typing import Any

from graph.core.registry import REGISTRY
from graph.engines.errors import GraphError


class OldOp:
    """Holds the attributes of an op whose class is gone."""

    def __new__(cls, *fields: Any) -> OldOp:  # one of its attributes may be a named tuple
        return super().__new__(cls)


# By class, the ops whose attributes were just the keywords of their functions.
_BY_KEYWORD = {
    **{kind: kind.lower() for kind in ("Sum", "Mean", "Max", "Min", "Var", "LogSumExp", "Softmax")},
    **{kind: kind.lower() for kind in ("Matmul", "Linear", "Embedding", "Transpose", "Arange")},
    "Hadamard": "hadamard",
    "LayerNorm": "layer_norm",
    "LogSoftmax": "log_softmax",
    "Rotary": "rotary_embedding",
    "StopGradient": "stop_gradient",
    "TakeAlongAxis": "take_along_axis",
}


def made_again(op: Any, inputs: tuple[Any, ...]) -> Any:
    """The value that today's function gives for the same call."""
    operands = [vars(it).get("number", it) for it in inputs]  # a literal is given as its number
    name, args, kwargs = _call(type(op).__name__, vars(op), operands)
    return REGISTRY[name].function(*args, **kwargs)


def _call(kind: str, old: dict[str, Any], operands: list[Any]) -> tuple[str, Any, dict[str, Any]]:
    x, *rest = operands
    match kind:
        case _ if kind in _BY_KEYWORD:
            return _BY_KEYWORD[kind], operands, old
        case "Reshape" | "BroadcastTo":
            return "reshape" if kind == "Reshape" else "broadcast_to", (x, rest), {}
        case "Concatenate" | "Stack":
            return kind.lower(), (operands,), old
        case "SwapAxes":
            return "swapaxes", (x, *old["axes"]), {}
        case "Slice":
            return "slice", (x, old["index"]), {}
        case "AsType":
            return "astype", (x, old["dtype"]), {}
        case "Elementwise" if old["name"] == "gelu":
            return "gelu", (x, "tanh" if "tanh" in old["_call"].formula else "none"), {}
        case "Elementwise" if old["name"] == "clip" and len(rest) == 1:
            return "clip", (x, None, *rest) if "min" in old["_call"].formula else operands, {}
        case "Elementwise" | "Predicate" | "BoolOperator" | "Where":
            return old["name"], operands, {}
    raise GraphError(
        f"this pickle of release 0.1 holds the result of the op {kind}, which cannot be restored. "
        "Open it with that release, and store only layers and parameters, or use graph.save"
    )
