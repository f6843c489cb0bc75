"""Records a graph's passes: the walker runs them on the tracer."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice, takewhile
from typing import Any, NamedTuple, Protocol

from graph.check.walker import CheckedWalker
from graph.compile.ir import KEEP, Trace, fills, is_kernel
from graph.compile.record.tracer import Tracer, planned
from graph.core.access import Versions, custom_nodes, written_by
from graph.core.context import Context
from graph.core.gradients import GradientSums
from graph.core.parameter import Parameter
from graph.core.saver import SavedTensors
from graph.core.schedule import Schedule
from graph.core.seed import check_seed, first_spec
from graph.core.state import State
from graph.core.walker import ResumePoint, Walker
from graph.engines.base import Engine
from graph.engines.launch import Launch, Phase
from graph.engines.tensor import Spec, Tensor

Gradients = dict[Parameter, Tensor]


class Window(NamedTuple):
    """The accumulation window: what the calls since the last update have left."""

    summed: frozenset[Parameter] = frozenset()
    """The parameters that have a sum of gradients."""
    written: frozenset[State] = frozenset()
    """The state that their forward passes changed, if a skipped update would have to undo that."""


class Variant(NamedTuple):
    """All that a trace depends on, apart from the graph."""

    specs: tuple[Spec, ...]
    training: bool
    trainable: frozenset[int]
    window: Window = Window()
    calls: int = 1
    """How many calls' gradients this one updates with, or 0 if it only accumulates."""
    elsewhere: frozenset[Parameter] = frozenset()
    """Parameters that it updates even with no gradient of its own, since other ranks have one."""


class GradientTransform(Protocol):
    """Something done to a step's gradients after its backward, such as the mean over ranks."""

    def __call__(self, recorder: Recorder, grads: Gradients) -> Gradients:
        """Records its launches, and returns the gradients that go on to the next transform."""


class Recorder:
    """Makes one trace. Call `forward`, then `backward` if there is one, then `finish`.

    `custom_specs` gives, by node, what each custom node is expected to return. Without it, the
    nodes' `infer` is asked. `place` is this process's rank, and the number of ranks.
    """

    def __init__(
        self,
        schedule: Schedule,
        engine: Engine,
        saved: SavedTensors,
        rng: State,
        variant: Variant,
        custom_specs: Mapping[int, Sequence[Spec]] | None = None,
        place: tuple[int, int] = (0, 1),
        check: bool = False,
    ) -> None:
        self.engine, self.variant, self.tracer = engine, variant, Tracer(engine)
        self.schedule, self._rng = schedule, rng
        self.walker = (_CheckedRecordingWalker if check else _RecordingWalker)(
            schedule, self.tracer, saved, rng, engine, custom_specs or {}
        )
        self.walker.rank, self.walker.ranks = place
        self.updates: list[Launch] = []
        """Launches that change lasting state, which wait for `commit`."""
        self.updated: list[Parameter] = []
        """The parameters that an optimizer changes in this trace."""
        self.moved: list[Parameter] = []
        """The parameters that its forward changes, such as running statistics."""
        self.written = frozenset[State]()
        """Their state, and the random counter if that changes too."""
        names = [leaf.name for leaf in schedule.inputs.values()]
        self._inputs = tuple([planned(*spec, name) for spec, name in zip(variant.specs, names)])
        self.outputs: tuple[Tensor, ...] = ()
        self.weight: Tensor | None = None
        """This call's weight in the mean of a step that has one."""
        self._seed: Tensor | None = None

    @property
    def ctx(self) -> Context:
        """For launches that belong to no node."""
        return self.walker.own

    def forward(self, commits_early: bool = False, lean: bool = False) -> None:
        """With `commits_early`, `commit` will come before `backward`. With `lean`, scans recompute
        their saves."""
        self.walker.shared.lean = lean
        variant, self.walker.commits_early = self.variant, commits_early
        outputs, self.updates = self.walker.forward(
            list(self._inputs), variant.trainable, variant.training
        )
        self.outputs = tuple(outputs)
        self.moved = written_by(self.schedule, self.updates)
        draws = any(t.buffer is self._rng.tensor.buffer for it in self.updates for t in it.outs)
        self.written = frozenset([*(p.state for p in self.moved), *[self._rng] * draws])

    def copy_outputs(self) -> None:
        """Gives each output a buffer of its own, since an update may change what it views."""
        self.outputs = tuple(
            t if fills(t) else self.ctx.copy(planned(*t.spec, "output"), t) for t in self.outputs
        )

    def backward(self, seeded: bool) -> dict[int, Tensor]:
        """The gradients by slot. If `seeded` the caller gives the seed, and otherwise it is 1."""
        self.tracer.phase, spec = Phase.BACKWARD, check_seed(first_spec(self.outputs), seeded)
        seed = planned(*spec, "seed") if seeded else self.ctx.full(*spec, 1.0)
        self._seed = seed if seeded else None
        slots = sorted(self.variant.trainable)
        grads = self.walker.backward(seed, slots)
        return {slot: grad for slot, grad in zip(slots, grads) if grad is not None}

    def commit(self) -> None:
        self.tracer.commit(self.updates)
        self.updates = []

    def finish(self, grads: Mapping[int, Tensor] | None = None) -> Trace:
        """`grads` are those that the trace hands to its caller, by slot."""
        grads, inputs = grads or {}, self.schedule.inputs
        return Trace(
            self.tracer.instructions,
            self._inputs,
            self.outputs,
            self._seed,
            tuple([grad for slot, grad in grads.items() if slot in inputs]),
            tuple([grad for slot, grad in grads.items() if slot not in inputs]),
        )


class _VersionCheck:
    """Two calls in a trace, which raise if a parameter changes between them."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self._versions, self._seen = Versions(parameters), list[int]()

    def note(self, _: Engine) -> list[Tensor]:
        self._seen = self._versions.now()
        return []

    def compare(self, _: Engine) -> list[Tensor]:
        self._versions.check(self._seen)
        return []


class _RecordingWalker(Walker):
    """After each custom node whose result was only expected, it records how to go on from there."""

    def __init__(
        self,
        schedule: Schedule,
        tracer: Tracer,
        saved: SavedTensors,
        rng: State,
        storage: Engine,
        custom_specs: Mapping[int, Sequence[Spec]],
    ) -> None:
        super().__init__(schedule, tracer, saved, rng, storage)
        self._tracer, self._custom_specs = tracer, custom_specs
        self._deferred_count = 0
        self.end_of_nodes = 0
        """The length of the trace after the last node's backward."""
        self._version_check: _VersionCheck | None = None

    def _start(self, training: bool) -> None:
        """Within one compiled call, only a custom node can change a parameter before backward."""
        super()._start(training)
        if not self.commits_early and self._trainable and custom_nodes(self.schedule.nodes):
            self._version_check = _VersionCheck(self.schedule.parameters.values())
            self._tracer.call(self._version_check.note, (), list, "")

    def propagate(self, sums: GradientSums) -> None:
        if self._version_check:
            self._tracer.call(self._version_check.compare, (), list, "")
        super().propagate(sums)
        self.end_of_nodes = len(self._tracer.instructions)

    def _run(self, slots: dict[int, Any], depth: int, index: int) -> None:
        expected = self._tracer.expected = self._custom_specs.get(index)
        start = len(self._tracer.instructions)
        super()._run(slots, depth, index)
        for it in self._tracer.instructions[start:] if depth else ():
            it.repeat = is_kernel(it)  # a checkpoint runs it again
        if expected is None or depth:
            return
        producers, inputs = self.schedule.producers, self.schedule.inputs
        # The parameters and constants come first in `slots`, and there may be very many.
        computed = takewhile(lambda s: producers[s] is not None or s in inputs, reversed(slots))
        live = {slot: slots[slot] for slot in computed}
        # It lists only what was deferred since the last one, since all that lives until the commit.
        deferred = dict(islice(self.shared.deferred.items(), self._deferred_count, None))
        self._deferred_count += len(deferred)
        point = ResumePoint(index, live, self.shared.key, deferred)
        waiting = [t for launches in deferred.values() for it in launches for t in it.ins]
        needed = (*live.values(), point.key, *waiting)
        label = self.contexts[index].label
        self._tracer.instructions.append(Launch(KEEP, (), needed, (point,), label, Phase.FORWARD))


class _CheckedRecordingWalker(_RecordingWalker, CheckedWalker):
    """For `check=True`."""
