"""python -m graph.verify bits. `make test-bits` holds other builds and CUDA to the same hashes."""

import dataclasses
import re

import numpy as np
import pytest

import graph
from graph.engines import _kernels, default_engine
from graph.engines.base import Engine
from graph.engines.dtypes import bfloat16
from graph.engines.kernels import KERNELS
from graph.engines.native import HAS_FMA, NativeEngine
from graph.verify.__main__ import main
from graph.verify.bits import hashes
from graph.verify.bits.command import check_bits

needs_fma = pytest.mark.skipif(not HAS_FMA[_kernels.isa()], reason="this CPU has no FMA")


def test_an_isa_with_fma_gives_the_golden_hashes(isa, capsys):
    """If a change is meant to move last bits, `make golden-hashes` writes the new ones."""
    status, printed = main(["bits"]), capsys.readouterr().out
    if HAS_FMA[isa]:
        assert status == 0 and re.fullmatch(rf".*{isa}: (\d+) of \1 golden hashes match\n", printed)
    else:
        assert status == 1 and "outside the promise" in printed and "multiply-add" in printed


def test_every_kernel_dtype_and_formula_has_a_hash():
    floats = ("float32", "float64")
    wanted = {(name, dtype.name) for name, kernel in KERNELS.items() for dtype in kernel.dtypes}
    narrow = [name for name, it in KERNELS.items() if any(x.narrow for x in (*it.outs, *it.ins))]
    wanted |= {(name, "bfloat16") for name in (*narrow, "map", "sum_squares", "GPT training")}
    wanted |= {(f"map {name}", dtype) for name in _kernels.FORMULAS for dtype in floats}
    wanted |= {(f"map {name}", "int64") for name in _kernels.INTEGER_FORMULAS}
    wanted |= {(f"{name} training", it) for name in ("GPT", "ResNet", "LSTM") for it in floats}
    assert wanted - hashes.read_golden().keys() == set()


class SumsBackward(Engine):
    """Its embedding gradient adds up the same terms from the last to the first."""

    def provenance(self):
        return default_engine().provenance()

    def launch(self, kernel, outs, ins, params):
        if kernel == "embedding_grad":
            ins = [self.memory.upload(self.view(tensor)[::-1]) for tensor in ins]
        default_engine().launch(kernel, outs, ins, params)


@needs_fma
def test_another_order_of_one_sum_is_named_with_the_runs_that_it_changes(capsys):
    assert not check_bits(SumsBackward)
    named = re.findall(r"^DIFFERS  (.*) in (float\d+):", capsys.readouterr().out, re.MULTILINE)
    assert named == [
        (name, dtype)
        for name in ("GPT training", "LSTM training", "embedding_grad")
        for dtype in ("float32", "float64")
    ]


@needs_fma
def test_a_kernel_for_the_cpu_only_is_not_asked_of_other_engines(monkeypatch, capsys):
    class WithoutHadamard(NativeEngine):
        def supports(self, kernel, dtype):
            return kernel != "hadamard"

    monkeypatch.setitem(
        KERNELS, "hadamard", dataclasses.replace(KERNELS["hadamard"], cpu_only=True)
    )
    assert check_bits(WithoutHadamard)
    assert f"of {len(hashes.read_golden()) - 2} golden" in capsys.readouterr().out


def test_an_engine_that_cannot_start_fails_and_says_why(capsys):
    class Absent(NativeEngine):
        def __init__(self, arena):
            raise RuntimeError("no device")

    assert not check_bits(Absent)
    assert "did not start, so nothing was compared.\nno device" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16()])
def test_only_the_bits_of_a_nan_are_left_out(dtype):
    nan, zero = np.array([np.nan], dtype), np.zeros(1, dtype)
    other_nan = (nan.view(f"u{nan.itemsize}") | 1).view(dtype)
    assert len({hashes.canonical_bytes(x) for x in (nan, -nan, other_nan)}) == 1
    assert hashes.canonical_bytes(zero) != hashes.canonical_bytes(-zero)


@needs_fma
def test_a_run_outside_the_promise_fails_and_says_why(capsys):
    assert main(["bits", "--engine", "numpy"]) == 1
    assert "The numpy engine has its own order" in capsys.readouterr().out
    with graph.flush_denormals():
        assert main(["bits"]) == 1
    assert "flushes subnormal numbers" in capsys.readouterr().out


def test_an_unknown_engine_is_a_wrong_call(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bits", "--engine", "tpu"])
    assert "there is no engine 'tpu'" in capsys.readouterr().err


def test_provenance_says_which_side_a_run_is_on(isa):
    for engine, covered in (("native", HAS_FMA[isa]), ("numpy", False)):
        b = graph.Builder(engine=engine)
        b.build(b.input("x") + 1).forward(x=np.ones(1))
        assert graph.provenance()["portable_bits"] is covered
