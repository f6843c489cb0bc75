"""The paths of a graph's training step that faults are injected on."""

from functools import partial
from unittest import mock

import numpy as np
from support import heads
from support.early import state_of, updates_early
from support.optimizers import Factored
from support.primitives import PrimitiveEngine
from support.replays import walking

from arena import Arena
from graph import BudgetError, Builder, optim
from soak import fault_models as models
from soak.faults import (
    ALLOCATIONS,
    LAUNCHES,
    NODES,
    FailingLaunches,
    Trap,
    sweep_all,
    with_failing_allocations,
)

ROWS = 14
CLIPPED = partial(optim.AdamW, max_grad_norm=1.0)
WARM = [(ALLOCATIONS, False), (NODES, False)]
FIRST = [(ALLOCATIONS, True), (NODES, True)]


class Run:
    """`took_path(run)` says whether the step went the way that it is meant to."""

    def __init__(self, model, way, engine="native", kind=CLIPPED, took_path=None, **options):
        device = engine if engine in ("cuda", "wgpu") else "cpu"
        self.arena = with_failing_allocations(Arena("16MiB", device=device, poison=True))
        b = Builder(self.arena, engine, check=way == "checked")
        x, ids = b.input("x"), b.input("ids")
        loss, updates = model(x, ids, lambda h: b.add(Trap(), h))
        self.g = b.build(loss, ids.sum(), updates=updates)
        self.opt, self.way, self.took_path = kind(self.g.parameters()), way, took_path
        if way == "walked":
            walking(self.g)
        if options.get("weight"):
            options["weight"] = ids.sum() + 1
        self.step = self.g.compile(self.opt, **options) if way == "compiled" else None
        self.calls_per_update = options.get("accumulate", 1)

    def calls(self, seed):
        rng = np.random.default_rng(seed)
        batch = rng.normal(size=(ROWS, models.WIDTH)).astype("float32"), rng.integers(0, 4, ROWS)
        if self.step:
            extra = [self.step, self.step.flush] if self.calls_per_update > 1 else []
            calls = [self.step] * self.calls_per_update + extra
            return [partial(it, *batch) if it is self.step else it for it in calls]
        forward = partial(self.g.forward, *batch, parallel=self.way == "parallel")
        return [self.opt.zero_grad, forward, self.g.backward, self.opt.step]

    def state(self):
        grads = [p.grad_state.read() for p in self.g.parameters() if p.grad_state]
        return [*state_of(self.g, [self.opt]), *grads]

    def check_path(self):
        assert self.took_path is None or self.took_path(self.step)


class Accumulating(Run):
    """A whole update, and then one call that is flushed."""

    def __init__(self, **options):
        super().__init__(models.layers, "compiled", accumulate=2, **options)

    def calls(self, seed):
        return [self.step.drop_accumulated, *super().calls(seed)]


def least_budget(model):
    try:
        Run(model, "compiled", memory_budget=1).calls(0)[0]()
    except BudgetError as error:
        return error.least_bytes


def largest_buffer(step):
    return max(it.nbytes for it in step.plan.allocations if "scratch" not in it.label)


def cpu_paths():
    usual = {
        "layers": partial(Run, models.layers),
        "bfloat16": partial(Run, models.narrow),
        "checkpoints": partial(Run, models.checkpoints),
        "scans": partial(Run, models.scans),
        "LSTM and GRU": partial(Run, models.recurrent),
        "ops.grad": partial(Run, models.second_derivatives),
        "updates and a cache": partial(Run, models.cached),
        "a user's optimizer": partial(Run, models.normalised, kind=Factored),
        "SparseAdam": partial(Run, models.long_table, kind=optim.SparseAdam),
    }
    paths = {}
    for name, run in usual.items():
        for way in "walked", "checked", "parallel":
            paths[f"{name}, {way}"] = partial(run, way), WARM
        for way in "replayed", "compiled":
            paths[f"{name}, {way}"] = partial(run, way), WARM + FIRST
        paths[f"{name}, launches"] = partial(run, "replayed", FailingLaunches), [(LAUNCHES, False)]
    for way in "replayed", "compiled":
        run = partial(Run, models.normalised, way, PrimitiveEngine)
        paths[f"definitions, {way}"] = run, WARM + FIRST
    compiled = partial(Run, way="compiled", kind=optim.SGD)
    special = {
        "a budget": partial(
            compiled,
            models.deep,
            kind=CLIPPED,
            memory_budget=least_budget(models.deep),
            took_path=lambda step: step.plan.recomputed,
        ),
        "scans in a budget": partial(
            compiled, models.scans, kind=CLIPPED, memory_budget=least_budget(models.scans)
        ),
        "a tiled head": partial(
            compiled,
            models.long_head,
            took_path=lambda step: largest_buffer(step) < ROWS * heads.CLASSES * 4,
        ),
        "updates during backward": partial(compiled, models.large_layers, took_path=updates_early),
        "sparse rows": partial(
            compiled, models.long_table, took_path=lambda step: largest_buffer(step) < 900 * 4
        ),
        "accumulate": Accumulating,
        "accumulate by weight": partial(Accumulating, weight=True),
    }
    return paths | {name: (run, WARM + FIRST) for name, run in special.items()}


def on_the_cpu(names=None, stride=1):
    paths = cpu_paths()
    with mock.patch.object(heads.heads, "TILINGS", (heads.SMALL,)):
        return sweep_all({name: paths[name] for name in names or paths}, stride)


def on_devices():
    from support.emulator import device

    with device.emulated(), device.numpy_for_nodes():
        sweep_all(
            {
                f"{engine}, {name}, {way}": (partial(Run, model, way, engine), WARM + FIRST)
                for engine in ("cuda", "wgpu")
                for name, model in (("layers", models.layers), ("a cache", models.cached))
                for way in ("replayed", "compiled")
            }
        )
