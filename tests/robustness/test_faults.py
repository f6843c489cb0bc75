"""A step that fails anywhere leaves no pin, changes nothing, and the next has the right bits."""

import itertools
import signal
import sys

import numpy as np
import pytest
from gpt import GPT, Config
from support.fuse import Fuse
from support.models import Cube, assert_clean, assert_same_bits, tokens, uncompiled_step, weights
from support.processes import output_of

from arena import Arena, ArenaExhausted
from graph import Builder, ops, optim
from graph.engines.native import NativeEngine

both_ways = pytest.mark.parametrize("compiled", [False, True])


class Run:
    def __init__(self, compiled, arena=None, engine="native", node=Cube):
        b = Builder(arena or Arena(poison=True), engine)
        config = Config(19, context=12, width=8, layers=1, heads=2, dropout=0.1, checkpoint=True)
        logits = GPT(config)(b.input("x"))
        self.g = b.build(ops.cross_entropy(b.add(node(), logits) if node else logits, b.input("y")))
        self.opt = optim.AdamW(self.g.parameters(), max_grad_norm=1.0)
        self.step = self.g.compile(self.opt) if compiled else uncompiled_step(self.g, self.opt)

    def state(self):
        return [*weights(self.g), *(state.read() for state in self.opt.moments())]

    def follow(self, other):
        """An uncompiled forward that finished has used up its dropout masks."""
        self.g.rng.write(other.g.rng.read())


def fail_everywhere(run, fuse, error, compiled, node=Cube):
    """Returns how many places there were."""
    reference = Run(False, node=node)
    for n in itertools.count():
        batch, before = tokens(n, batch=1 + n % 2), run.state()
        fuse.left = n
        try:
            run.step(**batch)
        except error:
            assert_clean(run.g.arena)
            assert_same_bits(run.state(), before)
        else:
            return n
        if not compiled:
            reference.follow(run)
        assert_same_bits(run.step(**batch), reference.step(**batch))
        assert_same_bits(run.state(), reference.state())


@both_ways
def test_every_allocation_fails_in_turn(compiled):
    fuse = Fuse()

    class Failing(Arena):
        def lease(self, nbytes, label=None):
            return super().lease(2**60 if fuse.tick() else nbytes, label)

        def adopt(self, nbytes, label=None):
            return super().adopt(2**60 if fuse.tick() else nbytes, label)

    places = fail_everywhere(Run(compiled, Failing(poison=True)), fuse, ArenaExhausted, compiled)
    assert places >= (3 if compiled else 80)


def test_every_launch_of_every_node_fails_in_turn():
    fuse = Fuse()

    class Failing(NativeEngine):
        def __init__(self, arena):
            super().__init__(arena)
            launch = self.launch
            self.launch = lambda *args: 1 / 0 if fuse.tick() else launch(*args)

    assert fail_everywhere(Run(False, engine=Failing), fuse, ZeroDivisionError, False) >= 60


@both_ways
def test_a_custom_node_fails_in_each_pass(compiled):
    fuse = Fuse()

    class Failing(Cube):
        def forward(self, x):
            result = super().forward(x)
            return 1 / 0 if fuse.tick() else result

        def backward(self, grad, x):
            return 1 / 0 if fuse.tick() else super().backward(grad, x)

    assert fail_everywhere(Run(compiled, node=Failing), fuse, ZeroDivisionError, compiled) == 2


def test_the_same_with_the_address_space_capped():
    capped = ["sh", "-c", 'ulimit -v 1500000 && exec "$@"', "sh"]
    options = ["-q", "-p", "no:cacheprovider", "-k", "in_turn or each_pass"]
    printed = output_of(
        "-m", "pytest", __file__, *options, launcher=capped, OPENBLAS_NUM_THREADS="1"
    )
    assert "5 passed" in printed


def check_interrupted(run, reference, before, batch):
    """Parameters are those from before the step or after it, and training goes on."""
    if run.g._pending is not None:  # it fell between forward and backward, in the caller's code
        run.g.release_saved()
    assert_clean(run.g.arena)
    run.g.arena.reset()  # no pass is left standing in its way
    now = run.state()
    if any((a != b).any() for a, b in zip(now, before)):
        reference.step(**batch)
    assert_same_bits(now, reference.state())
    reference.follow(run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("compiled", "node", "stride"), [(False, Cube, 23), (True, Cube, 1), (True, None, 1)]
)
def test_ctrl_c_wherever_python_looks_for_a_signal(compiled, node, stride):
    run, reference, batch, fuse = Run(compiled, node=node), Run(True, node=node), tokens(0), Fuse()
    for each in (run, reference):
        each.step(**batch)

    def interrupt(frame, event, arg):
        del arg  # or the traceback would keep alive the object whose method was called
        resumes = frame.f_code.co_name == "<genexpr>"  # perhaps only to be closed, which is silent
        if event in ("call", "c_return") and not resumes and fuse.tick():
            raise KeyboardInterrupt

    for n in itertools.count(0, stride):
        fuse.left, before = n, run.state()
        try:
            sys.setprofile(interrupt)
            run.step(**batch)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            check_interrupted(run, reference, before, batch)
    assert n >= 5


@both_ways
def test_real_signals(compiled):
    run, reference, batch = Run(compiled), Run(True), tokens(0)
    rng, interrupted = np.random.default_rng(0), 0
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in 10 ** rng.uniform(-5, -2.3, 150):
            before = run.state()
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                run.step(**batch)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            check_interrupted(run, reference, before, batch)
    finally:
        signal.signal(signal.SIGALRM, earlier)
    assert interrupted
