"""The examples, run as a user runs them."""

import re

import pytest
from support.processes import ROOT, output_of, python
from text_files import read_text

TEXT = "Un café, s'il vous plaît.\nNaïve façade\n"


def example(name):
    return ROOT / "examples" / f"{name}.py"


def test_the_demo_learns_and_compiling_changes_nothing():
    printed = output_of(example("train_gpt"), "--steps", 120)
    after, entropy = re.search(r"-> (\S+) nats \(unigram entropy (\S+)\)", printed).groups()
    assert float(after) < 0.85 * float(entropy)
    assert re.search(r"pinned [1-9].* at most, 0 B now", printed)
    plain = output_of(example("train_gpt"), "--steps", 120, "--uncompiled")
    assert plain.partition("speed ")[0] == printed.partition("speed ")[0]


def test_the_hazard():
    assert re.findall(r"variance (\S+)", output_of(example("wolf_hazard"))) == ["2.5", "nan"]


def test_the_lstm_forecasts_better_than_a_linear_model():
    printed = output_of(example("forecast_lstm"), "--steps", 100)
    errors = dict(re.findall(r"(linear model|LSTM) (\S+)", printed))
    assert float(errors["LSTM"]) < 0.6 * float(errors["linear model"])


def test_ppo_solves_cartpole():
    pytest.importorskip("gymnasium")
    assert "solved after" in output_of(example("ppo_cartpole"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "latin-1"]
)
def test_text_as_people_save_it(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


def test_windows_quotation_marks(tmp_path):
    (tmp_path / "text").write_bytes("“Déjà” — €5".encode("cp1252"))
    assert read_text(tmp_path / "text") == "“Déjà” — €5"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n", "is empty"),
        (b"a few words", "too short: it has 11 characters"),
        (b"\0\0\0\0binary\0\0", "not text"),
        (TEXT.encode() * 50 + b"\xc3", "not valid utf-8 at byte"),
    ],
)
def test_the_demo_says_what_is_wrong_with_a_file(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    done = python(example("train_gpt"), tmp_path / "text")
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_few_letters_of_utf_8_are_not_taken_for_windows_1252(tmp_path):
    text = "The pinned bytes stay where they are, and backward reads them.\n" * 20
    for ending in (
        "a \N{MULTIPLICATION SIGN} b\n",
        "done \N{HUGGING FACE}\n",
        "# coding: latin-1 é\n",
    ):
        (tmp_path / "text").write_text(text + ending, "utf-8")
        assert read_text(tmp_path / "text") == text + ending
