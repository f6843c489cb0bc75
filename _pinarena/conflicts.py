"""Explains an import that failed because something else has the name `arena` or `graph`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

_OWN_ENVIRONMENT = "install pinarena in a virtual environment without it"
_REINSTALL = "install pinarena again with pip's --force-reinstall"


def raise_if_taken(*names: str) -> None:
    """Raises an ImportError if one of these import names does not lead to our whole package.

    It reads the metadata of every distribution, so it is called only after an import has failed.
    """
    for name in names:
        if conflict := _conflict(name):
            raise ImportError(
                f"pinarena cannot import its package {name!r}: {conflict}", name=name
            ) from None


@contextmanager
def explaining(*names: str) -> Iterator[None]:
    """Calls `raise_if_taken` if the imports in its body fail."""
    try:
        yield
    except Exception:
        raise_if_taken(*names)
        raise


def _conflict(name: str) -> str | None:
    path = _location(name)
    if path is None:
        return f"it is not installed. To repair that, {_REINSTALL}."
    folder = path.parent if path.stem == "__init__" else path
    owners = _distributions_in(folder)
    others = " and ".join(sorted(owners - {"pinarena"}))
    if others and "pinarena" in owners:
        return (
            f"{others} was installed into the same folder, {folder}, and each overwrites the "
            f"other's files. Uninstall {others} and then {_REINSTALL}, or {_OWN_ENVIRONMENT}."
        )
    if others:
        return f"Python finds {path} of {others} first. Uninstall that, or {_OWN_ENVIRONMENT}."
    if path.is_dir():
        return (
            f"{path} has no __init__.py. Uninstalling another package of that name removes it. "
            f"To repair that, {_REINSTALL}."
        )
    if not _is_ours(path):
        if "pinarena" in owners:
            return f"{path} has been overwritten. To repair that, {_REINSTALL}."
        return f"Python finds {folder} first. Rename it, or take its folder off the import path."
    return None


def _location(name: str) -> Path | None:
    """The file that the name imports, or the folder of a package that has no `__init__.py`."""
    if name in sys.modules:
        module = sys.modules[name]
        file, folders = getattr(module, "__file__", None), getattr(module, "__path__", None)
    elif spec := find_spec(name):
        file, folders = spec.origin, spec.submodule_search_locations
    else:
        return None
    found = file or next(iter(folders or ()), None)
    return Path(found).resolve() if found else None


def _distributions_in(folder: Path) -> set[str]:
    """The names of those that installed this module, or files of this package."""
    return {
        distribution.name
        for distribution in metadata.distributions(path=[str(folder.parent)])
        if any(file.parts[0] == folder.name for file in distribution.files or ())
    }


def _is_ours(path: Path) -> bool:
    """Both of our `__init__.py` files import this module when an import of theirs fails."""
    return not path.is_file() or __name__.encode() in path.read_bytes()
