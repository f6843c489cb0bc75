"""Runs a record's twin, the same function in PyTorch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from graph.builder import Builder
from graph.core.access import custom_nodes
from graph.engines import observing
from graph.verify.report import Result, add_note
from graph.verify.run_sample import Arrays, Trial, as_tuple, is_float
from graph.verify.torch_subject import as_numpy, as_tensor, autograd_nodes


class Twin:
    """One forward pass of the twin on a trial's inputs."""

    def __init__(self, trial: Trial) -> None:
        import torch

        with torch.inference_mode(False), torch.enable_grad(), observing() as engines:
            leaves = {
                name: as_tensor(x.copy()).requires_grad_(is_float(x))
                for name, x in trial.inputs.items()
            }
            # A user's twin may write in place, which PyTorch does not allow of a leaf.
            call = trial.call_with([t if trial.built_in else t.clone() for t in leaves.values()])
            self.tensors = as_tuple(trial.record.twin(torch, *call.args, **call.kwargs))
        if engines:
            raise ValueError("the twin ran one of our graphs: write it in plain PyTorch")
        if not self.tensors or not all(isinstance(it, torch.Tensor) for it in self.tensors):
            raise TypeError(f"the twin must return tensors, and not {self.tensors!r}")
        self._leaves = {name: leaf for name, leaf in leaves.items() if leaf.requires_grad}

    @property
    def outputs(self) -> list[np.ndarray]:
        return [as_numpy(t) for t in self.tensors]

    def gradients(self, index: int, seed: np.ndarray) -> Arrays:
        import torch

        output, leaves = self.tensors[index], self._leaves
        if not output.is_floating_point():
            return {}
        if not (output.requires_grad and leaves):
            return {name: np.zeros(leaf.shape) for name, leaf in leaves.items()}
        with torch.inference_mode(False):
            weight, wanted = torch.from_numpy(seed).to(output.dtype), [*leaves.values()]
            found = torch.autograd.grad(
                output, wanted, weight, retain_graph=True, materialize_grads=True
            )
        return {name: as_numpy(grad) for name, grad in zip(leaves, found)}


def note_parameters(result: Result, trial: Trial, gradients: Iterable[str]) -> None:
    """Says so if some of these are for parameters, of which a twin knows nothing."""
    if set(gradients) - set(trial.inputs):
        add_note(result, "the twin has no gradients for its parameters: gradcheck checks those")


def check_independent(trial: Trial) -> None:
    """Raises if the subject is in PyTorch, and its twin is only the subject again."""
    if not trial.in_pytorch:
        return
    g = trial.build(Builder(engine="numpy"), output=None)
    (node,) = custom_nodes(g.schedule.nodes)

    def run_subject() -> Any:
        g.forward(**trial.inputs)
        return node.saved[0][1] if node.saved else ()

    functions, lines = _code_of(run_subject)
    twins_functions, twins_lines = _code_of(lambda: Twin(trial).tensors)
    # A Function may share its forward with the twin, since the backward is then what differs.
    if functions & twins_functions or (not functions and lines and lines <= twins_lines):
        raise ValueError(
            "the twin runs the subject's own code, so it would be compared with itself: "
            "write the twin another way, in plain PyTorch"
        )


def _code_of(run: Callable[[], Any]) -> tuple[set[type], set[tuple[Any, int]]]:
    """The user's autograd Functions behind its results, and their lines that called PyTorch."""
    import torch

    lines = set()

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            frame: Any = sys._getframe(1)
            while frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
                frame = frame.f_back
            if not frame.f_globals.get("__name__", "").startswith("graph.verify."):
                lines.add((id(frame.f_code), frame.f_lineno))
            return func(*args, **(kwargs or {}))

    with Watching():
        outputs = run()
    classes = {getattr(node, "_forward_cls", None) for node in autograd_nodes(outputs)}
    return {it for it in classes if it and not it.__module__.startswith("torch.")}, lines
