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
