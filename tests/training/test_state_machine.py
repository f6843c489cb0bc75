"""Any interleaving of step, save, load, copy, freeze and change of option equals a plain model."""

import copy
import pickle
import random

import numpy as np
import pytest
from support.models import builder

import graph
from graph import GraphError, Parameter, ops, optim

NAMES = "a", "b", "c"
VALUES = {
    "lr": [0.01, 0.1],
    "betas": [(0.5, 0.6), (0.9, 0.99)],
    "weight_decay": [0, 0.5],
    "maximize": [False, True],
    "amsgrad": [False, True],
    "max_grad_norm": [None, 0.5, 2],
    "no_decay": [[], ["a"], ["b", "c"]],
}


class Plain:
    """AdamW on the loss sum((p - x)**2) of each parameter. It is all that a file holds."""

    def __init__(self, accumulate):
        self.accumulate, self.calls = accumulate, []
        self.weights = {name: np.full(2, at + 1.0) for at, name in enumerate(NAMES)}
        self.moments = {name: [0, 0, 0, 0] for name in NAMES}
        self.options = {name: values[0] for name, values in VALUES.items()}

    def call(self, x, weight, trains):
        self.calls.append((weight, {name: 2 * (self.weights[name] - x) for name in trains}))
        if len(self.calls) == self.accumulate:
            self.update()

    def update(self):
        calls, self.calls, options = self.calls, [], self.options
        total = sum(weight for weight, _ in calls)
        grads = {k: sum(w * g[k] for w, g in calls) / total for k in (calls[0][1] if calls else ())}
        norm, limit = np.linalg.norm([*grads.values()]), options["max_grad_norm"]
        scale = 1 if limit is None else min(1, limit / (norm + 1e-6))
        lr, (first, second) = options["lr"], options["betas"]
        for name, grad in grads.items():
            grad = grad * scale * (-1 if options["maximize"] else 1)
            m, v, most, count = self.moments[name]
            m, v = first * m + (1 - first) * grad, second * v + (1 - second) * grad**2
            most = np.maximum(most, v) if options["amsgrad"] else 0
            self.moments[name] = m, v, most, (count := count + 1)
            spread = np.sqrt((most if options["amsgrad"] else v) / (1 - second**count))
            decay = 0 if name in options["no_decay"] else options["weight_decay"]
            move = m / (1 - first**count) / (spread + 1e-8)
            self.weights[name] = self.weights[name] * (1 - lr * decay) - lr * move

    def set(self, option, value):
        self.options[option] = value
        if option == "amsgrad" and not value:
            self.moments = {k: (m, v, 0, count) for k, (m, v, _, count) in self.moments.items()}


class Run:
    """With `accumulate` it is compiled. With None it calls forward, backward and `opt.step`."""

    def __init__(self, accumulate, order=NAMES, **options):
        b = builder()
        self.params = {k: Parameter(np.full(2, NAMES.index(k) + 1.0), k) for k in order}
        x, weight = b.input("x"), b.input("weight")
        self.g = b.build(sum(ops.sum((p - x) ** 2) for p in self.params.values()))
        self.opt = optim.AdamW([{"params": p} for p in self.params.values()], **options)
        self.step = accumulate and self.g.compile(self.opt, accumulate=accumulate, weight=weight)

    def call(self, x, weight):
        if self.step:
            return self.step(x, weight)
        self.opt.zero_grad()
        self.g.forward(x)
        self.g.backward()
        self.opt.step()

    def train_only(self, names):
        for name, p in self.params.items():
            p.requires_grad = name in names


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("accumulate", [None, 1, 3])
@pytest.mark.parametrize("seed", range(4))
def test_interleavings(tmp_path, seed, accumulate):
    rng, path, plain = random.Random(seed), tmp_path / "run", Plain(accumulate or 1)
    run, trains, saved = Run(accumulate, **plain.options), NAMES, None
    actions = ["step"] * 4 + [
        "flush",
        "save",
        "load",
        "restart",
        "copy",
        "freeze",
        "option",
        "option",
    ]
    for action in rng.choices(actions, k=60):
        x, weight = np.array([rng.gauss(0, 3), rng.gauss(0, 3)]), rng.randint(1, 5)
        if action == "step":
            run.call(x, weight)
            plain.call(x, weight, trains)
        elif action == "flush" and run.step:
            run.step.flush()
            plain.update()
        elif action == "save":
            graph.save(path, run.g, run.opt)
            saved = copy.deepcopy(plain), trains
        elif action in ("load", "restart") and saved:
            run = run if action == "load" else Run(accumulate, rng.sample(NAMES, 3))
            graph.load(path, run.g, run.opt)
            plain, trains = copy.deepcopy(saved)
            run.train_only(trains)
        elif action == "copy":
            old, run = run, copy.copy(run)
            parts = copy.deepcopy(vars(run)) if seed % 2 else pickle.loads(pickle.dumps(vars(run)))
            vars(run).update(parts)
            old.call(x, weight)
        elif action == "freeze":
            run.train_only(chosen := tuple(sorted(rng.sample(NAMES, rng.randint(1, 3)))))
            if plain.calls and chosen != trains:
                with pytest.raises(GraphError, match="requires_grad changed"):
                    run.call(x, weight)
                run.train_only(chosen := trains)
            trains = chosen
        elif action == "option":
            option = rng.choice([*VALUES])
            setattr(run.opt, option, value := rng.choice(VALUES[option]))
            plain.set(option, value)
        assert not run.step or run.step.accumulated == len(plain.calls)
        for name, p in run.params.items():
            np.testing.assert_allclose(p.data, plain.weights[name], 1e-9, err_msg=action)
