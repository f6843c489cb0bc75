"""Uncompiled calls on the CUDA engine replay once they are warm, with the walker's results."""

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
)

from graph import Parameter, ops, optim
from graph.engines.errors import BadIndexError

pytestmark = pytest.mark.usefixtures("gpu")

WARM = 3  # calls, after which a shape has a plan


def train_step(g, opt, batch, **options):
    """The loss, the saves that stand after forward, the gradients, and the new parameters."""
    opt.zero_grad()
    loss = g.forward(**batch, **options)
    saves = sorted((it.node, it.nbytes + it.shared_bytes) for it in g.report().nodes)
    g.arena.reset(retain=True)
    g.backward()
    grads = [p.grad_state.read() for p in g.parameters()]
    opt.step()
    assert_clean(g.arena)
    return saves, [loss, grads, [p.state.read() for p in g.parameters()]]


def warm_pair(make, batch_of, monkeypatch):
    """Two equal trainers. The first can then only replay, and the second always walks."""
    replayed, walked = [
        (g, optim.AdamW(g.parameters(), lr=1e-2, max_grad_norm=1.0)) for g in (make(), make())
    ]

    def compare(turn):
        saves, arrays = train_step(*replayed, batch_of(turn))
        walked_saves, walked_arrays = train_step(*walked, batch_of(turn), parallel=True)
        assert saves == walked_saves
        assert_same_bits(arrays, walked_arrays)

    for turn in range(WARM):
        compare(turn)
    for name in ("forward", "backward"):
        monkeypatch.setattr(replayed[0]._walker, name, lambda *_: pytest.fail("it walked"))
    return replayed, compare


def test_a_warm_gpt_has_the_bits_and_the_pins_of_the_walker(monkeypatch):
    _, compare = warm_pair(lambda: tiny_gpt("cuda", layers=1, dropout=0.1), tokens, monkeypatch)
    compare(WARM)


def test_a_warm_custom_node_has_them_too(monkeypatch, computing_nodes):
    with computing_nodes():
        _, compare = warm_pair(lambda: tiny_mlp(Cube, "cuda"), rows, monkeypatch)
        compare(WARM)


@pytest.mark.parametrize(("name", "node"), [("x", "tokens.embedding"), ("y", "cross_entropy")])
def test_a_bad_index_in_a_warm_call_names_its_node_and_changes_nothing(monkeypatch, name, node):
    (g, _), compare = warm_pair(
        lambda: tiny_gpt("cuda", layers=1, dropout=0.1), tokens, monkeypatch
    )
    bad = tokens(0)
    bad[name][1, 2] = 19
    with pytest.raises(BadIndexError, match=rf"^{node}#\d+: \w+ 19 is out of range"):
        g.forward(**bad)
    assert_clean(g.arena)
    compare(WARM)


def test_a_warm_call_takes_device_arrays_in_any_layout():
    b, x = builder("cuda"), np.arange(6, dtype="float32").reshape(2, 3)
    g = b.build(ops.multiply(b.input("x", requires_grad=True), Parameter(np.float32(2))))
    memory = g.engine.memory
    given = memory.view(memory.upload(x).swapped())
    for _ in range(WARM + 1):
        assert_same_bits(g.forward(given), 2 * x.T)
        assert_same_bits(g.backward(given)["x"], 2 * x.T)


def test_a_warm_optimizer_follows_parameters_that_move_between_devices():
    w = Parameter(np.zeros(3, "float32"))
    graphs = [b.build(ops.sum(b.input("x") * w)) for b in (builder("native"), builder("cuda"))]
    opt = optim.SGD([w], lr=1.0)
    for turn in range(4 * WARM):
        uncompiled_step(graphs[turn // WARM % 2], opt)(x=np.float32([1, 2, 3]))
        assert w.state.read().tolist() == [-(turn + 1) * x for x in (1, 2, 3)]
