"""Planning makes the cycle collector run rarely, and leaves its settings as the user had them."""

import gc
import os
import threading

import numpy as np
import pytest
from support.interrupts import interrupted_at

from graph import Builder, nn, ops, optim
from graph.core.collector import RAISED_THRESHOLD, collecting_rarely


@pytest.fixture(autouse=True)
def users_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(123, *before[1:])
    yield
    gc.enable()
    gc.set_threshold(*before)


def threshold():
    return gc.get_threshold()[0]


def test_planning_starts_few_collections():
    b, runs = Builder(), []
    x = b.input("x")
    for _ in range(50):
        x = ops.tanh(nn.Linear(4, 4)(x))
    g = b.build(x.sum())
    step = g.compile(optim.SGD(g.parameters()))
    gc.callbacks.append(lambda phase, info: phase == "start" and runs.append(info))
    try:
        step(np.ones((2, 4), "float32"))
    finally:
        gc.callbacks.pop()
    assert len(runs) < 8
    assert threshold() == 123


def test_it_is_put_back_after_nested_calls_and_errors():
    inner = collecting_rarely(threshold)
    assert collecting_rarely(lambda: (inner(), threshold()))() == (RAISED_THRESHOLD,) * 2
    with pytest.raises(ZeroDivisionError):
        collecting_rarely(lambda: 1 / 0)()
    assert threshold() == 123


def test_what_the_user_sets_stays():
    collecting_rarely(lambda: (gc.disable(), gc.set_threshold(456)))()
    assert (gc.isenabled(), threshold()) == (False, 456)
    gc.set_threshold(0)
    assert (collecting_rarely(threshold)(), threshold()) == (0, 0)


def test_it_is_put_back_wherever_ctrl_c_falls():
    point = 0
    while interrupted_at(point, collecting_rarely(lambda: None), again=True):
        assert threshold() == 123
        point += 1
    assert point >= 5


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_call_may_outlast_another_threads_and_a_fork_may_fall_in_it():
    entered, may_leave = threading.Event(), threading.Event()
    thread = threading.Thread(target=collecting_rarely(lambda: (entered.set(), may_leave.wait())))
    thread.start()
    entered.wait()
    if not (child := os.fork()):
        os._exit(threshold())
    collecting_rarely(lambda: (may_leave.set(), thread.join()))()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == threshold() == 123
