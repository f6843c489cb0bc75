"""Sends a real Ctrl-C at a chosen point of a call, and compares the state with what it reports."""

import itertools
import signal
import sys

from .models import assert_same_bits


def interrupted_at(point, call, again=False, within=""):
    """Sends SIGINT as Python enters or leaves its `point`-th function, and with `again` at each
    later one. Gives "raised", "returned" if the KeyboardInterrupt came after the call, and None if
    the call has too few points. Only files under `within` count."""
    events, sent, outcome = itertools.count(), [], "raised"

    def send(frame, event, arg):
        del arg  # or the traceback would keep alive the object whose method was called
        # Python drops an exception from a generator that it closes, or from a finalizer.
        if frame.f_code.co_name == "<genexpr>" or "weakref" in frame.f_code.co_filename:
            return
        if event == "c_call" or frame.f_code.co_filename == __file__:
            return  # it looks for signals after a call into C, and not before
        if not frame.f_code.co_filename.startswith(within):
            return
        if next(events) >= point and (again or not sent):
            sent.append(event)
            signal.raise_signal(signal.SIGINT)

    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        sys.setprofile(send)
        call()
        outcome = "returned"
        sys.setprofile(None)
    except KeyboardInterrupt:
        return outcome
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, earlier)
    assert not sent, "the Ctrl-C was lost"
    return None


def check_every_point(make, stride=1, cold=False):
    """`make()` gives a function that sets up a call and returns it, and one that reads all state.
    A call that raises must leave that as it was, and one that returns as an undisturbed twin does.
    With `cold`, each point gets new ones."""
    outcomes, point = set(), 0
    while stride:
        if cold or not point:
            (ready, state), (twin_ready, twin_state) = make(), make()
            for _ in range(0 if cold else 4):
                ready()(), twin_ready()()
        call, twin_call = ready(), twin_ready()
        outcome = interrupted_at(point, call, again=True)
        if outcome == "raised":
            assert_same_bits(state(), twin_state())
            ready()(), twin_ready()()
        else:
            twin_call()
        assert_same_bits(state(), twin_state())
        outcomes.add(outcome)
        if outcome is None:  # the commit is near the end, so go over that more finely
            point, stride = point - stride, stride // 3
        point += stride
    assert outcomes == {"raised", "returned", None}
