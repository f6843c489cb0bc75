"""`no_reset` forbids resets for as long as anyone is inside it, and for no longer."""

import gc
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.processes import output_of

from arena import Arena, ResetForbiddenError


def can_reset(arena):
    try:
        arena.reset()
    except ResetForbiddenError:
        return False
    return True


def test_a_forbidden_reset_kills_nothing_and_spares_other_arenas():
    a, other = Arena(), Arena()
    block = a.alloc(64)
    with a.no_reset():
        with pytest.raises(ResetForbiddenError, match=r"inside `with arena\.no_reset"):
            a.reset(retain=True)
        assert block.alive and a.epoch == 0
        assert can_reset(other)
    assert can_reset(a) and not block.alive


def test_the_innermost_scope_chooses_the_error():
    a = Arena()
    with a.no_reset(KeyError):
        with a.no_reset(lambda: OSError("not now")), pytest.raises(OSError, match="not now"):
            a.reset()
        with pytest.raises(KeyError):
            a.reset()


def test_a_bad_error_is_named():
    a = Arena()
    with pytest.raises(TypeError, match="error is an exception class, or a function"):
        a.no_reset(ValueError("an instance"))
    with a.no_reset(lambda: "text"), pytest.raises(TypeError, match="got 'text'"):
        a.reset()
    assert a.epoch == 0


def test_one_scope_nests_and_ends_after_an_exception():
    a = Arena()
    scope = a.no_reset()

    def nest(depth):
        with scope:
            assert scope.call(nest, depth - 1) == depth - 1 if depth else True
            assert not can_reset(a)
        return depth

    assert nest(20) == 20
    with pytest.raises(ZeroDivisionError), scope:
        scope.call(divmod, 1, 0)
    assert can_reset(a)


def test_a_with_may_end_in_another_thread():
    a = Arena()
    scope = a.no_reset()

    def inside():
        with scope:
            yield

    generator = inside()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, generator).result()
        assert not can_reset(a)
        generator.close()
        assert can_reset(a)


def test_a_dropped_scope_forbids_nothing_and_a_cycle_is_collected():
    a = Arena()
    a.no_reset().__enter__()
    assert can_reset(a)
    a.scope, alive = a.no_reset(), weakref.ref(a)
    del a
    gc.collect()
    assert alive() is None


def test_an_interrupt_at_any_bytecode_ends_a_call():
    a = Arena()
    scope, interrupts = a.no_reset(), 0

    def run():
        return scope.call(lambda x: x + 1, 1)

    def interrupt(frame, event, arg):
        nonlocal left
        frame.f_trace_opcodes = True
        left -= 1
        if left < 0:
            raise KeyboardInterrupt
        return interrupt

    earlier, result = sys.gettrace(), None
    while result is None:
        left = interrupts
        sys.settrace(interrupt)
        try:
            result = run()
        except KeyboardInterrupt:
            interrupts += 1
        finally:
            sys.settrace(earlier)
        assert can_reset(a)
    assert result == 2 and interrupts > 5


def fork_with_two_threads_inside():
    a, entered, stop = Arena(), threading.Event(), threading.Event()
    scope = a.no_reset()
    thread = threading.Thread(target=scope.call, args=(lambda: (entered.set(), stop.wait()),))
    thread.start()
    entered.wait()
    with scope:
        child, inside = os.fork(), can_reset(a)
    if child:
        os.waitpid(child, 0)
    print("parent" if child else "child", inside, can_reset(a), flush=True)
    stop.set()


def test_a_forked_child_keeps_only_its_own_scopes():
    assert output_of(__file__).splitlines() == ["child False True", "parent False False"]


if __name__ == "__main__":
    fork_with_two_threads_inside()
