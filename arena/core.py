"""The Arena class. Its hot calls, such as `alloc` and `pin`, are inherited from C."""

import math
import operator
import os
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import DTypeLike

from arena import devices, exhaustion, routing, state
from arena._ffi import ffi, lib
from arena._shim import Block, Heap, NoReset, after_fork
from arena.adapters.torch import load_allocator
from arena.decay import get_decay, set_decay
from arena.devices import Device
from arena.diagnostics import balance, sites
from arena.diagnostics.holders import Tracked, list_holders
from arena.diagnostics.recording import MAX_EVENTS, Recording
from arena.diagnostics.report import Report, report_of
from arena.errors import ArenaExhausted, ArenaWarning, StaleBlockError, reset_forbidden
from arena.sizes import format_size, parse_shape, parse_size

Shape = int | Sequence[int]

os.register_at_fork(after_in_child=after_fork)


class Arena(Heap):
    """A slab of memory that hands out blocks, and takes back the unpinned ones at each reset.

    `capacity` is a hard cap, in bytes or as text such as "64MiB". None reserves address space and
    commits memory as the arena fills. `device` is "cpu", "cuda" or "wgpu", or a GPU by its number,
    as in "cuda:1". `poison` fills dead and uninitialised bytes with NaN. `trace` notes the user's
    line and call stack for each block and pin. `on_warning(message)` is called in place of an
    ArenaWarning. `decay` is the seconds after which unused pages go back to the system, or None.
    `help(arena)`, for the package, gives the rules in full.
    """

    device: str
    _device: Device
    _alignment: int
    _tracker: Any = None
    decay = property(get_decay, set_decay, doc="Seconds before unused pages go back, or None.")

    # The C core is made here and not in __init__, so that no Arena is ever without one.
    def __new__(
        cls, capacity: int | str | None = None, *, device: str | Device = "cpu", **options: Any
    ) -> Self:
        nbytes = None if capacity is None else parse_size(capacity)
        if nbytes == 0:
            raise ValueError("Arena: the capacity must be positive, or None for no cap")
        opened = devices.open_device(device)
        slab = opened.allocate_slab(nbytes)
        try:
            self = super().__new__(cls, slab.nbytes, slab)
        except MemoryError:
            raise exhaustion.cannot_reserve(slab.nbytes) from None
        self._device, self._alignment = opened, slab.alignment
        return self

    def __init__(
        self,
        capacity: int | str | None = None,
        *,
        device: str | Device = "cpu",
        poison: bool = False,
        trace: bool = False,
        on_warning: Callable[[str], object] | None = None,
        decay: float | None = 1.0,
    ) -> None:
        if on_warning is not None and not callable(on_warning):
            raise TypeError(f"Arena: on_warning must be callable, not {on_warning!r}")
        self.device, self._capacity = self._device.name, capacity
        self._given_device = device if isinstance(device, str) else self.device
        self.poison = poison
        self.trace = trace
        self.decay = decay
        self.on_warning = on_warning
        self._core = state.core_of(self)
        self.recordings: tuple[Recording, ...] = ()
        self._warned: set[object] = set()
        self._trim_hooks: set[weakref.WeakMethod[Callable[[], object]]] = set()
        self._identity = object()  # lets a report know its arena without keeping it alive

    def __repr__(self) -> str:
        stats = self.stats()
        live, capacity = map(format_size, (stats.live_bytes, stats.capacity))
        return f"<Arena on {self.device}: {live} live of {capacity}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("an Arena cannot be pickled or copied; make one in each process")

    def options(self) -> dict[str, Any]:
        """The arguments that make an empty arena like this one, in any process."""
        modes = {"poison": self.poison, "trace": self.trace, "decay": self.decay}
        return {"capacity": self._capacity, "device": self._given_device, **modes}

    # ---- Arrays ----

    def empty(self, shape: Shape, dtype: DTypeLike = "float32", label: str | None = None) -> Any:
        """An uninitialised array in a step block."""
        return self._new_array(self.alloc, shape, dtype, label)

    def zeros(self, shape: Shape, dtype: DTypeLike = "float32", label: str | None = None) -> Any:
        """An array of zeros in a step block."""
        return self._new_array(self._alloc_zeroed, shape, dtype, label)

    def array(self, data: Any, dtype: DTypeLike | None = None, label: str | None = None) -> Any:
        """A C-ordered copy of `data` in a step block."""
        device = self._device
        if not device.is_array(data):
            data, dtype = np.asarray(data, dtype, order="C"), None
        out = self.empty(data.shape, data.dtype if dtype is None else dtype, label)
        try:
            if device.is_array(data):
                out[...] = data
            else:
                device.upload(device.address_of(out), data)
        except BaseException:
            self.free(out)
            raise
        return out

    def _new_array(
        self, alloc: Callable[..., Block], shape: Shape, dtype: DTypeLike, label: str | None
    ) -> Any:
        dims = parse_shape(shape)
        dtype = np.dtype(dtype)
        self._device.check_queue()
        block = alloc(math.prod(dims) * dtype.itemsize, label)
        try:
            return self.view(block, dims, dtype)
        except BaseException:
            self._free(block)
            raise

    # ---- Blocks ----

    def owns(self, x: object) -> bool:
        """Whether `x` is a block of this arena, alive or dead, or an array or view over one."""
        return self.block_of(x) is not None

    def free(self, x: object) -> None:
        """Frees the step block behind `x`; if it is pinned, at its last unpin."""
        block = self.block_of(x)
        if block is None:
            return
        status = self._free(block)
        if status == lib.PA_DOUBLE_FREE:
            self._warn(f"free: double free of {block!r}")
        elif status == lib.PA_NOT_OWNER:
            self._warn(f"free: {block!r} is adopted, and lives until its owner drops it")

    def unpin(self, x: object) -> None:
        """Takes one pin off the block behind `x`."""
        block = self.block_of(x)
        if block is not None and self._unpin(block) != lib.PA_OK:
            self._warn(f"unpin: {block!r} is not pinned")

    def pinned(self, x: object, label: str | None = None) -> AbstractContextManager[object]:
        """Pins `x` for the length of a `with`."""
        return self.hold(x, label) or nullcontext()

    # ---- Steps ----

    def reset(self, retain: bool = False) -> None:
        """Kills every unpinned step block, and rewinds the offset to the highest survivor.

        With `retain`, no killed byte is issued again before the next reset. While any thread is
        inside `no_reset`, it raises and kills nothing.
        """
        self._reset(bool(retain))
        # Under a pin that lasts, one reset retains the dead bytes and the next releases them. So
        # the occasional search for old pins runs after two resets in a row, to meet both cases.
        if self.epoch % balance.OLD_AGE < 2:
            for message in balance.old_pins(self, self._warned):
                self._warn(message)

    def no_reset(self, error: Callable[[], BaseException] | None = None) -> NoReset:
        """Makes `reset` raise, in every thread, for the length of a `with`.

        It raises `error()`, by default a ResetForbiddenError. The result can be kept and entered
        again, by several threads at once. In a forked child, only the thread that forked is inside.
        """
        return NoReset(self, reset_forbidden if error is None else error)

    def mark_step_boundary(self) -> None:
        """Exempts the blocks that are alive now from all later resets."""
        lib.pa_mark_step_boundary(self._core)

    @contextmanager
    def step(self) -> Iterator[Self]:
        """Resets on the way out of a `with`, after an exception too."""
        try:
            yield self
        finally:
            self.reset()

    def trim(self) -> int:
        """Hands unused pages back to the system now, and returns their size in bytes."""
        for hook in tuple(self._trim_hooks):
            if (method := hook()) is not None:
                method()
        return lib.pa_trim(self._core)

    def on_trim(self, method: Callable[[], object]) -> None:
        """Has each `trim` first call this bound method, so that its object can drop the blocks that
        it only caches. The call comes in the thread that trims. The object is not kept alive."""
        self._trim_hooks.add(weakref.WeakMethod(method, self._trim_hooks.discard))

    def close(self) -> None:
        """Refuses new blocks, and gives unused pages back, now and later. Arrays stay valid."""
        lib.pa_close(self._core)

    # ---- Other libraries ----

    def use(self, library: str | None = None) -> AbstractContextManager[Self]:
        """Makes a library allocate here, in this thread or task, for the length of a `with`.

        `library` is "numpy", "cupy" or "torch"; by default, NumPy on the host and CuPy on a device.
        For two, write `with a.use(), a.use("torch")`. `help(arena.routing)` has the details.
        """
        return routing.use(self, library)

    def install(self, library: str | None = None) -> None:
        """Like `use`, for the rest of this thread or task. It fits a pool's `initializer`."""
        routing.install(self, library)

    def track(self, model: Any) -> AbstractContextManager[Self]:
        """Makes a pin of each tensor that PyTorch's autograd saves, for the length of a `with`.

        From then on reports go by the modules of `model`. It implies `use("torch")` and `trace`.
        `help("arena.tracking")` says what counts as what.
        """
        if self._tracker is None:
            load_allocator()  # it may fail, so it comes before the import that wraps PyTorch
            from arena.tracking.tracker import Tracker

            self._tracker = Tracker()
        return self._tracker.track(self, model)

    def _tracked(self) -> Tracked | None:
        return self._tracker and self._tracker.snapshot(self)

    # ---- Inspection ----

    def stats(self) -> state.Stats:
        """The totals, all from one moment."""
        raw = state.raw_stats(self)
        return state.Stats._make(getattr(raw, name) for name in state.Stats._fields)

    def report(self, since: Report | None = None) -> Report:
        """The totals and who holds them; or, `since` an earlier report, the holders that grew."""
        report = report_of(self, self.stats(), self._tracked(), self._identity)
        return report if since is None else report.since(since)

    def record(self, max_events: int = MAX_EVENTS) -> Recording:
        """Logs what happens to every block for the length of a `with`, to `save` as a picture."""
        return Recording(self, max_events)

    def assert_unpinned(self) -> None:
        """Raises AssertionError, with the holders, if any block is pinned."""
        if not self.stats().pinned_bytes:  # naming the holders of a tracked arena is slow
            return
        if pins := balance.explain_pins(list_holders(self, self._tracked()).holders):
            raise AssertionError(pins)

    def check(self) -> None:
        """Verifies the internal invariants, and raises AssertionError if one is broken."""
        broken = lib.pa_check(self._core)
        if broken:
            raise AssertionError(f"the arena is corrupt: {ffi.string(broken).decode()}")

    def _warn(self, message: str) -> None:
        if self.on_warning is None:
            warnings.warn(message, ArenaWarning, stacklevel=3)
        else:
            self.on_warning(message)

    # ---- Called from C ----

    def _exhausted(self, request: int) -> ArenaExhausted:
        return exhaustion.exhausted(self, operator.index(request))

    def _stale(self, block: Block) -> StaleBlockError:
        cause = "it was freed" if block.freed else "a reset killed it, or its owner dropped it"
        return StaleBlockError(f"pin: {block!r}: {cause}. Pin a block while it is still alive.")

    _before_trace = staticmethod(sites.hide_libraries)
    _owner_of = staticmethod(devices.owner_of)

    def _device_view(self, *arguments: Any) -> Any:
        return self._device.view(*arguments)
