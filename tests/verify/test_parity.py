"""parity: green on our engines, and red on a save that does not live until backward."""

from math import inf

import pytest
from support.models import Cube, assert_clean
from support.subjects import KeepsAField, strip_the_save_of_exp, subject

from arena import Arena
from graph.core.registry import REGISTRY
from graph.engines.numpy import NumpyEngine
from graph.verify import parity
from graph.verify.parity import NO_RESET, RESET

ENGINES = pytest.mark.parametrize("engine", ["native", "stress"])
SOME = ["exp", "matmul", "layer_norm", "attention", "dropout", "split", "less"]


@pytest.mark.slow
@ENGINES
def test_every_op_survives_a_reset_and_leaves_no_pin(engine):
    arena = Arena()
    (report,) = parity(engine=engine, schedules=[RESET], arena=arena).require()
    assert (report.passed, report.provenance.actual_engine) == (len(REGISTRY), engine)
    assert arena.stats().epoch == 1
    assert arena.stats().pinned_high_water > 0
    assert arena.poison == (engine == "stress"), "only that engine leaves poison on"
    assert_clean(arena)


@ENGINES
def test_a_field_is_red_only_after_a_reset_and_a_save_is_green(engine):
    plain, reset = parity([subject(KeepsAField), subject(Cube), "exp"], engine=engine)
    assert (plain.schedule, plain.ok) == (NO_RESET, True)
    assert (reset.schedule, reset.passed, reset.failed, reset.errored) == (RESET, 2, 1, 0)
    assert reset["KeepsAField"].forward.ok
    assert reset["KeepsAField"].gradients["x0"].max_abs == inf
    assert "FAIL parity[reset-between-fwd-bwd] KeepsAField" in reset.log()


@ENGINES
def test_the_real_exp_with_its_save_stripped_is_red(engine, monkeypatch):
    strip_the_save_of_exp(monkeypatch)
    plain, reset = parity(["exp", "tanh"], engine=engine)
    assert plain.ok
    assert (reset["exp"].status, reset["tanh"].status) == ("failed", "passed")
    assert reset["exp"].forward.ok
    assert reset["exp"].gradients["x0"].max_abs == inf


def test_all_run_forward_then_the_reset_then_all_backward_in_reverse():
    arena, events = Arena(), []

    def logging(name):
        class Logging(Cube):
            def note(self, what, x):
                event = f"{what} {name} {arena.epoch}"
                if arena.owns(x) and event not in events:
                    events.append(event)

            def forward(self, x):
                self.note("forward", x)
                return super().forward(x)

            def backward(self, grad, x):
                self.note("backward", x)
                return super().backward(grad, x)

        return subject(Logging, name=name)

    parity([logging("a"), logging("b")], schedules=[RESET], arena=arena).require()
    assert events == ["forward a 0", "forward b 0", "backward b 1", "backward a 1"]


@pytest.mark.parametrize("engine", ["native", "numpy", "stress"])
def test_an_engine_against_itself_differs_by_exactly_zero(engine):
    for report in parity(SOME, engine=engine, reference=engine, layouts=["contiguous"]).require():
        assert {diff.max_abs for it in report.results for diff in it.diffs.values()} == {0}


def drifting(factors):
    class Drifting(NumpyEngine):
        def launch(self, kernel, outs, ins, params):
            super().launch(kernel, outs, ins, params)
            self.view(outs[0])[...] *= next(factors)

    return Drifting


def test_against_itself_one_last_place_is_red():
    engine = drifting(1 + n % 3 * 2.0**-23 for n in range(10**6))
    assert parity("exp", engine=engine)
    assert not parity("exp", engine=engine, reference=engine)


def test_drift_beyond_the_tolerance_is_red():
    for report in parity("exp", engine=drifting(iter(lambda: 1.0001, None))):
        assert not report["exp"].forward.ok


def test_a_pin_that_is_left_behind_is_charged_to_its_op():
    arena = Arena()

    class Leaks(Cube):
        def forward(self, x):
            arena.pin(x)
            return super().forward(x)

    (report,) = parity([subject(Leaks), "exp"], schedules=[NO_RESET], arena=arena)
    assert "bytes are still pinned after backward" in report["Leaks"].faults[0]
    assert report["exp"].status == "passed"


def test_an_arena_that_is_too_small_is_errored():
    assert "ArenaExhausted" in parity("matmul", arena="4KiB")[0]["matmul"].error


@pytest.mark.parametrize("schedules", [[], ["reset"], RESET])
def test_an_unknown_schedule_is_refused(schedules):
    with pytest.raises(ValueError, match="no-reset, reset-between-fwd-bwd"):
        parity("exp", schedules=schedules)
