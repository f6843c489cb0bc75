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


BY_HAND = """
import mpi4py, pytest
mpi4py.rc(initialize=False, finalize=True)
from concurrent.futures import ThreadPoolExecutor
from mpi4py import MPI
from graph import GraphError
from support.ranks import batch, model

with pytest.raises(GraphError, match="MPI is not initialised"):
    model(comm=MPI.COMM_WORLD)
MPI.Init_thread(MPI.THREAD_FUNNELED)
_, step = model(comm=MPI.COMM_WORLD)
step(**batch(0))
with pytest.warns(RuntimeWarning, match="main thread only") as warnings:
    ThreadPoolExecutor().submit(lambda: [step(**batch(0)) for _ in range(2)]).result()
print(len(warnings))
"""


def test_mpi_that_is_started_by_hand_and_for_one_thread():
    assert output_of("-c", BY_HAND, launcher=mpiexec(1)).strip() == "1"


def test_the_example():
    printed = output_of(ROOT / "examples/train_mpi.py", "--steps", 30, launcher=mpiexec(2))
    assert "2 ranks hold the same weights: True" in printed
