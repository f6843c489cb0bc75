"""The examples that train PyTorch models, run as a user runs them."""

import re

import pytest
from support.processes import ROOT, python


def results(example, pattern, *args):
    """By PyTorch and by pinarena, the number that the pattern finds after their time."""
    done = python(ROOT / "examples" / f"{example}.py", *args)
    assert done.returncode == 0 and "FallbackWarning" not in done.stderr, done.stderr
    return {name: int(n) for name, n in re.findall(rf"(\w+): [\d.]+ s, .*{pattern}", done.stdout)}


def test_ppo_reaches_its_usual_reward():
    pytest.importorskip("stable_baselines3")
    rewards = results("ppo_stable_baselines", r"reward (\d+)", "--only", "pinarena")
    assert rewards["pinarena"] >= 475


@pytest.mark.download
def test_minilm_learns_as_it_does_in_pytorch():
    pytest.importorskip("transformers")
    found = results("finetune_huggingface", r"accuracy (\d+)%", "--steps", 30, "--length", 16)
    assert found["pinarena"] >= max(found["PyTorch"] - 15, 50)


@pytest.mark.download
def test_the_leak_is_found_from_the_command_line_and_with_track():
    script = ROOT / "examples" / "huggingface_leak.py"
    lines = script.read_text("utf-8").splitlines()
    (leak,) = (f"huggingface_leak.py:{n}" for n, it in enumerate(lines, 1) if "(**held_out)" in it)
    done = python("-m", "arena", "--trace", script, "--steps", 7)
    assert done.returncode == 0, done.stderr
    assert re.search(rf"A likely leak: .*{leak} held 222", done.stderr)
    assert f"{leak} is still alive" in python(script, "--track", "--steps", 1).stdout
    assert "No graph is still alive" in python(script, "--track", "--fixed", "--steps", 1).stdout
