"""Random calls against a model that knows the rules and nothing of how blocks are placed."""

from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import Bundle, RuleBasedStateMachine, invariant, rule

from arena import POISON, Arena, ArenaExhausted, Block, StaleBlockError

CAPACITY = 64 * 64


@dataclass
class Model:
    block: Block
    adopted: bool
    alive: bool = True
    pins: int = 0
    exempt: bool = False
    freed: bool = False
    deferred: bool = False

    @property
    def units(self):
        return set(range(self.block.offset // 64, (self.block.offset + self.block.nbytes) // 64))


def end_of(units):
    return 64 * (max(units, default=-1) + 1)


class ArenaMachine(RuleBasedStateMachine):
    blocks = Bundle("blocks")

    def __init__(self):
        super().__init__()
        self.warnings = []
        self.arena = Arena(CAPACITY, poison=True, on_warning=self.warnings.append)
        self.models = []
        self.retained = set()
        self.expected_warnings = self.stale_frees = self.high_water = 0

    def words(self, model):
        return np.frombuffer(model.block, np.uint32)

    def live_units(self, wanted=lambda model: True):
        return set().union(*(m.units for m in self.models if m.alive and wanted(m)))

    def kill(self, model):
        model.alive = model.deferred = False
        assert (self.words(model) == POISON).all()

    @rule(target=blocks, nbytes=st.integers(0, 900), kind=st.sampled_from("sssa"))
    def alloc(self, nbytes, kind):
        taken = self.live_units() | self.retained
        layout = "".join("x" if unit in taken else "." for unit in range(CAPACITY // 64))
        first_fit = layout.find("." * max(1, -(-nbytes // 64)))
        if first_fit < 0:
            with pytest.raises(ArenaExhausted, match=r"cannot allocate .* largest hole"):
                self.arena.alloc(nbytes)
            return self.models[-1]
        model = Model((self.arena.adopt if kind == "a" else self.arena.alloc)(nbytes), kind == "a")
        assert not model.units & taken
        assert (model.block.offset < end_of(taken)) == (64 * first_fit < end_of(taken))
        assert (self.words(model) == POISON).all()
        self.words(model)[:] = model.block.id
        self.models.append(model)
        return model

    @rule(model=blocks)
    def free(self, model):
        self.arena.free(model.block)
        if model.adopted or model.deferred or (model.freed and not model.alive):
            self.expected_warnings += 1
        elif not model.alive:
            self.stale_frees += 1
        else:
            model.freed, model.exempt, model.deferred = True, False, True
            if not model.pins:
                self.kill(model)

    @rule(model=blocks)
    def pin(self, model):
        if model.alive:
            assert self.arena.pin(model.block)
            model.pins += 1
        else:
            with pytest.raises(StaleBlockError, match=r"it was freed|a reset killed it"):
                self.arena.pin(model.block)

    @rule(model=blocks)
    def unpin(self, model):
        self.arena.unpin(model.block)
        if not model.pins:
            self.expected_warnings += 1
            return
        model.pins -= 1
        if model.deferred and not model.pins:
            self.kill(model)

    @rule()
    def mark(self):
        self.arena.mark_step_boundary()
        for model in self.models:
            model.exempt = not model.freed

    @rule(retain=st.booleans())
    def reset(self, retain):
        self.arena.reset(retain=retain)
        killed = set()
        for model in self.models:
            model.deferred = False
            if model.alive and not (model.pins or model.exempt or model.adopted):
                self.kill(model)
                killed |= model.units
        floor = end_of(self.live_units())
        assert self.arena.stats().floor == floor
        self.retained = {unit for unit in killed if retain or 64 * unit < floor}

    @invariant()
    def agrees_with_the_model(self):
        self.arena.check()
        stats = self.arena.stats()
        assert stats.offset == end_of(self.live_units() | self.retained)
        self.high_water = max(self.high_water, stats.offset)
        assert stats.high_water == self.high_water
        assert stats.live_bytes == 64 * len(self.live_units())
        assert stats.retained_bytes == 64 * len(self.retained)
        assert stats.pinned_bytes == 64 * len(self.live_units(lambda m: m.pins))
        assert stats.deferred_bytes == 64 * len(self.live_units(lambda m: m.deferred))
        assert stats.offset == stats.live_bytes + stats.free_bytes + stats.retained_bytes
        assert stats.stale_frees == self.stale_frees
        assert len(self.warnings) == self.expected_warnings
        for model in self.models:
            assert model.block.alive == model.alive
            assert not model.alive or (self.words(model) == model.block.id).all()


TestArenaMachine = ArenaMachine.TestCase
TestArenaMachine.settings = settings(
    max_examples=100, stateful_step_count=60, derandomize=True, deadline=None, database=None
)
