"""Catches, while a function is traced, the calls of PyTorch's that no mode is told of."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ClassMethodDescriptorType
from typing import Any

from torch.utils._python_dispatch import _get_current_dispatch_mode

from graph.torch.trace.modes import WHILE_RECORDING, Handler
from graph.torch.trace.recording import Recorder

_replacements: dict[tuple[Any, str], Any] = {}
_originals: dict[tuple[Any, str], Any] = {}
_recorders: list[Recorder] = []
_lock = threading.Lock()


def intercepts(owner: Any, name: str) -> Callable[[Handler], Handler]:
    """The handler takes the recorder, PyTorch's own function, and then its arguments. Other
    threads, and the code inside a recorded op, still reach PyTorch's own."""
    found = inspect.getattr_static(owner, name)
    takes_class = isinstance(found, classmethod | ClassMethodDescriptorType)

    def original(*args: Any, **kwargs: Any) -> Any:
        if takes_class:
            return found.__get__(None, args[0])(*args[1:], **kwargs)
        return found(*args, **kwargs)

    def register(handler: Handler) -> Handler:
        def replacement(*args: Any, **kwargs: Any) -> Any:
            recorder = getattr(_get_current_dispatch_mode(), "_recorder", None)
            if recorder is None:
                return original(*args, **kwargs)
            return handler(recorder, original, *args, **kwargs)

        _replacements[owner, name] = classmethod(replacement) if takes_class else replacement
        return handler

    return register


@contextmanager
def _intercepting(recorder: Recorder) -> Iterator[None]:
    with _lock:
        if not _recorders:
            for (owner, name), replacement in _replacements.items():
                _originals[owner, name] = vars(owner).get(name)
                setattr(owner, name, replacement)
        _recorders.append(recorder)
    try:
        yield
    finally:
        with _lock:
            _recorders.remove(recorder)
            while _originals and not _recorders:
                (owner, name), original = _originals.popitem()
                if original is None:  # it was inherited
                    delattr(owner, name)
                else:
                    setattr(owner, name, original)


WHILE_RECORDING.append(_intercepting)
