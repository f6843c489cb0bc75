"""The run of `make test-gpu`, here with every GPU hidden."""

import re

import pytest
from support.processes import ROOT, python

pytest.importorskip("cupy")


def gpu_run(*arguments):
    variables = {"PINARENA_TEST_GPU": "1", "CUDA_VISIBLE_DEVICES": ""}
    return python(
        "-m", "pytest", "-p", "no:cacheprovider", *arguments, cwd=ROOT, **variables
    ).stdout


@pytest.mark.slow
def test_it_takes_marked_tests_and_leaves_out_those_of_the_emulator():
    paths = "tests/arena", "tests/cuda/test_unrolled_loops.py", "tests/cuda/test_warm_calls.py"
    taken = re.findall(r"::(\S+)", gpu_run("--collect-only", "-q", *paths))
    assert taken[0] == "test_the_real_device_works_or_says_why_not"
    assert all(name.startswith("test_a_") and "warm" in name for name in taken[1:])
    assert {*re.findall(r"(\w+)_multiprocessors", " ".join(taken))} == {"all", "2"}


@pytest.mark.slow
def test_a_worker_whose_gpu_no_longer_answers_is_replaced():
    chosen = "tests/cuda/test_bfloat16_arrays.py", "-k", "checker"
    said = gpu_run("-n", "1", "--max-worker-restart", "9", *chosen)
    assert re.search(r"(?s)replacing crashed worker gw0.*\[gw1\].*no usable GPU", said)
