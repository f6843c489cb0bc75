"""That the harnesses can fail on the wgpu engine. `make test-wgpu` runs them on every op."""

import os
import subprocess
import sys
from math import inf

import pytest
from support.models import Cube
from support.on_wgpu import WgpuEngine
from support.subjects import KeepsAField, WrongGradient, strip_the_save_of_exp, subject

from graph import verify


def assert_red_only_after_a_reset(ops, wrong, right):
    plain, reset = verify.parity(ops, engine="wgpu")
    plain.require()
    assert (reset[wrong].status, reset[right].status) == ("failed", "passed")
    assert reset[wrong].forward.ok and reset[wrong].gradients["x0"].max_abs == inf


def test_a_node_that_keeps_a_block_without_saving_it_is_red():
    assert_red_only_after_a_reset([subject(KeepsAField), subject(Cube)], "KeepsAField", "Cube")


def test_the_real_exp_with_its_save_stripped_is_red(monkeypatch):
    strip_the_save_of_exp(monkeypatch)
    assert_red_only_after_a_reset(["exp", "tanh"], "exp", "tanh")


class WrongSlope(WgpuEngine):
    def launch(self, kernel, outs, ins, params):
        super().launch(kernel, outs, ins, params)
        if kernel == "map" and "tanh_grad" in str(params[0]):
            self.view(outs[0])[...] *= 1.001


def test_gradcheck_runs_in_float32_and_finds_a_wrong_gradient():
    report = verify.gradcheck([subject(WrongGradient), subject(Cube)], engine="wgpu")
    assert (report["WrongGradient"].status, report["Cube"].status) == ("failed", "passed")
    assert (report.provenance.dtype, report.provenance.actual_engine) == ("float32", "wgpu")
    report = verify.gradcheck(["tanh", "exp"], engine=WrongSlope)
    assert (report["tanh"].status, report["exp"].status) == ("failed", "passed")


def test_an_engine_cannot_hide_that_its_adapter_is_software():
    class Boastful(WgpuEngine):
        def provenance(self):
            return super().provenance() | {"software": False}

    honest, boastful = (verify.ulp("add", engine=it)[0].provenance for it in ("wgpu", Boastful))
    assert (boastful.device, boastful.software) == (honest.device, honest.software)


def test_float64_fails_with_the_reason():
    (report,) = verify.ulp("exp", engine="wgpu", dtype="float64")
    assert "float64, which the wgpu engine lacks" in " ".join(report.problems)


@pytest.mark.parametrize("harness", ["parity", "gradcheck"])
def test_a_missing_adapter_is_a_failure(harness):
    command = [sys.executable, "-m", "graph.verify", harness, "--engine", "wgpu", "--op", "exp"]
    no_driver = os.environ | {"VK_ICD_FILENAMES": "none", "VK_DRIVER_FILES": "none"}
    done = subprocess.run(command, env=no_driver, capture_output=True, text=True)
    assert done.returncode == 1 and "found no adapter" in done.stdout
