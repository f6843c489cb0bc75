from pathlib import Path

import pytest
from support.processes import ROOT, mpiexec, output_of

pytest.importorskip("mpi4py")


def test_two_ranks(tmp_path):
    script = Path(__file__).with_name("on_two_ranks.py")
    assert output_of("-m", "mpi4py", script, tmp_path, launcher=mpiexec(2)).count("checked") == 2


def test_three_ranks_ignore_the_order_of_the_librarys_sum():
    script = Path(__file__).with_name("on_three_ranks.py")
    assert output_of("-m", "mpi4py", script, launcher=mpiexec(3)).count("checked") == 3


def test_the_example():
    printed = output_of(ROOT / "examples/train_mpi.py", "--steps", 30, launcher=mpiexec(2))
    assert "2 ranks hold the same weights: True" in printed
