"""Looks back at the calls that a recorder has made: cuts a run of them out, undoes it, or puts a
call into it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from graph.torch.ir.program import Builtin, Call, Program, Var, map_vars
from graph.torch.trace.aliasing import Alias
from graph.torch.trace.recording import Recorder

_START = Builtin("start")


class Section:
    """All the calls that the recorder makes from the moment that this is created."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._refusal = recorder, recorder.refusal
        self._writes, self._items = len(recorder.writes), len(recorder.items)
        # Calls may be put in before it, so a position would not last.
        self._start = Call(_START, {}, [])
        recorder.calls.append(self._start)

    @property
    def calls(self) -> list[Call]:
        return self._recorder.calls[position_of(self._recorder.calls, self._start) + 1 :]

    @property
    def written(self) -> list[tuple[Alias, Var]]:
        """For each write in place, the root that it changed and what that held before."""
        return self._recorder.writes[self._writes :]

    @property
    def writes_outside(self) -> bool:
        """Whether it has written to a tensor that it did not make."""
        made = {it for call in self.calls for it in call.results}
        return any(var not in made and var.constant is None for _, var in self.written)

    def check(self) -> None:
        """Raises if the section was refused, or has read a number from a tensor."""
        recorder = self._recorder
        for _, place in [*recorder.items.values()][self._items :]:
            recorder.refuse_reading("this .item()", place)
        if recorder.refusal is not None:
            raise recorder.refusal

    def program(self, inputs: Sequence[Var], outputs: Sequence[Var]) -> Program:
        """Its inputs are the given ones, and then whatever else the section reads from outside."""
        calls = [it for it in self.calls if set(inputs).isdisjoint(it.results)]
        calls = Program([], calls, [*outputs]).pruned().calls
        known = {*inputs, *[it for call in calls for it in call.results]}
        read = dict.fromkeys([*[it for call in calls for it in call.operands], *outputs])
        free = [it for it in read if it not in known and it.constant is None]
        return Program([*inputs, *free], calls, [*outputs])

    def undo(self) -> None:
        """Takes back its effects. Its other calls stay until they are pruned."""
        recorder, calls = self._recorder, self.calls
        recorder.calls[len(recorder.calls) - len(calls) :] = [c for c in calls if not c.has_effect]
        for root, before in reversed(self.written):
            recorder.write(root, before, True)
        del recorder.writes[self._writes :]
        while len(recorder.items) > self._items:
            recorder.symbols.drop_unknown(recorder.items.popitem()[0])
        recorder.refusal = self._refusal


def position_of(calls: Sequence[Call], call: Call | None) -> int:
    return next(at for at in reversed(range(len(calls))) if calls[at] is call)


def pass_through(recorder: Recorder, var: Var, op: Builtin, **args: Any) -> Var:
    """Has every reader of a call's result, past and future, read it through a call of `op`.
    Returns what that call reads."""
    source = var.call
    assert source is not None
    source.results[source.results.index(var)] = before = replace(var)
    call = Call(op, {"tensors": [before], **args}, [var], source.place)
    recorder.calls.insert(position_of(recorder.calls, source) + 1, call)
    return before


def repeated(calls: Sequence[Call], renamed: dict[Var, Var]) -> list[Call]:
    """Copies that read other variables where `renamed` has them. It gains their results."""
    copies = []
    for call in calls:
        args = map_vars(lambda it: renamed.get(it, it), call.args)
        results = [*map(replace, call.results)]
        copies.append(replace(call, args=args, results=results))
        renamed.update(zip(call.results, results))
    return copies


def record_builtin(
    recorder: Recorder,
    op: Builtin,
    args: dict[str, Any],
    likes: Sequence[torch.Tensor],
    tracked: Sequence[bool],
) -> list[torch.Tensor]:
    """Records a call, and gives a fake tensor for each result: one like each of `likes`, which
    requires a gradient where `tracked` says so."""
    likes = [t if isinstance(t, FakeTensor) else recorder.fake(t) for t in likes]
    with recorder.unrecorded(), torch.enable_grad():
        # A leaf could not be written in place.
        tensors = [torch.empty_like(t, requires_grad=it).clone() for t, it in zip(likes, tracked)]
        results = [*map(recorder.new_var, tensors)]
    recorder.calls.append(Call(op, args, results, recorder.locate()))
    for t, var in zip(tensors, results):
        recorder.bind(t, Alias(var))
    return tensors
