"""One of each thing that release 0.1 can store. This file uses only that release's API.

As a script it builds commit f9ced0e, and has it write the files of data/, with what it reads from
them in expected.json. test_stored_files.py reads the same files with today's code.
"""

import copyreg
import dataclasses
import json
import pickle
import sys
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from weakref import WeakSet

import numpy as np

HERE = Path(__file__).resolve().parent
DATA = HERE / "data"

if __name__ == "__main__":
    sys.path[:1] = [str(HERE.parent), str(HERE.parents[1] / "benchmarks")]
    from steps import commits, workloads

    commits.import_from(RELEASE := commits.build_commit(workloads.FIRST_RELEASE))

import arena  # noqa: E402
import graph  # noqa: E402
from arena import Arena, ArenaExhausted  # noqa: E402
from graph import Builder, GraphError, Node, Parameter, nn, ops, optim, verify  # noqa: E402


class Scale(nn.Layer):
    def __init__(self, name):
        super().__init__(name, "float32")
        self.gain = Parameter(np.full(3, 1.5, "float32"), f"{name}.gain")

    def __call__(self, x):
        return x * self.gain


class Leaky(Node):
    def __init__(self, slope):
        super().__init__("leaky")
        self.slope = slope

    def infer(self, x):
        return x

    def forward(self, x):
        return np.where(x > 0, x, self.slope * x)

    def backward(self, grad, x):
        return (np.where(x > 0, grad, self.slope * grad),)


class Model:
    def __init__(self):
        nn.manual_seed(1)
        self.table, self.conv = nn.Embedding(5, 3, name="table"), nn.Conv2d(2, 2, 1, bias=False)
        self.norm, self.scale = nn.BatchNorm2d(2, name="norm"), Scale("scale")
        self.frozen = Parameter(np.ones(3, "float32"), "frozen", requires_grad=False)
        self.node, self.head = Leaky(0.1), nn.Linear(3, 2)

    def graph(self):
        b = Builder(seed=3)
        x = self.norm(self.conv(self.table(b.input("x")))).mean(axis=(1, 2))
        hidden = ops.dropout(b.add(self.node, self.scale(x) + self.frozen), 0.25)
        return b.build(ops.cross_entropy(self.head(hidden), b.input("y")))


class CountingSGD(optim.SGD):
    """A user's subclass, with a constructor and an attribute of its own."""

    def __init__(self, params):
        super().__init__(params, 0.1, momentum=0.5)
        self.note = "kept"


def two_groups(params):
    first = {"params": params[:3], "lr": 0.02, "amsgrad": True, "note": "first"}
    return optim.AdamW([first, {"params": params[3:], "maximize": True}], betas=(0.8, 0.9))


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1),
    "nesterov": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "subclass": CountingSGD,
    "adamw": partial(optim.AdamW, weight_decay=5, max_grad_norm=0.05, no_decay=["scale.gain"]),
    "groups": two_groups,
}


def batch(seed):
    rng = np.random.default_rng(seed)
    return rng.integers(0, 5, (4, 2, 2)), rng.integers(0, 2, 4)


def train(g, opt, compiled):
    """Three steps. Returns their losses, and the weights after them."""
    step, losses = g.compile(opt) if compiled else None, []
    for seed in range(3):
        if compiled:
            losses.append(step(*batch(seed)))
        else:
            opt.zero_grad()
            losses.append(g.forward(*batch(seed)))
            g.backward()
            opt.step()
    return [*map(float, losses), *(x for p in opt.params for x in p.data.ravel().tolist())]


def new_run(kind):
    model = Model()
    g = model.graph()
    return model, g, OPTIMIZERS[kind](g.parameters())


def resume_from_file(path, kind, compiled=False):
    _, g, opt = new_run(kind)
    assert graph.load(path, g, opt) == {"epoch": [1, "é"]}
    return train(g, opt, compiled)


def resume_from_pickle(path, compiled=False):
    model, opt = pickle.loads(path.read_bytes())
    return train(model.graph(), opt, compiled)


def write_runs():
    # That release's optimizer has a WeakSet, so only cloudpickle could write it, in this way.
    copyreg.pickle(WeakSet, lambda it: (WeakSet, ([*it],)))
    expected = {}
    for kind in OPTIMIZERS:
        model, g, opt = new_run(kind)
        train(g, opt, compiled=False)
        opt.param_groups[0]["lr"] = 0.05
        model.node.set_saver(None)
        (path := DATA / f"{kind}.pickle").write_bytes(pickle.dumps((model, opt)))
        expected[path.name] = resume_from_pickle(path)

        _, g, opt = new_run(kind)
        step = g.compile(opt, accumulate=2)
        for seed in range(5 if kind == "adamw" else 4):  # it is saved between two updates
            step(*batch(seed))
        opt.param_groups[0]["lr"] = 0.05
        with warnings.catch_warnings(action="ignore"):
            graph.save(path := DATA / f"{kind}.safetensors", g, opt, {"epoch": [1, "é"]})
        expected[path.name] = resume_from_file(path, kind)
    return expected


def raised(kind, function, *args):
    try:
        function(*args)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def results():
    """What calls return or raise, by name. A worker process sends these back as pickles."""
    a = Arena("1MiB")
    earlier = a.report()
    a.pin(a.alloc(4096, "kept"), "keeper")
    _, g, opt = new_run("sgd")
    g.forward(*batch(0))
    found = {"stats": a.stats(), "report": a.report(), "growth": a.report(since=earlier)}
    found |= {"graph_report": g.report(), "provenance": graph.provenance()}
    found["exhausted"] = raised(ArenaExhausted, a.alloc, 2**21)
    found["bad_index"] = raised(GraphError, g.forward, np.full((4, 2, 2), 9), batch(0)[1])
    step = g.compile(opt)
    profile = step.profile(*batch(0), repeat=1)
    found["profile"] = dataclasses.replace(profile, rows=profile.rows[:3])
    found["allocations"] = step.plan.allocations[:3]
    found["gradcheck"] = verify.gradcheck(["tanh"])
    found["parity"] = verify.parity(["tanh"])
    found["configs"] = verify.build_config_matrix()[:3]
    found["sample"] = verify.Sample(np.arange(2.0), axis=0)
    found["tolerances"] = next(iter(verify.TOLERANCES.values()))
    samples = [np.ones((n, 2), "float32") * n for n in (2, 3)]
    configs = verify.build_config_matrix()[:2]
    found["invariance"] = verify.check_batch_invariance(
        lambda it: it["x"] / it["x"].max(), samples, configs=configs
    )
    found["invariance_error"] = verify.InvarianceError(found["invariance"])
    return found


def described(item):
    """All its public fields and properties, in JSON's types."""
    if isinstance(item, np.ndarray | np.generic):
        return item.tolist()
    if isinstance(item, str | int | float | None):
        return item
    if isinstance(item, dict):
        return {key: described(it) for key, it in item.items()}
    if type(item) in (list, tuple, verify.Reports):
        return [*map(described, item)]
    fields = {name: getattr(item, name) for name in dir(item) if name[0] != "_" and name != "key"}
    return {name: described(it) for name, it in fields.items() if not callable(it)}


def write_results():
    pickles = {name: pickle.dumps(item) for name, item in results().items()}
    (DATA / "results.pickle").write_bytes(pickle.dumps(pickles))
    return {name: described(pickle.loads(data)) for name, data in pickles.items()}


def expressions():
    """Values that a model may hold beside its parameters, by name."""
    w = Parameter(np.linspace(-1, 2, 8, dtype="float32").reshape(2, 4), "w")
    ids, row = np.array([[1, 0], [1, 1]]), w[0]
    found = {
        "tied": w.T,
        "scaled": 2 * w - 1 / (w + np.ones(4) * 3),
        "powers": w**2 + abs(w) ** 0.3,
    }
    found["views"] = ops.swapaxes(w.reshape(2, 2, -1), 0, 2)[::-1, None, ..., 1]
    found["joined"] = ops.stack([ops.concatenate([w, w * w], 1), ops.broadcast_to(1.5, (2, 8))], 1)
    found["positions"] = ops.arange(1, 9, 2).astype("float64") * ops.stop_gradient(w)
    found["masked"] = ops.where((w > 0) & ~(w >= 1), w, -3.0)
    found["clipped"] = ops.clip(w, 0) + 3 * ops.clip(w, max=1) + 9 * ops.clip(w, -0.5, 0.5)
    found["activations"] = ops.gelu(w) - ops.gelu(w, "tanh")
    found["slopes"] = ops.leaky_relu(w, 0.2) + ops.softplus(w, 2.0) + ops.tanh(w)
    found["products"] = w @ w.T + ops.linear(w, w, row[:2])
    found["looked_up"] = ops.embedding(ids, w)[0, :, :2] + ops.take_along_axis(w, ids, 1)
    found["rows"] = ops.layer_norm(w, row, eps=0.1) + ops.hadamard(w) + ops.rotary_embedding(w)
    for name in ("sum", "mean", "max", "min", "var", "logsumexp", "softmax", "log_softmax"):
        found[name] = getattr(ops, name)(w, axis=0)
    return found


def write_values():
    found = expressions()
    (DATA / "values.pickle").write_bytes(pickle.dumps(found))
    pooled = ops.max_pool2d(Parameter(np.ones((1, 1, 2, 2))), 2)
    (DATA / "pooled.pickle").write_bytes(pickle.dumps(ops.conv2d(pooled, pooled)))
    return {name: Builder().build(it).forward().tolist() for name, it in found.items()}


def write_names():
    """A pickle names a function or a class by the module that defines it."""
    pickles = {}
    for package in (arena, graph, nn, ops, optim, verify):
        for name in getattr(package, "__all__", dir(package)):
            item = getattr(package, name)
            if callable(item) and name[0] != "_" and item.__module__.startswith(package.__name__):
                with suppress(AttributeError, pickle.PicklingError):  # elementwise ops are closures
                    pickles[f"{package.__name__}:{name}"] = pickle.dumps(item)
    (DATA / "names.pickle").write_bytes(pickle.dumps(pickles))


if __name__ == "__main__":
    from released import stored  # a pickle must name the classes by this path

    DATA.mkdir(exist_ok=True)
    expected = {"runs": stored.write_runs(), "results": stored.write_results()}
    expected["values"] = stored.write_values()
    stored.write_names()
    (DATA / "expected.json").write_text(json.dumps(expected) + "\n", "utf-8")
    commits.check_imported_from(RELEASE)
