"""The harnesses on the CUDA engine, in a small poisoned arena. A GPU's reports go to reports/."""

from contextlib import nullcontext
from dataclasses import replace
from math import inf

import pytest
from support.models import Cube, assert_clean
from support.processes import ROOT
from support.subjects import KeepsAField, strip_the_save_of_exp, subject

from arena import Arena
from graph import verify
from graph.core.registry import REGISTRY
from graph.verify.parity import SCHEDULES
from graph.verify.provenance import default_profile

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.fixture
def run(on_gpu):
    def run(harness, ops=None, dtype="float32", keep_as=None, **options):
        arena = Arena("64MiB", device="cuda", poison=True)
        profile = default_profile("cuda", dtype)
        if not on_gpu:
            profile = replace(profile, name=f"emulated_{profile.name}", allows_emulation=True)
        reports = harness(ops, engine="cuda", arena=arena, profile=profile, **options)
        if on_gpu and keep_as:
            (ROOT / "reports").mkdir(exist_ok=True)
            verify.write_reports(reports, ROOT / "reports" / f"{keep_as}.json")
        assert_clean(arena)
        return reports

    return run


@pytest.mark.slow
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_op_agrees_with_the_cpu(run, schedule):
    options = {"reference": "native", "schedules": [schedule], "keep_as": f"parity-{schedule}"}
    (report,) = run(verify.parity, **options).require()
    assert report.passed == len(REGISTRY)


def test_a_field_is_red_only_after_a_reset_and_a_save_is_green(run, on_gpu, request):
    with nullcontext() if on_gpu else request.getfixturevalue("emulator").numpy_for_nodes():
        plain, reset = run(verify.parity, [subject(KeepsAField), subject(Cube)])
    plain.require()
    assert (reset["KeepsAField"].status, reset["Cube"].status) == ("failed", "passed")
    assert reset["KeepsAField"].forward.ok
    assert reset["KeepsAField"].gradients["x0"].max_abs == inf


def test_the_real_exp_with_its_save_stripped_is_red(run, monkeypatch):
    strip_the_save_of_exp(monkeypatch)
    plain, reset = run(verify.parity, ["exp", "tanh"])
    plain.require()
    assert (reset["exp"].status, reset["tanh"].status) == ("failed", "passed")
    assert reset["exp"].forward.ok
    assert reset["exp"].gradients["x0"].max_abs == inf


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_ulp_table(run, dtype):
    run(verify.ulp, dtype=dtype, keep_as=f"ulp-{dtype}").require()


@pytest.mark.slow
def test_invariance(run):
    run(verify.invariance, keep_as="invariance").require()


def test_only_a_gpu_earns_the_cuda_profile(on_gpu):
    (report,) = verify.parity("exp", engine="cuda", schedules=SCHEDULES[:1], profile="cuda_f32")
    assert report["exp"].status == "passed"
    assert (report.ok, report.provenance.emulated) == (on_gpu, not on_gpu)
