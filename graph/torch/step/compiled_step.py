"""The callable that `compile_step` returns: a call, and then PyTorch's part of the update."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from threading import Lock
from typing import Any

import torch

from graph.compile.plan import Plan
from graph.compile.profile import Profile
from graph.core.access import ids
from graph.core.fixed import fixed
from graph.core.transaction import Access, already_running, transaction
from graph.engines.errors import GraphError
from graph.torch.step.evaluation import Evaluator
from graph.torch.step.optimizers.binding import parameters_of
from graph.torch.step.optimizers.closure import Closure, kept_call, loss_in
from graph.torch.step.options import StepOptions
from graph.torch.step.state_dict import check_progress, progress_of
from graph.torch.tensors.devices import in_order
from graph.torch.tensors.dtypes import tensor_problem


def _access(step: CompiledStep) -> Access:
    """The tensors that it reads and writes, for threads that share them."""
    reads, writes = [], parameters_of(step._optimizers)
    for it in [*step._cache.traces]:
        reads += it.trace.captured
        writes += it.written
    return Access(ids(reads), ids(writes))


@fixed(" ".join([*StepOptions._fields, "optimizer"]), "call compile_step again")
class CompiledStep(Evaluator):
    """Made by `compile_step`. Call it as its function is called."""

    def __init__(self, fn: Callable[..., Any], optimizers: list[Any], options: StepOptions) -> None:
        super().__init__(fn, optimizers, options)
        vars(self).update(options._asdict(), optimizer=optimizers)
        self._lock = Lock()

    @transaction(_access)
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._lock.locked():
            raise already_running()
        with self._lock:
            try:
                if self._ranks is None:
                    result = self._evaluate(args, kwargs)
                else:
                    result = self._run(self._evaluate, args, kwargs)
                if self._kept is not None:
                    self._kept.append(kept_call(args, kwargs, result))
                    if self._group.updated:
                        self._finish(self._group.accumulate)
                elif self._group.updated:
                    self._binding.ours.finish()  # type: ignore[union-attr]
                if self._ranks is not None:
                    self._ranks.note_versions()
                return result
            finally:
                if self._undo.is_open:
                    self._undo.settle(self._group)

    def __reduce__(self) -> Any:
        raise GraphError(
            "a compiled step cannot be copied or pickled: save the model and the optimizer, and "
            "call compile_step again"
        )

    @property
    def traces(self) -> int:
        """How many times the function has been traced."""
        return self._cache.count

    @property
    def plan(self) -> Plan:
        """The plan of the latest call."""
        if self._latest is None:
            raise GraphError("there is no plan yet: a step plans when it is first called")
        return self._latest.step.plan

    @property
    def accumulated(self) -> int:
        """How many calls' gradients are waiting for the next update."""
        return self._loaded["calls"] if self._loaded else self._group.accumulated

    @property
    def skipped(self) -> int:
        """How many updates were not made, because their gradients were not finite."""
        return self._loaded["skipped"] if self._loaded else self._group.skipped

    @property
    def grad_norm(self) -> float | None:
        """The norm of the latest update's gradients before clipping. It is None until then, and for
        a step that neither clips nor has `on_nonfinite`."""
        return self._loaded["grad_norm"] if self._loaded else self._group.grad_norm

    def provenance(self) -> dict[str, Any]:
        """The `engine`, `device`, `isa` and `threads` of its last call, or else of its next."""
        if self._latest is None and self._optimizers:
            with self._exclusively():
                self._follow_optimizer()
        return dict((self._latest.step if self._latest else self._memory.engine).provenance())

    def state_dict(self) -> dict[str, Any]:
        """Its counters and the gradients of its waiting calls, which the optimizer lacks."""
        with self._exclusively():
            return {**(self._loaded or progress_of(self._group, self._optimizers, self._options))}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes on from a `state_dict`, in place of any calls that are waiting. If the next update
        is then skipped, buffers go back only as far as this load."""
        with self._exclusively():
            loaded = check_progress(state, self._optimizers, self._options)
            self._group.drop_accumulated()
            self._loaded, self._guarded = loaded, None
            self._recent.clear()

    def retrace(self) -> None:
        """Has the next call trace the function again, and so read Python's state anew."""
        with self._exclusively():
            self._cache.clear()

    @transaction(_access)
    def flush(self) -> None:
        """Updates with the mean gradient of the calls that are waiting, if there are any."""
        with self._exclusively():
            calls = self.accumulated
            if (calls or self._ranks) and self._run(self._flush):  # another rank may have calls
                self._finish(calls)

    def drop_accumulated(self) -> None:
        with self._exclusively():
            self._group.drop_accumulated()
            if self._loaded:
                self._loaded |= {"calls": 0, "sums": {}}

    @transaction(_access)
    def profile(self, /, *args: Any, repeat: int = 10, **kwargs: Any) -> Profile:
        """Times each kernel on these inputs. Parameters and all other state stay as they were."""
        with self._exclusively():
            graph, inputs, _ = self._prepare(args, kwargs)
            if self._binding is not None:
                self._binding.refresh()  # for its options, since `prepare` would clear `.grad`
            self._latest = graph
            return self._in_order(graph.step.profile)(*inputs, repeat=repeat)

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Takes the lock, and afterwards undoes a skipped update's changes. `__call__` does the
        same inline, since a context manager would slow it."""
        if self._lock.locked():
            raise already_running()
        with self._lock:
            try:
                yield
            finally:
                if self._undo.is_open:
                    self._undo.settle(self._group)

    def _flush(self) -> bool:
        self._follow_memory()
        self._follow_optimizer()
        if self._binding is None:
            self._bind_optimizer()
        assert self._binding is not None
        self._resume()
        if self._binding.changed():
            self._binding.refresh(provisionally=True)
        self._binding.prepare()
        self._in_order(self._group.flush)()
        return self._group.updated

    def _follow_optimizer(self) -> None:
        """With no trace to tell the device, it is one that has parameters of the optimizer's."""
        devices = [t.device for t in parameters_of(self._optimizers) if not tensor_problem(t)]
        if devices and self._memory.device not in devices:
            self._memory_on(devices[0])

    def _in_order(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return in_order(self._memory.engine.memory.device, function)

    def _finish(self, calls: int) -> None:
        """Does PyTorch's part of an update that was made from this many calls."""
        ours: Any = self._binding.ours  # type: ignore[union-attr]
        if self._kept is None:
            return ours.finish()
        kept = [*self._kept][-calls:]

        def evaluate() -> list[torch.Tensor]:
            losses = [loss_in(self._run(self._evaluate, it.args, it.kwargs)) for it in kept]
            if self._run(self._flush) if self._group.accumulated else self._group.updated:
                ours.set_grads()
            return losses

        self._kept.clear()
        closure, ranks = Closure(ours.params, [it.loss for it in kept], evaluate), self._ranks
        ours.finish((lambda: ranks.mean(closure())) if ranks else closure)
