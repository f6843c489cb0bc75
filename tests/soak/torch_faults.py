"""The paths of a PyTorch model's training step that faults are injected on."""

import warnings
from functools import partial

import numpy as np
import torch
from torch import nn

from arena import Arena
from graph.torch import FallbackWarning, compile_step
from soak.faults import ALLOCATIONS, NODES, raise_in_turn, sweep_all, with_failing_allocations


@torch.library.custom_op("soak::trap", mutates_args=())
def trap(x: torch.Tensor) -> torch.Tensor:
    """There is no rule for it, so it runs in PyTorch."""
    raise_in_turn(NODES)
    return x.clone()


trap.register_fake(torch.empty_like)
trap.register_autograd(lambda ctx, grad: trap(grad))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, x, y):
        h = trap(self.norm(nn.functional.dropout(self.first(x.to(self.first.weight.dtype)), 0.2)))
        return nn.functional.cross_entropy(self.last(h), y)


class Run:
    """Each has PyTorch's generator to itself during its calls. If it `grows`, each step has new
    shapes, and so is lowered and planned again."""

    def __init__(self, optimizer=torch.optim.AdamW, dtype=torch.float32, grows=False):
        torch.manual_seed(0)
        self.model, self.grows = Model().to(dtype), grows
        self.opt, self.generator = optimizer(self.model.parameters()), torch.get_rng_state()

    def calls(self, seed):
        rng, rows = np.random.default_rng(seed), 6 + seed * self.grows
        batch = torch.from_numpy(rng.random((rows, 4), "float32")), torch.arange(rows) % 3
        return [partial(self._with_generator, it) for it in self.calls_on(*batch)]

    def _with_generator(self, call):
        torch.set_rng_state(self.generator)
        try:
            call()
        finally:
            self.generator = torch.get_rng_state()

    def state(self):
        moments = [it for own in self.opt.state.values() for it in own.values()]
        grads = [p.grad for p in self.model.parameters() if p.grad is not None]
        tensors = *self.model.state_dict().values(), *moments, *grads, self.generator
        return [(t.float() if t.dtype == torch.bfloat16 else t).numpy() for t in tensors]

    def check_path(self):
        assert self.arena.stats().high_water


class WholeStep(Run):
    def __init__(self, accumulate=1, **options):
        super().__init__(**options)
        self.step = compile_step(self.model, self.opt, max_grad_norm=1.0, accumulate=accumulate)
        self.arena = with_failing_allocations(self.step._memory.engine.arena)

    def calls_on(self, x, y):
        # A step starts with zero_grad, as a plain loop does, and a failure does not undo that.
        calls = [partial(self.step, x, y)] * self.step.accumulate
        return [self.opt.zero_grad, self.step.drop_accumulated, *calls]


class Backend(Run):
    def __init__(self, **options):
        super().__init__(**options)
        self.arena, self.loss = with_failing_allocations(Arena(poison=True)), None
        self.compiled = torch.compile(
            self.model, backend="pinarena", options={"arena": self.arena}, dynamic=True
        )

    def calls_on(self, x, y):
        def forward():
            self.loss = self.compiled(x, y)

        return [self.opt.zero_grad, forward, lambda: self.loss.backward(), self.opt.step]


def paths():
    nodes, both = [(NODES, False)], [(ALLOCATIONS, False), (NODES, False)]
    first = [*both, (ALLOCATIONS, True)]
    return {
        "compile_step": (WholeStep, first),
        "compile_step, new shapes": (partial(WholeStep, grows=True), nodes),
        "compile_step, a foreign optimizer": (
            partial(WholeStep, optimizer=torch.optim.NAdam),
            first,
        ),
        "compile_step, bfloat16": (partial(WholeStep, dtype=torch.bfloat16), first),
        "compile_step, accumulate": (partial(WholeStep, accumulate=2), first),
        "the backend": (Backend, both),
        "the backend, new shapes": (partial(Backend, grows=True), nodes),
    }


def every_path(names=None, stride=1):
    known = paths()
    with warnings.catch_warnings(), torch._dynamo.config.patch(recompile_limit=32):
        warnings.simplefilter("ignore", FallbackWarning)
        return sweep_all({name: known[name] for name in names or known}, stride)
