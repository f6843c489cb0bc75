"""Bad input names its cause, pins nothing, changes nothing, and the next call works."""

from pathlib import Path

import numpy as np
import pytest
from support.models import (
    Cube,
    assert_clean,
    assert_same_bits,
    builder,
    rows,
    tiny_gpt,
    tiny_mlp,
    tokens,
    uncompiled_step,
    weights,
)

from graph import Builder, GraphError, Node, Parameter, nn, ops, optim, scan

X, Y = tokens(0).values()
BAD_BATCHES = [
    ({"x": X}, "'y' is missing"),
    ({"x": X, "y": Y, "z": Y}, "no input named 'z'"),
    ({"x": X + 19, "y": Y}, rf"tokens.* {X[0, 0] + 19} is out of range.* 19"),
    ({"x": X, "y": -1 - 0 * Y}, r"cross_entropy.* -1 is out of range.* 19"),
    ({"x": X / 2, "y": Y}, "tokens.*float"),
    ({"x": X, "y": Y[:2]}, r"cross_entropy.*\(2, 9\)"),
    (tokens(0, time=13), "places.* 12 is out of range"),
    ({"x": X.astype(complex), "y": Y}, "'x' has dtype complex"),
    ({"x": [[1, 2], [3]], "y": Y}, "'x'.*cannot be read"),
    ({"x": None, "y": Y}, "'x' has dtype object"),
    ({"x": X.astype("uint64") + 2**63, "y": Y}, "does not fit int64"),
    ({"x": np.ma.masked_less(X, 5), "y": Y}, "masked"),
    ({"x": X.reshape((1,) * 7 + X.shape), "y": Y}, "9 axes"),
]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("batch", "message"), BAD_BATCHES)
def test_a_bad_batch(batch, message, compiled):
    results = []
    for fails in (False, True):
        g = tiny_gpt(dropout=0.1)
        opt = optim.AdamW(g.parameters())
        step = g.compile(opt) if compiled else uncompiled_step(g, opt)
        step(**tokens(1))
        if fails:
            with pytest.raises(GraphError, match=message):
                step(**batch)
            assert_clean(g.arena)
        results.append([step(**tokens(2)), *weights(g)])
    assert_same_bits(*results)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("method", "body", "message"),
    [
        ("backward", lambda self, grad, x: (grad, grad), "2 gradients for 1 inputs"),
        ("backward", lambda self, grad, x: (grad[0],), r"shape \(7,\).*\(4, 7\)"),
        ("backward", lambda self, grad, x: ("text",), "gradient for input 0 has dtype"),
        ("backward", Node.backward, "defines no backward"),
        ("forward", lambda self, x: None, "must return one array"),
        ("forward", lambda self, x: self.empty((-1, 2)), "negative size"),
        ("forward", lambda self, x: self.empty((2**40, 2**40)), "past the limit"),
    ],
)
def test_a_faulty_custom_node(method, body, message, compiled):
    g = tiny_mlp(type("Faulty", (Cube,), {method: body}))
    opt, before = optim.SGD(g.parameters()), weights(g)
    with pytest.raises(GraphError, match=f"Faulty.*{message}"):
        (g.compile(opt) if compiled else uncompiled_step(g, opt))(**rows(0))
    assert_clean(g.arena)
    assert_same_bits(weights(g), before)
    assert all(p.grad is None for p in g.parameters())


def test_a_node_cannot_write_to_its_input():
    g = tiny_mlp(type("Writes", (Cube,), {"forward": lambda self, x: x.fill(0)}))
    with pytest.raises(ValueError, match="read-only"):
        g.forward(**rows(0))


def test_backward_needs_exactly_one_forward():
    g = tiny_mlp()
    for _ in range(2):
        with pytest.raises(GraphError, match="needs a forward"):
            g.backward()
        g.forward(**rows(0))
        g.backward()


@pytest.mark.parametrize(("seed", "message"), [(None, "scalar"), (np.ones(2), r"\(2,\).*\(3,\)")])
def test_a_missing_or_misshapen_seed(seed, message):
    b = builder()
    g = b.build(ops.exp(b.input("x", requires_grad=True)))
    g.forward(np.ones(3))
    with pytest.raises(GraphError, match=message):
        g.backward(seed)
    assert_clean(g.arena)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda x: x.reshape(4, -1), r"reshape.*\(2, 3\).*\(4, -1\)"),
        (lambda x: x.reshape(-2, -3), "reshape"),
        (lambda x: x.reshape(x.shape[0] / 2, 6), "reshape.*whole number"),
        (lambda x: x.reshape(x.shape[2]), "axis 2 is out of range"),
        (lambda x: x + np.ones(4), r"add.*\(2, 3\) and \(4,\)"),
        (lambda x: x[2], "slice.*index 2"),
        (lambda x: x[0, 0, 0], "slice.*too many"),
        (lambda x: x[::0], "step"),
        (lambda x: x[0.5], "cannot index with float"),
        (lambda x: x.transpose(0, 0), "permutation"),
        (lambda x: ops.broadcast_to(x, (2**62, 2, 3)), "broadcast_to.*limit"),
        (lambda x: ops.arange(2**62) + x[0, 0], "arange.*limit"),
        (lambda x: x * (1 // (x.shape[0] - 2)), "zero"),
        (lambda x: x if x > 0 else -x, "truth value"),
        (lambda x: tuple(x.shape), r"x\.shape\[i\]"),
    ],
)
def test_bad_shapes_and_sizes(make, message):
    b = builder()
    with pytest.raises(GraphError, match=message):
        b.build(make(b.input("x"))).forward(np.ones((2, 3)))
    assert_clean(b.arena)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, p: Builder(engine="gpu"), "no engine 'gpu'"),
        (lambda b, p: Builder(seed=-1), "seed"),
        (lambda b, p: [b.input("x"), b.input("x")], "already an input"),
        (lambda b, p: b.input("x", "int32", requires_grad=True), "only floats"),
        (lambda b, p: b.build(b.input("x", "int64")).forward([0.5]), "must be int64.*0.5"),
        (lambda b, p: b.build(b.input("x")).forward(1, 2), "2 inputs were given"),
        (lambda b, p: b.build(b.input("x")).forward(1, x=2), "given twice"),
        (lambda b, p: b.build(), "at least one output"),
        (lambda b, p: b.add(Cube, p), "instance"),
        (lambda b, p: [b.add(node, p) for node in [Cube()] * 2], "already added"),
        (lambda b, p: setattr(p, "data", np.ones(3)), r"'p' has shape \(3,\), not \(2,\)"),
        (lambda b, p: nn.Linear(-1, 2), "negative size"),
        (lambda b, p: optim.SGD([]), "at least one"),
        (lambda b, p: optim.SGD([p, p]), "only once"),
        (lambda b, p: optim.SGD([p], nesterov=True), "momentum"),
        (lambda b, p: optim.AdamW([p], lr=float("nan")), "lr"),
        (lambda b, p: optim.AdamW([p], betas=(0.9, 1)), "beta2"),
        (lambda b, p: optim.AdamW([p], no_decay=["q"]), "'q'"),
        (lambda b, p: b.build(p).compile(accumulate=2), "needs an optimizer"),
        (lambda b, p: b.build(p).compile(optim.SGD([Parameter([1])])), "none of this graph's"),
        (lambda b, p: b.build(p).compile(optim.SGD([p]))(), "scalar"),
        (lambda b, p: b.build(b.add(Node(), p)).compile()(), "Node.*infer"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(GraphError, match=message):
        call(builder(), Parameter(np.ones(2), "p"))


@pytest.mark.parametrize("compiled", [False, True])
def test_an_error_gives_the_line_that_made_its_node(compiled):
    def body(carry, row):
        return carry, nn.Linear(3, 3)(row)  # the second

    b = builder()
    total = b.input("x") + np.ones(2)  # the first
    g = b.build(scan(body, None, total)[1])
    lines = Path(__file__).read_text().splitlines()
    for x, comment in (np.ones(3), "# the first"), (np.ones((1, 2)), "# the second"):
        with pytest.raises(GraphError) as caught:
            (g.compile() if compiled else g.forward)(x)
        (place,) = str(caught.value).split("The node was made at ")[1:]
        file, line = place.rsplit(":", 1)
        assert file == __file__ and lines[int(line) - 1].endswith(comment)

    g = b.build(ops.embedding(b.input("ids"), np.eye(2)))
    run = g.compile() if compiled else g.forward
    for _ in range(3):  # walked, recorded and replayed
        with pytest.raises(GraphError, match=f"out of range.*\n.* made at {__file__}:"):
            run([2])
        run([1])


def test_a_step_and_its_profile_give_the_line_of_a_node_of_any_name():
    b = builder()
    picked = b.input("x")[b.input("i")]
    picked.name = "lookup: rows"
    step = b.build(picked).compile()
    for call in (step, step.profile):
        with pytest.raises(GraphError, match=r"(?s)^lookup: rows#.* made at .*test_errors\.py"):
            call(np.ones(3), np.array([5]))


def test_on_nonfinite_is_one_of_its_names():
    g = tiny_mlp()
    with pytest.raises(GraphError, match="on_nonfinite must be"):
        g.compile(optim.SGD(g.parameters()), on_nonfinite=np.ones(2))
