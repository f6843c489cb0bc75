"""compile_step and Graph.compile on two local ranks."""

import sys
from pathlib import Path

import pytest
from support.processes import mpiexec, output_of

SCRIPT = Path(__file__).with_name("models_on_two_ranks.py")


def test_torchrun(tmp_path):
    # The ranks meet through files, and then talk over the loopback interface.
    printed = output_of(
        *("-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"),
        *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--rdzv-id=test"),
        f"--rdzv-endpoint={tmp_path / 'agent'}",
        SCRIPT,
        (tmp_path / "ranks").as_uri(),
        GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo",
        TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
    )
    assert printed.count("checked") == 2


def test_mpi():
    pytest.importorskip("mpi4py")
    assert output_of("-m", "mpi4py", SCRIPT, launcher=mpiexec(2)).count("checked") == 2
