"""The GPU benchmark runs from its first line to its last, on tiny models and stand-ins."""

import re
import signal
import sys
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
from support.processes import ROOT

from graph.engines.cuda import CudaEngine

torch = pytest.importorskip("torch")


@pytest.fixture
def part(emulator, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return lambda name: import_module(f"steps.{name}")


@pytest.fixture
def main(part, monkeypatch):
    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["", "--engine", "cuda", *arguments])
        import_module("train_step").main()

    monkeypatch.setattr(signal, "signal", lambda *_: None)
    return main


@pytest.fixture
def named_gpu(monkeypatch):
    provenance = CudaEngine.provenance
    monkeypatch.setattr(CudaEngine, "provenance", lambda it: provenance(it) | {"device": "Mock"})


@pytest.fixture
def torch_flags():
    """The peer sets them for its whole process."""
    cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
    before = cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32
    torch.backends.mkldnn.enabled = False  # its LSTM saves a buffer that no replay can copy
    yield
    torch.backends.mkldnn.enabled = True
    cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32 = before


@pytest.fixture
def stand_ins(part, named_gpu, torch_flags, emulator, monkeypatch, tmp_path):
    from support import fake_torch_cuda

    class InThisProcess:
        def __init__(self, *arguments):
            self.trial = part("workers").Trial(*arguments)
            self.wait = self.close = lambda: None

        def ask(self, method, *arguments):
            return method(self.trial, *arguments)

    fake_torch_cuda.install(monkeypatch)
    device = SimpleNamespace(Device=lambda: SimpleNamespace(synchronize=lambda: None))
    cupy = SimpleNamespace(asarray=np.asarray, empty=np.empty, cuda=device)
    for module, changes in {
        "race": {"Worker": InThisProcess},
        "gpu": {"REPORTS": tmp_path, "describe_pytorch": lambda: "torch"},
        "on_torch_cuda": {"DEVICE": "cpu"},
        "on_pinarena_cuda": {
            "cupy": SimpleNamespace(asarray=emulator.to_device),
            "CAPACITY": 2**22,
        },
        "cupy_pool": {"cupy": cupy, "LOOPS": [(2, 3)], "CALLS": 1, "CAPACITY": 2**20},
    }.items():
        for name, value in changes.items():
            monkeypatch.setattr(part(module), name, value)
    models, workloads = part("models"), part("workloads")
    for name, model in {
        "mlp-small": models.Mlp(2, (3, 4, 3)),
        "gpt-mid": models.Gpt(1, 3, 4, 1, 2, 5),
        "resnet-20": models.ResNet(2, 3, (2,), 1, 3),
        "lstm": models.Lstm(1, 2, 3, 2, 3),
        "pinn": models.Pinn(3, 2, (2, 3, 1)),
    }.items():
        monkeypatch.setitem(workloads.WORKLOADS, name, workloads.Workload(model, tolerance=1e-4))


QUICK = "--rounds", "1", "--turn", "1e-6"


@pytest.mark.slow
def test_it_prints_every_table_and_writes_profiles(main, stand_ins, capsys, tmp_path):
    main(*QUICK, "--only", "mlp-small", "gpt-mid", "resnet-20", "lstm", "pinn", "pool")
    out = capsys.readouterr().out
    assert out.startswith("Mock, sm_80, torch\n")
    peers = "PyTorch eager | PyTorch eager, TF32 | CUDA graph | CUDA graph, TF32"
    assert f"| workload | {peers} |" in out
    plain, aimed = r" [\d.]+x \|", r" [\d.]+x \(≥ {}x: \w+\) \|"
    assert re.search(rf"\| mlp-small \|{2 * aimed.format(3)}{2 * plain}", out)
    assert re.search(rf"\| gpt-mid \|{2 * plain}{2 * aimed.format(1)}", out)
    assert re.search(r"\| pinn \| 0\.\d+ \|  \|( 1\.0 \|){4}", out) and "| 2x3 loop |" in out
    assert len([*tmp_path.iterdir()]) == 5 * 3
    assert "attention_grad" in (tmp_path / "profile-gpt-mid-pinarena-cuda.txt").read_text()
    assert "aten::linear" in (tmp_path / "profile-gpt-mid-torch-cuda.txt").read_text()


def test_tf32_is_on_only_where_it_is_asked_for(part, stand_ins):
    for name in "torch-cuda-graph-tf32", "torch-cuda-graph", "torch-cuda-tf32", "torch-cuda":
        part("workers").Trial("mlp-small", name, None).start()
        flags = {torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32}
        assert flags == {name.endswith("tf32")}


def test_a_peer_with_other_losses_fails_the_run_and_the_rest_goes_on(
    main, part, stand_ins, monkeypatch, capsys
):
    monkeypatch.setattr(part("on_torch").LAYERS, "relu", torch.sigmoid)
    with pytest.raises(SystemExit, match=r"(?s)^mlp-small: torch-cuda gives .* pinarena-cuda"):
        main(*QUICK, "--only", "mlp-small", "pinn", "--frameworks", "pinarena-cuda", "torch-cuda")
    out = capsys.readouterr().out
    assert "| pinn |" in out and "mlp-small" not in out


def test_the_emulator_gets_no_figures(main, capsys):
    with pytest.raises(SystemExit, match="this GPU is emulated"):
        main(*QUICK, "--only", "mlp-small")
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("cuda", "message"),
    [(None, "is a CPU build.*Install a CUDA build"), ("13.0", "no GPU")],
)
def test_a_pytorch_without_a_gpu_is_refused_at_once(main, named_gpu, monkeypatch, cuda, message):
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match=message):
        main(*QUICK, "--only", "mlp-small")
