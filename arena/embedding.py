"""Where the installed C header and library are, for a build that links the arena."""

from pathlib import Path

from arena import _shim

# An editable install keeps what it built apart from the Python sources.
_BUILT = Path(_shim.__file__).parent


def get_include() -> str:
    """The folder that holds `pinarena.h`."""
    return str(_BUILT / "include")


def get_library() -> str:
    """The static library that implements `pinarena.h`. Link it with `-pthread`."""
    return str(_BUILT / "lib" / "libpinarena.a")
