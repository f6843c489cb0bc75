"""The plan behind `Graph.forward` and `backward`: recorded launches over leased arena blocks.

A custom node needs no `infer` here. The plan expects the shapes that the node gave before, and if
it gives others, the walker finishes the pass from that node.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from arena import Arena
from graph.compile.ir import KEEP, PIN, UNPIN, Buffer, Trace, buffers, fills, is_kernel, touched
from graph.compile.passes.simplify import remove_dead
from graph.compile.plan.plan import live_bytes, optimize
from graph.compile.plan.scratch import with_scratch
from graph.compile.record.recorder import Recorder, Variant
from graph.compile.replay.calls import UnexpectedResults, bind, bind_launch
from graph.compile.replay.executable import Executable
from graph.compile.update.accumulate_grad import AccumulateGrad
from graph.core.collector import collecting_rarely
from graph.core.saver import SavedTensors
from graph.core.schedule import Schedule
from graph.core.seed import first_spec
from graph.core.state import State
from graph.core.walker import ResumePoint, Walker
from graph.engines.base import Engine
from graph.engines.dtypes import is_float
from graph.engines.launch import Launch, Machine, Phase
from graph.engines.native import watches_launches
from graph.engines.tensor import Spec, Tensor

_ENTRIES = (Phase.FORWARD, Phase.UPDATE), (Phase.BACKWARD,)


class LeasedPlan:
    """One set of shapes in one mode. It pins and unpins exactly as the walker does.

    `forward` also commits the pass's updates, such as running statistics.
    """

    @collecting_rarely
    def __init__(
        self,
        schedule: Schedule,
        engine: Engine,
        saved: SavedTensors,
        rng: State,
        variant: Variant,
        custom_specs: Mapping[int, Sequence[Spec]],
        machine: Machine,
    ) -> None:
        self._saved, self._variant = saved, variant
        self.last_used = 0
        recorder = Recorder(schedule, engine, saved, rng, variant, custom_specs)
        saved.recorder, recorder.tracer.leases = recorder.tracer, True
        recorder.forward(commits_early=True)
        versions = [p.version for p in recorder.moved]
        recorder.commit()
        self.output = first_spec(recorder.outputs)
        grads = {}
        if self.output and is_float(self.output.dtype):
            grads = recorder.backward(seeded=True)
        recorded = recorder.finish(grads)
        saved.release()

        trace = without_empty_saves(recorded)
        # A subclass that overrides `launch` or `lease` sees every op's own launches and blocks.
        watched = watches_launches(engine) or type(engine.arena).lease is not Arena.lease
        trace = (with_scratch if watched else _optimized)(trace, engine, machine)
        executable = Executable(trace, engine, _ENTRIES, saved=saved, counters=versions)
        self.forward, self._backward = executable.entries
        self._registers = executable.registers
        self.empty_frame = [None] * len(executable.registers)
        self._inputs = [
            (leaf.name, None if slot in grads else spec)
            for (slot, leaf), spec in zip(schedule.inputs.items(), variant.specs)
            if slot in variant.trainable
        ]
        """Those that ask for a gradient, each with the spec of its zeros if none reaches it."""
        parameters = [schedule.parameters[slot] for slot in grads if slot in schedule.parameters]
        gradients = dict(zip(parameters, trace.parameter_gradients))
        self._parameters, self._offsets = (*gradients,), (*[t.offset for t in gradients.values()],)
        self._gradient_registers = {p: self._registers[t.buffer] for p, t in gradients.items()}
        # A gradient can be written where `.grad` will be if its buffer is that and nothing else.
        owners, exposed = Counter(buffers(trace.results)), exposed_buffers(trace)
        self._written_in_place = [
            p
            for p, t in gradients.items()
            if not watched and fills(t) and owners[t.buffer] == 1 and t.buffer not in exposed
        ]

        self._contexts = recorder.walker.contexts if custom_specs else []
        self._saves = [
            it for it in recorded.instructions if custom_specs and it.kernel in (PIN, KEEP)
        ]

    def backward(self, seed: Any, accumulate: AccumulateGrad) -> dict[str, Any]:
        """Adds into `.grad`, and returns the inputs' gradients by name."""
        frame, registers = self._saved.frame, self._gradient_registers
        lent = accumulate.lend(self._written_in_place)
        for parameter, state in lent.items():
            frame[registers[parameter]] = state.tensor.buffer
        stored, found = self._backward(frame, (seed,)), {}
        for name, spec in self._inputs:
            found[name] = stored.pop(0) if spec is None else np.zeros(*spec)
        grads = [*map(frame.__getitem__, registers.values())]
        self._saved.release()
        accumulate.adopt(lent, self._parameters, grads, self._offsets)
        return found

    def hand_over(
        self, walker: Walker, unexpected: UnexpectedResults
    ) -> tuple[list[Tensor], list[Launch]]:
        """Finishes a forward on the walker, after a custom node gave shapes that this plan does not
        have. No node runs twice. Returns what `Walker.forward` does."""
        frame, registers = self._saved.frame, self._registers
        deferred: dict[int, list[Launch]] = {}
        for it in self._saves:
            if it.kernel == PIN:
                _save_again(it, [bind(t, registers, frame) for t in it.ins])
                continue
            deferred |= it.params[0].deferred
            if it.label == unexpected.call.label:
                break
        for kept in self._saved.sets.values():
            kept.replayed = ()

        index, slots, key, _ = it.params[0]
        for ctx, recorded in zip(walker.contexts[: index + 1], self._contexts):
            ctx.restore(recorded)
        walker.contexts[index].specs = [result.spec for result in unexpected.results]
        results = dict(zip(walker.schedule.nodes[index].outputs, unexpected.results))
        point = ResumePoint(
            index,
            {slot: bind(t, registers, frame) for slot, t in slots.items()} | results,
            bind(key, registers, frame),
            {n: [bind_launch(it, registers, frame) for it in own] for n, own in deferred.items()},
        )
        frame.clear()
        unexpected.results.clear()
        results.clear()
        return walker.resume(point, self._variant.trainable, self._variant.training)


def exposed_buffers(trace: Trace) -> set[Buffer]:
    """The buffers that may not share memory with another value: a saved block is reported under
    its maker's label, and a custom node may keep what it is given."""
    return {buffer for it in trace.instructions if not is_kernel(it) for buffer in touched(it)}


def _optimized(trace: Trace, engine: Engine, machine: Machine) -> Trace:
    """Fused, unless that would raise its peak: a fused launch writes all of its outputs at once."""
    trace = remove_dead(trace)
    fused = optimize(trace, engine, exposed_buffers(trace), machine)
    plain = with_scratch(trace, engine, machine)
    return min(fused, plain, key=lambda it: live_bytes(it.lifetimes()).max())


def _save_again(pin: Launch, items: list[Any]) -> None:
    saver, position = pin.params
    enabled, saver.enabled = saver.enabled, True
    if position is None:
        saver.save(*items)
    else:
        saver.save_input(position, *items)
    saver.enabled = enabled


def without_empty_saves(trace: Trace) -> Trace:
    """Drops the pins and unpins of only parameters and numbers, which are no blocks."""
    kept = [it for it in trace.instructions if it.kernel not in (PIN, UNPIN) or buffers(it.ins)]
    return replace(trace, instructions=kept)
