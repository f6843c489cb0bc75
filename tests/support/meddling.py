"""Changes the thread count and the instruction set from another thread, while a plan is made."""

from contextlib import contextmanager
from threading import Thread

import pytest

import graph
from graph.compile.record.tracer import Tracer
from graph.compile.replay.executable import Executable
from graph.engines import _kernels
from graph.engines.native import settings

MOMENTS = {"recording": Tracer, "between planning and running": Executable}


def choose(threads, isa):
    graph.set_num_threads(threads)
    settings.select_isa(isa)


@contextmanager
def meddling(moment):
    """Calls start on one thread. Whenever they come to that moment, if it is not None, the settings
    change. The first are back after the `with`."""
    before = graph.get_num_threads(), _kernels.isa()
    other = _kernels.ISAS[-1 if before[1] == _kernels.ISAS[0] else 0]
    choose(1, before[1])
    with pytest.MonkeyPatch.context() as patch:
        if moment:
            original = MOMENTS[moment].__init__

            def meddle(*args, **kwargs):
                (thread := Thread(target=choose, args=(16, other))).start()
                thread.join()
                original(*args, **kwargs)

            patch.setattr(MOMENTS[moment], "__init__", meddle)
        try:
            yield
        finally:
            choose(*before)
