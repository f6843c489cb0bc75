"""The examples, run as a user runs them."""

import re

import pytest
from support.processes import ROOT, output_of


def example(name):
    return ROOT / "examples" / f"{name}.py"


def test_the_demo_learns_and_compiling_changes_nothing():
    printed = output_of(example("train_gpt"), "--steps", 120)
    after, entropy = re.search(r"-> (\S+) nats \(unigram entropy (\S+)\)", printed).groups()
    assert float(after) < 0.85 * float(entropy)
    assert re.search(r"pinned [1-9].* at most, 0 B now", printed)
    plain = output_of(example("train_gpt"), "--steps", 120, "--uncompiled")
    assert plain.partition("speed ")[0] == printed.partition("speed ")[0]


@pytest.mark.slow
def test_the_demo_learns_in_bfloat16():
    printed = output_of(example("train_gpt"), "--steps", 120, "--dtype", "bfloat16")
    after, entropy = re.search(r"-> (\S+) nats \(unigram entropy (\S+)\)", printed).groups()
    assert float(after) < 0.85 * float(entropy)


def test_the_hazard():
    assert re.findall(r"variance (\S+)", output_of(example("wolf_hazard"))) == ["2.5", "nan"]


def test_the_lstm_forecasts_better_than_a_linear_model():
    printed = output_of(example("forecast_lstm"), "--steps", 100)
    errors = dict(re.findall(r"(linear model|LSTM) (\S+)", printed))
    assert float(errors["LSTM"]) < 0.6 * float(errors["linear model"])


def test_ppo_solves_cartpole():
    pytest.importorskip("gymnasium")
    assert "solved after" in output_of(example("ppo_cartpole"))
