"""The harnesses on the CUDA engine, in a small poisoned arena. A GPU's reports go to reports/."""

from dataclasses import replace
from math import inf

import numpy as np
import pytest
from support.gpu import use_gpu
from support.models import Cube, assert_clean
from support.processes import ROOT
from support.subjects import KeepsAField, samples, strip_the_save_of_exp, subject

from arena import Arena
from graph import Builder, Parameter, ops, verify
from graph.core.registry import REGISTRY
from graph.engines.cuda import CudaEngine
from graph.engines.cuda.launches import LOWERINGS
from graph.verify.parity import SCHEDULES
from graph.verify.provenance import default_profile
from graph.verify.torch_subject import as_tensor


@pytest.fixture(autouse=True)
def gpu_as_it_is(request, monkeypatch):
    """The reports are of the GPU with its own count of multiprocessors."""
    use_gpu(request, monkeypatch)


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


def test_a_field_is_red_only_after_a_reset_and_a_save_is_green(run, computing_nodes):
    with computing_nodes():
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


@pytest.mark.slow
@pytest.mark.parametrize("harness", ["parity", "ulp", "invariance"])
def test_bfloat16(run, on_gpu, harness):
    """A GPU runs all of each harness. The emulator, which is slow, runs a part."""
    chosen, options = None, {}
    if harness == "parity" and not on_gpu:
        chosen = [name for name, record in REGISTRY.items() if record.tolerance == "accumulating"]
        options = {"schedules": SCHEDULES[1:], "layouts": ["padded rows"], "reference": "native"}
    elif harness == "ulp" and not on_gpu:
        chosen = ["add", "divide", "exp", "tanh", "matmul", "sum", "layer_norm", "attention"]
    elif not on_gpu:
        chosen = ["gpt", "gpt_step"]
    keep_as = f"{harness}-bfloat16"
    run(getattr(verify, harness), chosen, "bfloat16", keep_as, **options).require()


def test_pytorch_code_runs_on_the_host_beside_the_engine(run, computing_nodes):
    torch = pytest.importorskip("torch")
    record = verify.subject(torch.nn.Tanh(), samples, lambda torch, x: 2 * (2 * x).sigmoid() - 1)
    with computing_nodes():
        (report,) = run(verify.oracle, record, "bfloat16")
    assert report.passed == 1
    assert "allows no fallback, but Tanh ran on the host" in report.problems[0]


def gate(op, profile="cuda_bf16", engine="cuda", **options):
    return verify.parity(op, engine=engine, schedules=SCHEDULES[:1], profile=profile, **options)[0]


class Boastful(CudaEngine):
    def provenance(self):
        return super().provenance() | {"device": "H100"}


@pytest.mark.parametrize("engine", ["cuda", Boastful])
@pytest.mark.parametrize("profile", ["cuda_f32", "cuda_bf16"])
def test_only_a_gpu_earns_a_cuda_profile(on_gpu, profile, engine):
    report = gate("exp", profile, engine)
    assert report["exp"].status == "passed"
    assert (report.ok, report.provenance.emulated) == (on_gpu, not on_gpu)


@pytest.fixture
def as_if_real(monkeypatch):
    """Stands in for the driver's name of a GPU."""
    provenance = CudaEngine.provenance
    monkeypatch.setattr(CudaEngine, "provenance", lambda it: provenance(it) | {"device": "H100"})


def test_the_bfloat16_profile_names_each_thing_that_it_refuses(as_if_real, monkeypatch):
    def problems(*arguments, **options):
        report = gate(*arguments, **options)
        assert report.passed == 1
        return " ".join(report.problems)

    class OnTheHost(Cube):
        def forward(self, x):
            return np.ones(x.shape, x.dtype)

        def backward(self, grad, x):
            return (None,)

    assert problems("softmax") == ""
    assert "is for bfloat16, but float32 ran" in problems("softmax", dtype="float32")
    assert "is for a GPU, but the device was cpu" in problems("softmax", engine="native")
    assert "allows no fallback, but OnTheHost ran on the host" in problems(subject(OnTheHost))
    monkeypatch.delitem(LOWERINGS, "softmax")
    assert "allows no fallback, but softmax ran by its definition" in problems("softmax")
    assert problems("softmax", "cuda_f32") == ""


def test_the_bfloat16_profile_for_a_graph_and_a_warm_step(as_if_real, monkeypatch):
    samples = [np.linspace(-2, 2, n * 4).reshape(n, 4).astype("bfloat16") for n in (2, 1)]

    def graph(dtype="bfloat16"):
        b = Builder(Arena("1MiB", device="cuda"), "cuda")
        return b.build(ops.softmax(b.input("x") * Parameter(np.ones(4, dtype))).astype("bfloat16"))

    def check(function):
        options = {"profile": "cuda_bf16", "configs": [verify.Config(alone=True)]}
        return verify.check_batch_invariance(function, samples, **options)

    assert check(graph())
    assert "the graph's parameters are float32" in str(check(graph("float32")))
    g = graph()
    pytest.importorskip("torch")
    assert "but exp ran in PyTorch" in str(check(lambda b: g.forward(as_tensor(b["x"]).exp())))
    monkeypatch.delitem(LOWERINGS, "softmax")
    step = graph().compile()
    for _ in range(2):
        assert "softmax ran by its definition" in str(check(lambda batch: step(batch["x"])))
