"""Finds the modules that a function uses, their paths, and the attributes that it assigns."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

import graph
from graph.core.scope import joined
from graph.torch.ir.program import Place

ABSENT = object()
PYTORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_NOT_THE_USERS = (PYTORCH_FOLDER, os.path.dirname(graph.__file__) + os.sep, contextlib.__file__)
_attribute = object.__getattribute__


def users_line(error: BaseException) -> Place:
    """The innermost line of the error's traceback that is neither PyTorch's nor ours."""
    frames = traceback.extract_tb(error.__traceback__)
    own = [it for it in frames if not it.filename.startswith(_NOT_THE_USERS)]
    return Place(f"{own[-1].filename}:{own[-1].lineno}, in {own[-1].name}" if own else "")


class Slot(NamedTuple):
    """One attribute of a module, as an entry of the dict that holds it."""

    holder: dict[str, Any]
    name: str

    def get(self) -> Any:
        return self.holder.get(self.name, ABSENT)

    def set(self, item: Any) -> None:
        if item is ABSENT:
            self.holder.pop(self.name, None)
        else:
            self.holder[self.name] = item


class Modules:
    """A function may reach a module through a closure, a global or any object, so `watching` notes
    each module of which it reads an attribute, and all the modules inside that one.

    The first model that it meets has no path. Any other has the name of its class.
    """

    def __init__(self) -> None:
        self.used: list[nn.Module] = []
        self.paths: dict[int, str] = {}
        """By id, those of the modules, and of their parameters and buffers."""
        self.place: Place | None = None
        """Set by a caller that knows better than the stack does where the program is."""
        self._made: dict[int, nn.Module] = {}
        self._before: list[tuple[dict[str, Any], dict[str, Any]]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        thread, paths, made = threading.get_ident(), self.paths, self._made

        def getattribute(module: nn.Module, name: str) -> Any:
            if id(module) not in paths and id(module) not in made:  # noqa: SIM102
                if threading.get_ident() == thread:
                    self._meet(module, type(module).__name__ if self.used else "")
            return _attribute(module, name)

        nn.Module.__getattribute__ = getattribute
        try:
            yield
        finally:
            del nn.Module.__getattribute__
            made.clear()

    def _meet(self, module: nn.Module, path: str) -> None:
        own = _attribute(module, "__dict__")
        if "_modules" not in own:  # the function is constructing it
            self._made[id(module)] = module
            return
        self.used.append(module)
        self.paths[id(module)] = path
        self._before += [(it, dict(it)) for it in (own, *own.values()) if isinstance(it, dict)]
        for name, t in (*own["_parameters"].items(), *own["_buffers"].items()):
            self.paths.setdefault(id(t), joined(path, name))
        for name, child in own["_modules"].items():
            if child is not None and id(child) not in self.paths:
                self._meet(child, joined(path, name))

    def changed(self) -> list[tuple[Slot, Any]]:
        """Each attribute, or entry of an attribute that is a dict, that is not what it was, with
        what it was."""
        holders = {id(holder): (holder, before) for holder, before in self._before[::-1]}
        return [
            (Slot(holder, name), before.get(name, ABSENT))
            for holder, before in holders.values()
            for name, now in holder.items()
            if now is not before.get(name, ABSENT)
        ]

    def locate(self) -> Place:
        """The innermost line that is neither PyTorch's nor ours, in the innermost module."""
        if self.place is not None:
            return self.place
        line, path = "", None
        frame: Any = sys._getframe(1)
        while frame is not None and not (line and path is not None):
            code = frame.f_code
            if not line and not code.co_filename.startswith(_NOT_THE_USERS):
                line = f"{code.co_filename}:{frame.f_lineno}, in {code.co_name}"
            if path is None and code.co_varnames[:1] == ("self",):
                path = self.paths.get(id(frame.f_locals.get("self")))
            frame = frame.f_back
        return Place(line, path or "")

    def describe(self, t: torch.Tensor) -> str:
        name = self.paths.get(id(t))
        return repr(name) if name else "a tensor that the function uses"
