"""The compile cache builds once, and never shows half a file."""

import pytest

from arena import cache


@pytest.fixture(autouse=True)
def cache_home(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_a_file_appears_whole_or_not_at_all():
    def fail(path):
        path.write_text("half")
        assert not (cache.folder() / "name").exists()
        raise ValueError("the build failed")

    with pytest.raises(ValueError, match="the build failed"):
        cache.cached_file("name", fail)
    assert list(cache.folder().iterdir()) == []
    built = cache.cached_file("name", lambda path: path.write_text("whole"))
    assert cache.cached_file("name", fail) == built and built.read_text() == "whole"


def test_bytes_are_built_again_only_when_damaged():
    assert cache.cached_bytes("name", lambda: b"first") == b"first"
    assert cache.cached_bytes("name", lambda: b"second") == b"first"
    path = cache.folder() / "name"
    path.write_bytes(path.read_bytes()[:-1])
    assert cache.cached_bytes("name", lambda: b"third") == b"third"
    assert cache.cached_bytes("name", lambda: b"fourth") == b"third"


def test_only_bytes_can_do_without_the_folder():
    cache.folder().write_text("a file in its place")
    assert cache.cached_bytes("name", lambda: b"built") == b"built"
    with pytest.raises(OSError, match="File exists"):
        cache.cached_file("name", lambda path: path.write_text("built"))
