"""The examples' reader of text files, and their --encoding."""

import sys

import pytest
import train_gpt
from text_files import read_text

FRENCH = "Un café, s'il vous plaît.\nNaïve façade\n"
RUSSIAN = "Вечером старый учитель вышел из дома и долго смотрел на реку.\n"
JAPANESE = "昨日は雨が降っていたので、私は家で本を読みました。今日は友達と公園へ行きます。\n"
CHINESE = "今天天气很好。我们一起去公园散步。孩子们在草地上玩游戏。老人们坐在树下聊天。\n"
GERMAN = "Der Bär saß müde vor der Höhle und überlegte, ob er über die Straße gehen könnte.\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "text"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_unicode_as_people_save_it(path, encoding, newline, capsys):
    path.write_bytes(FRENCH.replace("\n", newline).encode(encoding))
    assert read_text(path, encoding) == FRENCH
    assert capsys.readouterr().err == ""
    assert read_text(path) == FRENCH
    assert ("guessed utf_" in capsys.readouterr().err) == ("utf-8" not in encoding)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(RUSSIAN, "cp1251"), (JAPANESE, "shift_jis"), (CHINESE, "gbk"), (GERMAN, "cp1252")],
    ids=["cp1251", "shift_jis", "gbk", "cp1252"],
)
def test_another_encoding_is_guessed_and_named(path, text, encoding, capsys):
    path.write_bytes(text.encode(encoding) * 10)
    assert read_text(path) == text * 10
    named = capsys.readouterr().err.split("guessed ")[1].split(";")[0]
    assert path.read_text(named) == text * 10


@pytest.mark.parametrize("text", ["{[(é)]};;<<>>||" * 80, "ÀÉÎÕÜ" * 200], ids=range(2))
def test_unusual_utf_8_is_never_misread_in_silence(path, text, capsys):
    path.write_text(text, "utf-8")
    assert read_text(path) == text or "--encoding names another" in capsys.readouterr().err
    assert read_text(path, "utf-8") == text


def test_an_encoding_that_the_text_mentions_is_not_believed(path):
    path.write_text("# coding: latin-1 é\n", "utf-8")
    assert read_text(path) == "# coding: latin-1 é\n"


def test_a_named_encoding_is_used_and_needs_no_library(path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "charset_normalizer", None)
    path.write_text(FRENCH, "mac_roman")
    assert read_text(path, "mac_roman") == FRENCH
    with pytest.raises(SystemExit, match="give --encoding, or pip install"):
        read_text(path)
    path.write_text("é", "utf-8")
    assert read_text(path, "latin-1") == "Ã©"


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (None, None, "cannot read"),
        (b"", None, "is empty"),
        (b"\xef\xbb\xbf\r\n", None, "is empty"),
        (b"a few words", None, "too short: it has 11 characters"),
        (b"\0\0\0\0binary\0\0", None, "not text"),
        (bytes(range(256)), None, "not text"),
        (b"text", "latin-99", "there is no text encoding 'latin-99'"),
        (b"text", "base64", "there is no text encoding 'base64'"),
        (b"caf\xe9 noir", "utf-8", "is not utf-8, so give another --encoding: .* position 3"),
        ("text".encode("utf-16"), "latin-1", "needs another --encoding"),
    ],
)
def test_the_demo_says_what_is_wrong_with_a_file(path, content, encoding, message, monkeypatch):
    if content is not None:
        path.write_bytes(content)
    options = ["--encoding", encoding] if encoding else []
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", str(path), *options])
    with pytest.raises(SystemExit, match=message):
        train_gpt.main()


def test_an_encoding_with_no_file_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["train_gpt.py", "--encoding", "gbk"])
    with pytest.raises(SystemExit):
        train_gpt.main()
    assert "--encoding is that of a text file, and none was given" in capsys.readouterr().err
