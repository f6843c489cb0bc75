"""Calls an op with axes of its samples emptied, in every way that a graph can run."""

import numpy as np
from support.ways import builder_for

from graph import GraphError, Parameter, ops, optim
from graph.core.registry import REGISTRY


def arrays_of(sample):
    arrays = []
    sample.map(arrays.append)
    return arrays


def emptied(name):
    """Each sample with all its axes of one length emptied, and with each axis emptied alone."""
    for sample in REGISTRY[name].samples(np.random.default_rng(0)):
        axes = [(id(x), axis, n) for x in arrays_of(sample) for axis, n in enumerate(x.shape)]
        groups = [(*[it[:2] for it in axes if it[2] == n],) for *_, n in axes]
        for group in dict.fromkeys([*groups, *[(it[:2],) for it in axes]]):

            def cut(x, group=group):
                stops = [0 if (id(x), axis) in group else None for axis in range(x.ndim)]
                return x[(*map(slice, stops), ...)]

            yield sample.map(cut)


def results(name, sample, way):
    """The first output, and the gradient of its sum for each float array. The arrays are inputs,
    but parameters for the ways "compiled" and "trained"."""
    b, inputs, floats = builder_for(way), {}, []

    def declare(x):
        if x.dtype.kind == "f" and way in ("compiled", "trained"):
            value = Parameter(x)
        else:
            inputs[key := f"x{len(inputs)}"] = x
            value = b.input(key, requires_grad=x.dtype.kind == "f")
        floats.extend([(value, x)] if x.dtype.kind == "f" else [])
        return value

    symbolic = sample.map(declare)
    y = REGISTRY[name].function(*symbolic.args, **symbolic.kwargs)
    y = y[0] if isinstance(y, tuple) else y
    # Joined, so that the op's gradient is a view at the very end of a block.
    joined = ops.concatenate([np.zeros(8), y.astype("float64").reshape(-1)])
    loss = ops.flip(ops.cumsum(joined, 0), 0)[0] + sum(0 * it.sum() for it, _ in floats)
    if way == "ops.grad":
        grads = ops.grad(loss, [value for value, _ in floats]) if floats else []
        g = b.build(loss + sum((it * it).sum() for it in grads), y, *grads)
        outputs = g.forward(**inputs)[1:]
        g.backward()
        return list(outputs)
    g = b.build(loss, y)
    if way == "compiled":
        return [g.compile(backward=True)(**inputs)[1], *[p.grad_state.read() for p, _ in floats]]
    for _ in range(1 if way == "walked" else 2):
        for p in g.parameters():
            p.grad = None
        output, grads = g.forward(**inputs, parallel=way == "parallel")[1], g.backward()
    found = [output, *[p.grad if way == "trained" else grads[p.name] for p, _ in floats]]
    if way == "trained" and floats:
        opt = optim.AdamW(g.parameters())
        opt.step(), opt.step(), g.compile(opt)(**inputs)
    return found


def outcome(*call):
    """The results, or the first line of the refusal."""
    try:
        return results(*call)
    except GraphError as error:
        return str(error).splitlines()[0]
