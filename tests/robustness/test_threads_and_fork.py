from concurrent.futures import ThreadPoolExecutor

from gpt import GPT, Config
from support.models import assert_clean, assert_same_bits, tokens, uncompiled_step, weights
from support.processes import output_of

from arena import Arena
from graph import Builder, ops, optim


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


def fork_while_others_train():
    import os
    import signal
    import threading

    arena, batch, stop = Arena(poison=True), tokens(0, batch=4, time=48), threading.Event()
    expected = train(arena, False)
    steps = [trainer(arena, compiled)[1] for compiled in (False, True)]

    def keep_training(step):
        while not stop.is_set():
            step(**batch)

    threads = [threading.Thread(target=keep_training, args=(step,), daemon=True) for step in steps]
    for thread in threads:
        thread.start()
    for _ in range(12):
        if (child := os.fork()) == 0:
            signal.alarm(60)
            assert_same_bits(train(arena, True), expected)
            for step in steps:  # their callers do not exist here
                step(**batch)
            arena.check()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    stop.set()
    for thread in threads:
        thread.join()
    print("forked")


def test_a_fork_in_the_middle_leaves_a_child_that_works():
    assert output_of(__file__, PINARENA_NUM_THREADS="3") == "forked\n"


if __name__ == "__main__":
    fork_while_others_train()
