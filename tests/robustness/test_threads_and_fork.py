import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from gpt import GPT, Config
from support.models import (
    Cube,
    assert_clean,
    assert_same_bits,
    rows,
    tiny_mlp,
    tokens,
    uncompiled_step,
    weights,
)
from support.processes import output_of

from arena import Arena
from graph import Builder, GraphError, ops, optim


def trainer(arena, compiled):
    """Large enough that its kernels use the pool."""
    b = Builder(arena)
    logits = GPT(Config(19, context=48, width=64, layers=1, dropout=0.1))(b.input("x"))
    g = b.build(ops.cross_entropy(logits, b.input("y")))
    opt = optim.AdamW(g.parameters())
    return g, g.compile(opt) if compiled else uncompiled_step(g, opt)


def train(arena, compiled):
    g, step = trainer(arena, compiled)
    return [*(step(**tokens(i, batch=4, time=48)) for i in range(8)), *weights(g)]


def test_several_graphs_train_at_once_on_one_arena_and_one_pool():
    arena = Arena(poison=True)
    expected = train(arena, False)
    with ThreadPoolExecutor(6) as pool:
        for result in pool.map(train, [arena] * 6, [False, True] * 3):
            assert_same_bits(result, expected)
    assert_clean(arena)


@pytest.mark.parametrize("compiled", [False, True])
def test_resets_from_another_thread_fall_between_passes_or_are_refused(compiled):
    arena, refusals = Arena(poison=True), 0
    expected = train(arena, False)
    with ThreadPoolExecutor(1) as pool:
        for _ in range(3):
            training = pool.submit(train, arena, compiled)
            while not wait([training], 1e-4).done:
                try:
                    arena.reset()
                except GraphError as error:
                    refusals += "inside a pass" in str(error)
            assert_same_bits(training.result(), expected)
    assert refusals
    assert_clean(arena)


def fork_while_others_train():
    arena, batch, stop = Arena(poison=True), tokens(0, batch=4, time=48), threading.Event()
    expected = train(arena, False)
    steps = [trainer(arena, compiled)[1] for compiled in (False, True)]

    def keep_training(step):
        while not stop.is_set():
            step(**batch)

    threads = [threading.Thread(target=keep_training, args=(step,), daemon=True) for step in steps]
    for thread in threads:
        thread.start()
    for _ in range(6):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            assert_same_bits(train(arena, True), expected)
            for step in steps:  # their callers do not exist here
                step(**batch)
            arena.reset()
            arena.check()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    stop.set()
    for thread in threads:
        thread.join()
    print("forked")


def fork_inside_every_function():
    """Another thread stops in each function of a first step in turn, with any lock it holds.
    The child takes that step over, and makes a new one."""
    steps = []

    def first_step():
        g = tiny_mlp(Cube)
        steps[:] = [g.compile(optim.AdamW(g.parameters()))]
        return steps[0](**rows(0))

    def fork():
        if (child := os.fork()) == 0:
            signal.alarm(60)
            try:
                steps[0](**rows(0))
                os._exit(int(first_step() != expected))
            finally:
                traceback.print_exc()
                os._exit(2)
        return os.waitpid(child, 0)[1]

    def pause(frame, event, _):
        if event == "call" and frame.f_code not in statuses and "/graph/" in str(frame.f_code):
            statuses[frame.f_code] = other_thread.submit(fork).result()
            assert not statuses[frame.f_code], frame

    expected, statuses = first_step(), {}
    with ThreadPoolExecutor(1) as other_thread:
        sys.setprofile(pause)
        first_step()
        sys.setprofile(None)
    assert len(statuses) > 100
    print("forked")


@pytest.mark.parametrize("scene", [fork_while_others_train, fork_inside_every_function])
def test_a_fork_in_the_middle_leaves_a_child_that_works(scene):
    assert output_of(__file__, scene.__name__, PINARENA_NUM_THREADS="3") == "forked\n"


def train_on_a_small_stack():
    expected = train(Arena(), True)
    threading.stack_size(96 << 10)
    with ThreadPoolExecutor(1) as pool:
        assert_same_bits(pool.submit(train, Arena(), True).result(), expected)
    print("trained")


@pytest.mark.slow
def test_a_thread_with_a_small_stack_can_train():
    assert output_of(__file__, "train_on_a_small_stack") == "trained\n"


if __name__ == "__main__":
    globals()[sys.argv[1]]()
