"""A resumed run is the same run."""

import numpy as np
import pytest
from support.files import rewrite
from support.models import (
    assert_same_bits,
    builder,
    rows,
    tiny_gpt,
    tiny_mlp,
    tokens,
    uncompiled_step,
    weights,
)
from support.nonfinite import poisoned, stateful
from support.optimizers import COMPILED, Factored, Lion, everything

import graph
from graph import GraphError, Parameter, ops, optim

pytestmark = pytest.mark.filterwarnings("error")
OPTIMIZERS = {
    "adamw": lambda g: optim.AdamW(g.parameters(), max_grad_norm=1.0),
    "sgd": lambda g: optim.SGD(g.parameters(), momentum=0.9, dampening=0.5),
    "groups": lambda g: optim.AdamW(
        [{"params": g.parameters()[:5], "amsgrad": True}, {"params": g.parameters()[5:]}],
        betas=(0.5, 0.5),
    ),
    "own": lambda g: Factored(g.parameters(), max_grad_norm=1.0),
}


def step_of(g, opt, compiled):
    return g.compile(opt) if compiled else uncompiled_step(g, opt)


@COMPILED
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_it_has_the_bits_of_one_that_never_stopped(path, kind, compiled):
    def start():
        g = tiny_gpt(dropout=0.2)
        return g, (opt := OPTIMIZERS[kind](g)), step_of(g, opt, compiled)

    g, opt, step = start()
    for i, group in enumerate(opt.param_groups):
        group["lr"] = 0.02 / (1 + i)
    for i in range(3):
        step(**tokens(i))
    graph.save(path, g, opt, {"step": np.int64(3), "note": "é"})
    expected = [*(step(**tokens(i)) for i in range(3, 6)), *weights(g)]

    g, opt, step = start()
    step(**tokens(9))
    assert graph.load(path, g, opt) == {"step": 3, "note": "é"}
    assert_same_bits([*(step(**tokens(i)) for i in range(3, 6)), *weights(g)], expected)


@COMPILED
def test_every_option_returns_to_the_group_that_holds_its_parameters(path, compiled):
    g = tiny_mlp()
    first, second = g.parameters()[:2], g.parameters()[2:]
    groups = [{"params": first, "amsgrad": True, "lr": 0.1}, {"params": second, "eps": 0.01}]
    opt = optim.AdamW(
        groups, 0.2, (0.5, 0.6), weight_decay=0.5, max_grad_norm=0.1, no_decay=first[1]
    )
    step = step_of(g, opt, compiled)
    step(**rows(0))
    graph.save(path, g, opt)
    expected = [step(**rows(1)), step(**rows(2)), *weights(g)]

    g = tiny_mlp()
    opt = optim.AdamW([{"params": p} for p in g.parameters()[::-1]])
    step = step_of(g, opt, compiled)
    step(**rows(9))
    graph.load(path, g, opt)
    assert (opt.betas, opt.weight_decay, opt.max_grad_norm) == ((0.5, 0.6), 0.5, 0.1)
    assert [group["lr"] for group in opt.param_groups] == [0.2, 0.2, 0.1, 0.1]
    # The norm is summed in the optimizer's order.
    for ours, wanted in zip([step(**rows(1)), step(**rows(2)), *weights(g)], expected):
        np.testing.assert_allclose(ours, wanted, 1e-6)


def test_a_group_that_was_several_with_other_options_is_refused(path):
    g = tiny_mlp()
    groups = [{"params": g.parameters()[:2], "lr": 0.5}, {"params": g.parameters()[2:]}]
    graph.save(path, g, optim.SGD(groups, momentum=0.5))
    opt = optim.SGD(g.parameters(), 0.25)
    with pytest.raises(GraphError, match="group 0 were saved with different values of 'lr'"):
        graph.load(path, g, opt)
    assert opt.momentum == 0
    with pytest.warns(UserWarning, match="values of 'lr', so the optimizer keeps its own"):
        graph.load(path, g, opt, strict=False)
    assert (opt.lr, opt.momentum) == (0.25, 0.5)


def test_options_of_any_plain_type_return_and_others_warn(path):
    g, own = tiny_mlp(), {"table": {"a": (1, None)}, "names": ["x"], "top": np.inf, "fn": abs}
    opt = optim.SGD([{"params": g.parameters(), "scale": np.float32([[1, 2]]), **own}])
    graph.save(path, g, opt)
    graph.load(path, g, fresh := optim.SGD([{"params": g.parameters(), "fn": abs}]))
    assert {name: fresh.param_groups[0][name] for name in own} == own
    assert_same_bits(fresh.scale, opt.scale)
    opt.fn = max
    with pytest.warns(UserWarning, match="'fn' is not saved"):
        graph.save(path, g, opt)


def test_several_optimizers_resume_in_any_order(path):
    def start():
        g = tiny_mlp()
        opts = [Lion(g.parameters()[::2], 0.1), optim.AdamW(g.parameters()[1::2])]
        return g, opts, g.compile(opts)

    def go_on():
        return [*(step(**rows(i)) for i in range(1, 4)), *everything(opts)]

    g, opts, step = start()
    opts[1].param_groups[0].update(amsgrad=True, betas=(0.5, 0.6))
    step(**rows(0))
    graph.save(path, g, opts)
    expected = go_on()
    for fresh in False, True:
        g, opts, step = start() if fresh else (g, opts, step)
        opts[0].beta = 0.1
        step(**rows(9))
        graph.load(path, g, opts[::-1])
        assert_same_bits(go_on(), expected)
    with pytest.raises(GraphError, match="the state of Lion and adamw, not of Lion"):
        graph.load(path, g, Lion(g.parameters()))
    with pytest.raises(GraphError, match=r"the optimizer lacks 'pinarena/optimizer/first.bias"):
        graph.load(path, g, opts[0])
    with pytest.raises(GraphError, match="in two"):
        graph.save(path, g, [*opts, Lion(g.parameters())])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"exp_avg": None}, "file lacks 'pinarena/optimizer/first.bias/exp_avg'"),
        ({"other": np.ones(1)}, "optimizer lacks 'pinarena/optimizer/first.bias/other'"),
        ({"exp_avg": np.ones(2)}, r"exp_avg' has shape \(2,\), not \(7,\)"),
        ({"step": np.ones(())}, "step' is stored as F64"),
        ({"step": np.array(-1)}, "step' counts updates, but is -1"),
    ],
)
def test_state_that_does_not_fit_changes_no_option_and_no_state(path, arrays, message):
    g = tiny_mlp()
    graph.save(path, g, optim.Adam(g.parameters(), 0.5, max_grad_norm=1))
    g.compile(opt := optim.Adam(g.parameters(), amsgrad=True))(**rows(0))
    before, options = everything(opt), dict(opt.param_groups[0])
    rewrite(path, {f"pinarena/optimizer/first.bias/{key}": it for key, it in arrays.items()})
    with pytest.raises(GraphError, match=message):
        graph.load(path, g, opt)
    assert_same_bits(everything(opt), before)
    assert dict(opt.param_groups[0]) == options and opt.max_grad_norm is None


def test_another_kind_of_optimizer_is_refused(path):
    g = tiny_mlp()
    graph.save(path, g, optim.AdamW(g.parameters()))
    with pytest.raises(GraphError, match="adamw, not of sgd"):
        graph.load(path, g, optim.SGD(g.parameters()))
    assert graph.load(path, g) == {}
    graph.save(path, g)
    with pytest.raises(GraphError, match="holds no optimizer state"):
        graph.load(path, g, optim.SGD(g.parameters()))


@pytest.mark.parametrize("compiled_first", [False, True])
@pytest.mark.parametrize("last", [rows(3), poisoned(3)], ids=["updates", "skips"])
def test_waiting_calls_and_counters_return(path, compiled_first, last):
    options = {"accumulate": 3, "on_nonfinite": "skip"}
    g, step, state = stateful("native", **options)
    for batch in poisoned(0), rows(1), rows(2), rows(4), rows(5):
        step(**batch)
    graph.save(path, g, step.optimizer)
    step(**last)
    expected = state()

    g, resumed, state = stateful("native", **options)
    opts = resumed.optimizer
    resumed = resumed if compiled_first else None
    graph.load(path, g, opts)
    resumed = resumed or g.compile(opts, **options)
    assert (resumed.accumulated, resumed.skipped) == (2, 1) and np.isnan(resumed.grad_norm)
    resumed(**last)
    assert_same_bits(state(), expected)
    assert resumed.skipped == step.skipped


def test_a_load_replaces_the_calls_that_wait_and_tells_of_any_that_no_step_takes(path):
    g = tiny_mlp()
    step = g.compile(opt := optim.SGD(g.parameters()), accumulate=3)
    graph.save(path, g, opt)
    step(**rows(0))
    graph.save(waiting := path.with_name("waiting"), g, opt)
    graph.load(path, g, opt)
    assert step.accumulated == 0
    del step
    graph.load(waiting, g, opt)
    with pytest.raises(GraphError, match="holds none of this graph's parameters"):
        tiny_mlp().compile(opt, accumulate=3)
    assert g.compile(opt, accumulate=3).accumulated == 1
    for other in g.compile(opt, accumulate=2), uncompiled_step(g, opt):
        other(**rows(0))
        graph.load(waiting, g, opt)
        with pytest.warns(RuntimeWarning, match="1 calls were waiting.*accumulate=3 and no weight"):
            other(**rows(0))
        other(**rows(0))


def test_gradients_are_saved_only_while_they_wait_for_an_update(path):
    def backward(g, seed):
        g.forward(**rows(seed))
        g.backward()

    g, twin = tiny_mlp(), tiny_mlp()
    opt, twin_opt = optim.SGD(g.parameters(), 0.5), optim.SGD(twin.parameters())
    for seed in range(3):  # walked, recorded and replayed
        opt.zero_grad()
        backward(g, seed)
        graph.save(path, g, opt)
        backward(twin, 9)
        graph.load(path, twin, twin_opt)
        for each, its in (g, opt), (twin, twin_opt):
            backward(each, 5)
            its.step()
        assert_same_bits(weights(twin), weights(g))
        graph.save(path, g, opt)
        graph.load(path, twin, twin_opt)
        assert [p.grad for p in twin.parameters()] == [None] * 4


def dropped(seed):
    return builder(seed=seed).build(ops.dropout(Parameter(np.ones(64), "w"), 0.5))


def test_weights_alone_leave_a_graph_its_own_seed(path):
    g = dropped(1)
    g.forward()
    graph.save(path, g, optim.SGD(g.parameters()))
    second = g.forward()
    same, other, resumed = dropped(1), dropped(2), dropped(2)
    graph.load(path, same)
    graph.load(path, other)
    graph.load(path, resumed, optim.SGD(resumed.parameters()))
    assert_same_bits([same.forward(), resumed.forward()], [second, second])
    assert_same_bits(other.forward(), dropped(2).forward())


def test_two_builds_of_one_builder_draw_the_same_masks_only_for_the_same_nodes():
    b, x = builder(), np.ones(64, "float32")
    first, second = ops.dropout(x), ops.dropout(x)
    masks = [b.build(it).forward() for it in (first, second, first)]
    assert (masks[0] != masks[1]).any()
    assert_same_bits([masks[2], b.build(second).compile()()], masks[:2])
    assert_same_bits(builder().build(second).forward(), masks[0])
