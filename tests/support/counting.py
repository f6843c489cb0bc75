"""Counts what the threads of a launch do, in sources that are instrumented for the emulator."""

import ctypes
from functools import cache

from support.on_device import launch_on_gpu

from graph.engines.cuda import compiler, engine
from graph.engines.cuda.driver import Gpu


def counter(monkeypatch, instrument):
    """instrument(source) gives a source that adds to the variable `events`. The result is a
    function that runs a case, and returns the events of all its threads."""
    libraries, build = set(), compiler.binary

    def binary(text, arch):
        image = build("long events;\n" + instrument(text), arch)
        libraries.add(image.splitlines()[0])  # the path, without the numbers of a form
        return image

    def count(case):
        launch_on_gpu(case.kernel, case.outs, case.ins, case.params)
        total = 0
        for path in libraries:  # they stay loaded, so the next count must find them at zero
            events = ctypes.c_long.in_dll(ctypes.CDLL(path.decode()), "events")
            total, events.value = total + events.value, 0
        return total

    monkeypatch.setattr(compiler, "binary", binary)
    monkeypatch.setattr(engine, "gpu_of", cache(Gpu))  # one that has loaded no module yet
    return count
