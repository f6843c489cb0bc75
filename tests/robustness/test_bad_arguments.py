"""Every public call outside `ops`, with each argument spoilt in turn. It works, or raises an
ordinary error that points at that argument, and changes nothing."""

import inspect
import os
import re
from pathlib import Path

import numpy as np
import pytest
from support.bad_calls import JUNK
from support.models import Cube, assert_clean, assert_same_bits, rows, tiny_mlp, weights

import arena
import graph
from arena import Arena
from graph import Builder, Parameter, nn, optim

# A layer of 2**31 weights is no mistake: it would be built, in most of the machine's memory.
ARGUMENTS = [junk for junk in JUNK if repr(junk) != str(2**31)]
ARGUMENTS += ["", "\0\ud800", b"x", {}, {1: 2}, object(), len, ..., [[1], []], [None]]
ARGUMENTS += [np.ones(()), np.ones(0), np.ones((1,) * 9), np.array(["a"]), np.ones((4, 5), "c8")]
ORDINARY = TypeError, ValueError, MemoryError, OSError, arena.StaleBlockError


class Scene:
    def __init__(self):
        self.a, self.g = Arena("1MiB", poison=True, on_warning=len), tiny_mlp(Cube)
        self.opt = optim.AdamW(self.g.parameters())
        self.step, self.p = self.g.compile(self.opt), self.g.parameters()[0]
        self.step(**rows(0))
        graph.save("saved", self.g, self.opt)


def assign(target, name):
    return lambda value: setattr(target, name, value)


def entered(function):
    def call(*args, **kwargs):
        with function(*args, **kwargs):
            np.ones(3)

    call.__signature__ = inspect.signature(function)
    return call


def on_a_new_builder(a):
    def call(*args, **kwargs):
        Builder(a).input(*args, **kwargs)

    call.__signature__ = inspect.signature(Builder(a).input)
    return call


def both_passes(g):
    return lambda grad: (g.forward(**rows(0)), g.backward(grad))


def compiled(g):
    def call(*args, **kwargs):
        g.compile(*args, **kwargs)(**rows(0))

    call.__signature__ = inspect.signature(g.compile)
    return call


# Each gives a callable, and good values for the arguments that it needs.
CALLS = {
    "Arena": lambda s: (Arena,),
    "parse_size": lambda s: (arena.parse_size, 1),
    **{
        f"Arena.{name}": lambda s, name=name: (getattr(s.a, name), 3)
        for name in ("alloc", "lease", "adopt", "empty", "zeros", "array", "free", "owns", "unpin")
    },
    "Arena.hold": lambda s: (s.a.hold, s.a.alloc(1)),
    "Arena.view": lambda s: (s.a.view, s.a.alloc(64), (2, 2), "float32"),
    "Arena.reset": lambda s: (s.a.reset,),
    "Arena.report": lambda s: (s.a.report,),
    "Arena.use": lambda s: (entered(s.a.use),),
    "Arena.record": lambda s: (entered(s.a.record),),
    "Builder": lambda s: (Builder,),
    "Builder.input": lambda s: (on_a_new_builder(s.a), "x"),
    "Builder.add": lambda s: (lambda node, x: Builder(s.a).add(node, x), Cube(), s.p),
    "Builder.build": lambda s: (lambda output: Builder(s.a).build(output).forward(), s.p),
    "Parameter": lambda s: (Parameter, [1.0]),
    "Parameter.data": lambda s: (assign(s.p, "data"), s.p.data),
    "Parameter.grad": lambda s: (assign(s.p, "grad"), s.p.data),
    "Node.empty": lambda s: (Cube().empty, 3),
    "Graph.forward": lambda s: (lambda x, y: s.g.forward(x, y), *rows(0).values()),
    "Graph.backward": lambda s: (both_passes(s.g), 1.0),
    "Graph.select": lambda s: (lambda value: s.g.select(value).forward(), s.p),
    "Graph.compile": lambda s: (compiled(s.g), s.opt),
    "Step": lambda s: (lambda x, y: s.step(x, y), *rows(0).values()),
    "Plan.save": lambda s: (s.step.plan.save, "plan.json"),
    "SGD": lambda s: (optim.SGD, [s.p]),
    "AdamW": lambda s: (optim.AdamW, [s.p]),
    "Optimizer.lr": lambda s: (assign(s.opt, "lr"), 0.1),
    "Linear": lambda s: (nn.Linear, 1, 1),
    "LayerNorm": lambda s: (nn.LayerNorm, 1),
    "Embedding": lambda s: (nn.Embedding, 1, 1),
    "Conv2d": lambda s: (nn.Conv2d, 1, 1, 1),
    "save": lambda s: (graph.save, "other", s.g),
    "load": lambda s: (graph.load, "saved", s.g),
}


# What messages call an argument, where that is not its name in the call above.
SPOKEN = {
    "Arena.array data": "holds pointers",
    "Arena.view shape": "dimension",
    "Arena.view offset_bytes": "offset",
    "Arena.view strides_bytes": "dimension",
    "Builder.add x": "an operand",
    "Builder.build output": "an operand",
    "Parameter data": "parameter 'parameter'",
    "Parameter.data value": "the new data",
    "Parameter.grad value": "the new grad",
    "Graph.forward x": "an input of shape",
    "Graph.forward y": "targets",
    "Graph.backward grad": "the gradient given",
    "Graph.select value": "an operand|output",
    "Step x": "an input of shape",
    "Step y": "targets",
    "AdamW betas": "beta[12]",
    "Optimizer.lr value": "lr",
    "LayerNorm width": "size of the weight",
    **dict.fromkeys(["SGD params", "AdamW params"], "(?i:parameters?)"),
    **dict.fromkeys(["SGD max_grad_norm", "AdamW max_grad_norm"], "the options"),
    **dict.fromkeys(["Linear dtype", "LayerNorm dtype", "Embedding dtype"], "floats?"),
    **dict.fromkeys(["Conv2d dtype", "Builder.input dtype"], "floats?"),
}
# Such an argument goes straight to a library, whose own message about it will do.
READERS = {
    "dtype": np.dtype,
    "rng": np.random.default_rng,
    "data": np.asarray,
    "betas": np.asarray,
    "path": lambda path: os.stat(Path(path)),
    "no_decay": lambda choose: choose(Parameter(0.0)),
}


def check_message(error, name, key, junk):
    """It gives the argument's name, or its value, type or shape."""
    items = junk if isinstance(junk, list | tuple) else getattr(junk, "flat", ())
    words = [key, repr(junk), *(type(it).__name__ for it in (junk, *items))]
    words += (
        [str(junk.shape), str(junk.dtype), "array", "arrays"]
        if isinstance(junk, np.ndarray)
        else []
    )
    words += ["cannot allocate"] if isinstance(error, arena.ArenaExhausted) else []
    words += ["directory", "folder"] if isinstance(junk, str) and not junk else []
    pattern = "|".join([*map(re.escape, words), *filter(None, [SPOKEN.get(f"{name} {key}")])])
    if not re.search(rf"(?<!\w)({pattern})(?!\w)", str(error)):
        assert key in READERS, f"{name}({key}={junk!r}) does not name the cause: {error}"
        with pytest.raises(type(error), match=re.escape(str(error))):
            READERS[key](junk)


def test_a_vague_message_is_found():
    check_message(ValueError("the seed must not be negative"), "Builder", "seed", -1)
    with pytest.raises(AssertionError, match="does not name the cause"):
        check_message(ValueError("invalid argument"), "Builder", "seed", -1)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("name", CALLS)
def test_each_argument_spoilt_in_turn(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scene = Scene()
    function, *good = CALLS[name](scene)
    signature = inspect.signature(function)
    given = signature.bind(*good).arguments
    for key, parameter in signature.parameters.items():
        for junk in ARGUMENTS if parameter.kind is not parameter.VAR_KEYWORD else ():
            before = weights(scene.g)
            try:
                function(**given | {key: junk})
            except ORDINARY as error:
                check_message(error, name, key, junk)
                assert_same_bits(weights(scene.g), before)
            scene.g.release_saved()
            assert_clean(scene.g.arena)
            assert_clean(scene.a)
