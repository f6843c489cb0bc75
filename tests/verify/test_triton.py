"""The profile triton_cuda_bf16, and its example.

No test here needs a GPU. Triton compiles each kernel for sm_90, and hands it to a stand-in for its
driver, which computes with NumPy.
"""

import importlib
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from support.processes import ROOT, python

from graph import verify
from graph.verify import Report, callables
from graph.verify.torch_subject import as_numpy

pytestmark = pytest.mark.slow
SAMPLES = [np.random.default_rng(n).normal(size=(n, 64)).astype("bfloat16") for n in (2, 3)]


def multiply(grid, out, x, weight, depth, width):
    parts = x.reshape(*grid, depth, 1).astype(float) * weight.reshape(-1, depth, width)
    out[...] = parts.sum(2).reshape(out.shape)


def add_parts(grid, out, parts, count, width):
    out[...] = parts.astype(float).sum(1)


def launcher(source, metadata):
    def launch(rows, columns, *arguments):
        given = [as_numpy(it) if hasattr(it, "dtype") else it for it in arguments[7:]]
        {"multiply": multiply, "add_parts": add_parts}[metadata.name]((rows, columns), *given)

    return launch


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The example as it loads on a machine with a GPU, but for where it puts its tensors."""
    torch, triton = pytest.importorskip("torch"), pytest.importorskip("triton")
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget("cuda", 90, 32),
        launcher_cls=launcher,
        utils=SimpleNamespace(
            load_binary=lambda *_: (None, 0, 0, 0, 1024),
            get_device_properties=lambda device: {"max_shared_mem": 2**16},
        ),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        patch.setenv("TRITON_DEFAULT_FP_FUSION", "1")  # or it warns that the default will change
        patch.setattr(triton.runtime.driver, "_active", driver)
        with pytest.MonkeyPatch.context() as loading:
            loading.setattr(torch.cuda, "is_available", lambda: True)
            module = importlib.import_module("verify_triton_kernel")
        patch.setattr(module, "DEVICE", "cpu")
        yield module


@pytest.fixture
def in_gpu_memory(monkeypatch):
    facts = callables._facts

    def on_a_gpu(array):
        is_tensor = facts(array)["engine"] == "torch"
        return {"engine": "torch", "device": "cuda:0"} if is_tensor else facts(array)

    monkeypatch.setattr(callables, "_facts", on_a_gpu)


def gate(example, compute, **claims):
    weight = example.on_device(np.eye(64, 16))

    def function(batch):
        x = example.on_device(batch["x"])
        y = compute(x.flatten(0, 1), weight)
        return y.reshape(*x.shape[:2], -1)

    options = {"profile": "triton_cuda_bf16", "provenance": lambda: claims}
    return verify.check_batch_invariance(function, SAMPLES, **options).invariance


def test_the_example_under_the_interpreter_compares_and_then_fails_the_profile():
    pytest.importorskip("torch"), pytest.importorskip("triton")
    done = python(ROOT / "examples" / "verify_triton_kernel.py", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1, done.stderr
    whole, split = done.stdout.split("split_k\n")
    assert (whole.count("pass"), whole.count("FAIL")) == (6, 0)
    assert "FAIL  alone/whole/packed" in split and "(bits 0x" in split
    for part in (whole, split):
        assert "the device was cpu" in part and "the run was interpreted" in part and "RED" in part


def test_the_example_is_green_when_all_the_conditions_hold(example, in_gpu_memory):
    assert example.main() == 0
    report = example.gate(example.whole).invariance
    seen = report.provenance
    assert (seen.actual_engine, seen.compute_capability, seen.dtype) == (
        "triton",
        "9.0",
        "bfloat16",
    )
    assert seen.launches > 0 and not seen.interpreted
    assert Report.from_dict(report.to_dict()) == report
    for field in ("actual_engine", "device", "dtype", "compute_capability", "launches"):
        lacking = replace(report, provenance=replace(seen, **{field: None}))
        assert f"provenance lacks {field}" in lacking.problems[0]


@pytest.mark.parametrize(
    ("compute", "words"),
    [
        (lambda k, x, w: x @ w, "is for triton, but torch ran"),
        (lambda k, x, w: k(x, w) if len(x) > 3 else x @ w, "but mm ran in PyTorch"),
        (lambda k, x, w: k(x.relu(), w), "but relu ran in PyTorch"),
        (lambda k, x, w: k(x, w).float(), "is for bfloat16, but float32 ran"),
        (lambda k, x, w: k(x.float(), w.float()).bfloat16(), "no kernel had an operand of that"),
        (lambda k, x, w: as_numpy(k(x, w)), "is for a GPU, but the device was cpu"),
        (lambda k, x, w: (k(x.clone(), w), x)[1], "output came from no Triton kernel"),
    ],
)
def test_whatever_is_not_a_kernels_work_is_named(example, in_gpu_memory, compute, words):
    report = gate(example, lambda x, w: compute(example.whole, x, w))
    assert report.passed == 1 and not report
    assert words in " ".join(report.problems)


def test_another_backend_is_named(example, in_gpu_memory, monkeypatch):
    gate(example, example.whole).require()
    for kernel in example.multiply.device_caches[0][0].values():
        target = replace(kernel.metadata.target, backend="hip", arch="gfx942")
        monkeypatch.setattr(kernel, "metadata", kernel.metadata._replace(target=target))
    assert "multiply was compiled for hip" in " ".join(gate(example, example.whole).problems)


def test_no_claim_makes_up_for_what_was_not_observed(example):
    claims = {"engine": "triton", "device": "cuda:0", "compute_capability": (9, 0)}
    problems = " ".join(gate(example, lambda x, w: x.clone(), **claims).problems)
    assert "it claims the engine triton, but torch was observed" in problems
    assert "provenance lacks compute_capability, launches" in problems
    problems = " ".join(gate(example, example.whole, **claims).problems)
    assert "it claims the device cuda:0, but cpu was observed" in problems
