"""python -m graph.verify: 0 if all is green, 1 if anything is red, 2 for a wrong call."""

import json

import pytest
from support.processes import output_of, python

from graph.verify import provenance, read_reports
from graph.verify.__main__ import HARNESSES, main

MODULE = """
from graph import verify
from support.models import Cube
from support.subjects import KeepsAField, subject

verify.declare_profile("mine", "numpy", "float64")
right, wrong = subject(Cube), subject(KeepsAField)
"""


@pytest.fixture(params=HARNESSES)
def harness(request):
    if request.param == "oracle":
        pytest.importorskip("torch")
    return request.param


def test_green_is_0_and_writes_a_list_of_reports(harness, tmp_path, capsys):
    path = tmp_path / "reports.json"
    assert main([harness, "--op", "add", "--op", "less", "--json", str(path)]) == 0
    assert read_reports(path).ok
    assert {result["op"] for result in json.loads(path.read_text())[0]["results"]} == {
        "add",
        "less",
    }
    assert f"PASS {harness}" in capsys.readouterr().out


@pytest.mark.parametrize("option", [("--engine", "tpu"), ("--profile", "cuda_f32")])
def test_red_is_1_and_is_written_too(harness, tmp_path, option):
    path = tmp_path / "reports.json"
    assert main([harness, "--op", "add", *option, "--json", str(path)]) == 1
    assert {report["ok"] for report in json.loads(path.read_text())} == {False}


def test_a_users_module_gives_the_op_and_the_profile(harness, tmp_path, monkeypatch):
    monkeypatch.setattr(provenance, "PROFILES", dict(provenance.PROFILES))
    (tmp_path / f"for_{harness}.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    if harness in ("ulp", "invariance"):  # in float64 only the twin can judge a node
        pytest.importorskip("torch")
    ops = ["--op", "add", f"for_{harness}:right"]
    assert main([harness, *ops, "--engine", "numpy", "--profile", "mine"]) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--op", "epx"], "there is no op 'epx'"),
        (["--op", "nowhere:op"], "cannot load the op 'nowhere:op'"),
        (["--op", "math:pi"], "is not an op's record"),
        (["--profile", "tpu_f32"], "there is no profile 'tpu_f32'"),
        (["--arena", "lots"], "lots"),
        (["--seed", "-1"], "seed"),
        (["--json", "/nowhere/reports.json"], "/nowhere/reports.json"),
    ],
)
def test_a_wrong_call_is_2_and_leaves_no_green_file(arguments, words, tmp_path, capsys):
    path = tmp_path / "reports.json"
    assert main(["gradcheck", "--op", "exp", "--json", str(path)]) == 0
    with pytest.raises(SystemExit) as caught:
        main(["gradcheck", "--op", "exp", "--json", str(path), *arguments])
    assert caught.value.code == 2
    assert words in capsys.readouterr().err
    assert "--json" in arguments or not read_reports(path)


def test_a_module_that_exits_as_it_loads_is_no_success(harness, tmp_path, monkeypatch, capsys):
    (tmp_path / "exits.py").write_text("raise SystemExit(0)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="2"):
        main([harness, "--op", "exits:op"])
    assert "cannot load the op 'exits:op': SystemExit(0)" in capsys.readouterr().err


def test_as_a_process_on_a_module_in_the_current_folder(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    command = "-m", "graph.verify", "parity", "--engine", "stress", "--op"
    assert output_of(*command, "mine:right", cwd=tmp_path).count("GREEN") == 2
    done = python(*command, "mine:wrong", cwd=tmp_path)
    assert done.returncode == 1
    assert "FAIL parity[reset-between-fwd-bwd] KeepsAField forward=0 gradients=inf" in done.stdout


def test_importing_the_module_of_a_harness_leaves_its_name_to_the_function():
    imports = "; ".join(f"import graph.verify.{name}" for name in HARNESSES)
    shown = ", ".join(f"type(graph.verify.{name}).__name__" for name in HARNESSES)
    assert output_of("-c", f"{imports}; print({shown})").split() == ["function"] * 5
