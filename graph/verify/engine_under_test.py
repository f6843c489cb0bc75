"""An engine under test: its arena, its graphs, and the evidence of what ran on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from arena import Arena, parse_size
from graph.builder import Builder
from graph.engines.base import Engine
from graph.engines.dtypes import FLOAT_NAMES, named
from graph.engines.errors import GraphError
from graph.engines.launch import Operands
from graph.engines.tensor import Tensor
from graph.verify.claims import OUR_ENGINES, engine_facts
from graph.verify.provenance import Observer, Profile, default_profile, find_profile
from graph.verify.report import Report, Result, attempt, describe

EngineChoice = str | type[Engine]
ArenaChoice = Arena | int | str | None
Check = tuple[str, Callable[[Result], object]]


def engine_class(engine: EngineChoice) -> type[Engine]:
    kind = OUR_ENGINES.get(engine) if isinstance(engine, str) else engine
    if not (isinstance(kind, type) and issubclass(kind, Engine)):
        raise GraphError(f"there is no engine {engine!r}: choose from {', '.join(OUR_ENGINES)}")
    return kind


def widest_float(engine: EngineChoice) -> np.dtype:
    """It does not raise for an unknown name, which the report will refuse."""
    kind = OUR_ENGINES.get(engine) if isinstance(engine, str) else engine
    return getattr(kind, "widest_float", Engine.widest_float)


def check_seed(seed: int) -> None:
    if type(seed) is bool or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise ValueError(f"seed must be a whole number from 0 to 2**63 - 1, not {seed!r}")


class Candidate:
    """The engine under test, which reports call the candidate. Make one for each report.

    `engine` is a name or an Engine subclass. `arena` is an Arena, or the capacity of a new one with
    poison on. `isa` chooses the instruction set of a native engine.
    """

    def __init__(
        self,
        engine: EngineChoice = "native",
        dtype: str = "float32",
        *,
        arena: ArenaChoice = None,
        seed: int = 0,
        profile: str | Profile | None = None,
        isa: str | None = None,
    ) -> None:
        # Bad arguments raise here. An engine that cannot start fails the report, in `available`.
        check_seed(seed)
        if not isinstance(arena, Arena | None):
            arena = parse_size(arena)
        self.engine, self.dtype, self.seed = engine, dtype, int(seed)
        self.name: str = getattr(engine, "name", str(engine))
        self.observer = Observer()
        self._arena, self._isa = arena, isa
        self._watched: type[Engine] | None = None
        if profile is not None:
            self.profile = find_profile(profile)
        elif isinstance(engine, type) and engine not in OUR_ENGINES.values():
            # A user's subclass gets its own profile, so that it cannot pass as a built-in engine.
            self.profile = Profile(f"{engine.__name__}_{dtype}", self.name, dtype, (), True)
        else:
            self.profile = default_profile(self.name, dtype)

    @property
    def arena(self) -> Arena:
        if not isinstance(self._arena, Arena):
            device = engine_class(self.engine).device
            self._arena = Arena(self._arena, device=device, poison=True)
        return self._arena

    def builder(self, seed: int | None = None) -> Builder:
        """Whatever this builder's graphs run is recorded in the provenance."""
        if self._watched is None:
            self._watched = _watched(engine_class(self.engine), self.observer, self._isa)
        return Builder(self.arena, self._watched, self.seed if seed is None else seed)

    def unobserved(self, dtype: str) -> Candidate:
        """For runs that are no part of this one's provenance. It has the same engine and arena,
        unless that engine lacks the dtype: then it is the native one."""
        if named(dtype).itemsize > widest_float(self.engine).itemsize:
            return Candidate("native", dtype, seed=self.seed)
        return Candidate(self.engine, dtype, arena=self.arena, seed=self.seed, isa=self._isa)

    def available(self) -> bool:
        """Whether the engine starts. If not, the report fails with the reason."""
        try:
            engine_class(self.engine).check_dtype(named(self.dtype), "the dtype")
            self.builder()
        except Exception as error:
            self.observer.fallback_reason = describe(error)
            return False
        return True

    def run(self, harness: str, checks: Iterable[Check], schedule: str | None = None) -> Report:
        """Runs each (op, check), where `check(result)` fills in that op's result."""
        results = [attempt(*check) for check in checks] if self.available() else []
        return self.report(harness, results, schedule)

    def report(self, harness: str, results: list[Result], schedule: str | None = None) -> Report:
        label = self.engine.__name__ if isinstance(self.engine, type) else self.name
        seen = self.observer.provenance(f"{label}/{self.dtype}", self.name, self.seed)
        if seen.actual_engine and not seen.dtype:
            seen = replace(seen, dtype="none")  # passes ran, but took no array
        return Report(harness, self.profile, seen, results, schedule)


@cache
def _name_of(dtype: np.dtype) -> str:
    return dtype.name  # which takes NumPy as long as a small kernel


def _watched(kind: type[Engine], observer: Observer, isa: str | None) -> type[Engine]:
    """A subclass that tells the observer of every upload, launch and pass."""

    class Watched(kind):  # type: ignore[valid-type, misc]
        last_said: dict[str, Any] | None = None

        def launch(self, kernel: str, outs: Operands, ins: Operands, params: Sequence[Any]) -> None:
            super().launch(kernel, outs, ins, params)
            observer.launches += 1
            if not observer.dtypes:
                observer.operand_dtypes.update(it.dtype.name for it in ins if it is not None)

        def __init__(self, arena: Arena) -> None:
            super().__init__(arena)
            self.fallbacks = observer.fallbacks
            if isa is not None:
                self.isa = isa
            upload = self.memory.upload

            def watched_upload(array: Any, dtype: Any = None, label: str | None = None) -> Tensor:
                tensor = upload(array, dtype, label)
                if label != "seed":  # which has the output's dtype
                    observer.dtypes[_name_of(tensor.dtype)] += 1
                return tensor

            self.memory.upload = watched_upload

        def announce(self, provenance: dict[str, Any]) -> None:
            super().announce(provenance)
            if (said := self.provenance()) != Watched.last_said:
                observer.saw(engine_facts(self))
                Watched.last_said = dict(said)

    return Watched


def chosen_dtypes(
    dtype: str | None, profile: str | Profile | None, default: tuple[str, ...]
) -> tuple[str, ...]:
    """The dtypes that an engine is to run in: the one asked for, else the profile's."""
    if dtype is None:
        asked = None if profile is None else find_profile(profile).dtype
        return (asked,) if asked in FLOAT_NAMES else default
    check_float(dtype)
    return (dtype,)


def check_float(dtype: str) -> None:
    if dtype not in FLOAT_NAMES:
        raise ValueError(f"the floats of an engine are {', '.join(FLOAT_NAMES)}, not {dtype!r}")
