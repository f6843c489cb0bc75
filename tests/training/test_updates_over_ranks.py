from pathlib import Path

import pytest
from support.processes import mpiexec, output_of

pytest.importorskip("mpi4py")


def test_updates_follow_rank_zero_and_are_undone_on_all_ranks():
    script = Path(__file__).with_name("updates_on_two_ranks.py")
    assert output_of("-m", "mpi4py", script, launcher=mpiexec(2)).count("checked") == 2
