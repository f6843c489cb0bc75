"""Updates of only the rows that were looked up: by plain SGD, and by SparseAdam."""

import copy

import numpy as np
import pytest
from support.early import updates_early
from support.models import assert_same_bits, builder
from support.optimizers import everything
from support.tables import PADDING, ROWS, first_table, is_sparse, lookups, table_model, trained
from support.ways import builder_for, step_of

import graph
from graph import GraphError, Parameter, nn, ops, optim

BOTH = pytest.mark.parametrize("kind", [optim.SGD, optim.SparseAdam])


@BOTH
@pytest.mark.parametrize(
    ("engine", "dtype", "limit"),
    [
        ("native", "float32", None),
        ("native", "float64", 0.5),
        ("native", "bfloat16", 0.5),
        ("checked", "float32", None),
        ("numpy", "float32", None),
        ("numpy", "float32", 0.5),
        ("primitive", "float32", None),
    ],
)
def test_a_compiled_step_has_the_bits_of_the_dense_update(kind, engine, dtype, limit):
    (step, found), (_, expected) = (
        trained(kind, way, builder_for(engine), dtype=dtype, max_grad_norm=limit)
        for way in ("compiled", "replayed")
    )
    assert_same_bits(found, expected)
    # The checker looks at whole gradients, and so does the norm of another engine.
    assert is_sparse(step) or engine == "checked" or (engine != "native" and limit)


def test_the_norm_has_the_bits_of_dense_gradients_among_other_parameters():
    def norms(momentum):
        b, rng = builder(), np.random.default_rng(0)
        params = [Parameter(rng.normal(size=shape)) for shape in [37, (ROWS, 37), (3000, 1), 1]]
        before, table, narrow, after = params
        ids = b.input("a")
        rows = ops.embedding(ids, table) * before + ops.embedding(ids, narrow)
        g = b.build(ops.sin(rows * after).sum())
        step = g.compile(optim.SGD(params, 0.0, momentum), on_nonfinite="raise")
        found = [(step(lookups(call)["a"]), step.grad_norm)[1] for call in range(8)]
        return found, is_sparse(step)

    (found, sparse), (expected, with_momentum) = norms(0.0), norms(0.9)
    assert found == expected and sparse and not with_momentum


@BOTH
@pytest.mark.parametrize("ids", [[], [7], [7, 7, 7]])
def test_a_few_ids_in_a_checkpoint(kind, ids):
    def after(way):
        b, table = builder(), Parameter(first_table())
        rows = graph.checkpoint(lambda x: ops.sin(ops.embedding(x // 2, table)), b.input("a"))
        step = step_of(b.build(rows.sum()), opt := kind([table]), way)
        for _ in range(2):
            step(np.array(ids, "int64"))
        return everything(opt)

    assert_same_bits(after("compiled"), after("walked"))


@BOTH
def test_other_parameters_are_still_updated_during_backward(kind):
    b, table = builder(), Parameter(np.ones((100, 256), "float32"))
    layers = nn.Sequential(*[nn.Linear(256, 256) for _ in range(4)])
    g = b.build(layers(ops.embedding(b.input("a"), table)).sum())
    step = g.compile([kind([table]), optim.SGD(layers.parameters())])
    step([1, 2, 1])
    assert updates_early(step) and "sort" in [it.kernel for it in step.plan.trace.instructions]


@pytest.mark.parametrize("option", [{"weight_decay": 0.1}, {"momentum": 0.9}, {"maximize": True}])
def test_an_option_that_moves_every_row_takes_effect_at_once(option):
    (g, opt), (other, dense) = table_model(optim.SGD), table_model(optim.SGD)
    step, by_hand = g.compile(opt), step_of(other, dense, "replayed")
    plain = {name: opt.param_groups[0][name] for name in option}
    for call, options in enumerate([plain, option, plain]):
        for each, run in (opt, step), (dense, by_hand):
            each.param_groups[0].update(options)
            run(**lookups(call))
        assert_same_bits(everything(opt), everything(dense))
        assert is_sparse(step) == (options is plain)


def test_a_table_with_another_use_is_dense_for_sgd_and_refused_by_sparse_adam():
    b, table = builder(), Parameter(first_table(), "table")
    g = b.build(ops.embedding(b.input("a"), table).sum() + table.sum())
    g.compile(optim.SGD([table], 1.0))([5])
    np.testing.assert_array_equal(table.data, first_table() - (1 + (np.arange(ROWS) == 5)[:, None]))
    opt = optim.SparseAdam([table])
    before = everything(opt)
    for _ in range(3):
        g.forward([5])
        for fails in g.backward, lambda: g.compile(opt)([5]):
            with pytest.raises(GraphError, match="'table' has a dense gradient"):
                fails()
    assert_same_bits(everything(opt), before)


@BOTH
def test_bad_ids_and_gradients_change_nothing(kind):
    g, opt = table_model(kind)
    step = g.compile(opt, on_nonfinite="raise")
    step(**lookups(0))
    before = everything(opt)
    for bad, message in [
        ({"b": np.array([0, 1, 2, ROWS, 4, -1])}, f"id {ROWS} is out of range"),
        ({"scale": np.full((4, 5, 1), np.nan)}, "not finite"),
    ]:
        with pytest.raises(GraphError, match=message):
            step(**lookups(1) | bad)
        assert_same_bits(everything(opt), before)
    assert is_sparse(step)


def test_a_norm_of_nan_that_is_ignored_reaches_every_row():
    g, opt = table_model(optim.SGD, max_grad_norm=1.0)
    g.compile(opt, on_nonfinite="ignore")(**lookups(0) | {"scale": np.full((4, 5, 1), np.nan)})
    assert np.isnan(opt.params[0].data).all()


@pytest.mark.parametrize("way", ["walked", "compiled", "numpy", "primitive"])
def test_sparse_adam_follows_pytorch(way):
    torch = pytest.importorskip("torch")
    options = {"betas": (0.8, 0.9), "eps": 1e-3, "maximize": way == "walked"}
    table = torch.tensor(first_table(), requires_grad=True)
    theirs = torch.optim.SparseAdam([table], 0.1, **options)
    for call in range(4):
        a, b, scale = map(torch.tensor, lookups(call).values())
        first = torch.nn.functional.embedding(a, table, PADDING, sparse=True)
        second = torch.nn.functional.embedding(b, table, sparse=True)
        theirs.zero_grad()
        ((first.tanh() * scale).sum() + second.square().mean()).backward()
        theirs.step()
    expected = [table.detach(), *map(theirs.state[table].get, ("exp_avg", "exp_avg_sq", "step"))]
    found = trained(optim.SparseAdam, way, dtype="float64", **options)[1]
    for ours, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, wanted, 1e-11, 1e-14)


@pytest.mark.parametrize("weighted", [False, True])
def test_sparse_adam_moves_the_rows_of_all_waiting_calls_in_a_copy_and_from_a_file(
    weighted, tmp_path
):
    (g, opt), (other, by_hand) = table_model(optim.SparseAdam), table_model(optim.SparseAdam)
    step = g.compile(opt, accumulate=2, weight=ops.ones(()) if weighted else None)
    for call in range(6):
        other.forward(**lookups(call))
        other.backward(0.5)
        if call == 2:
            graph.save(tmp_path / "by hand", other, by_hand)
            other, by_hand = table_model(optim.SparseAdam)
            graph.load(tmp_path / "by hand", other, by_hand)
        if call % 2:
            by_hand.step()
            by_hand.zero_grad(set_to_none=False)
        step(**lookups(call))
        if call == 2:
            step = copy.deepcopy(step)
    assert_same_bits(everything(step.optimizer), everything(by_hand))


def test_sparse_adam_serves_a_graph_that_ran_before_it_was_made():
    g, first = table_model(optim.SGD)
    for _ in range(3):
        g.forward(**lookups(0))
        g.backward()
    opt = optim.SparseAdam(first.params, 0.1)
    step = step_of(g, opt, "replayed")
    for call in range(4):
        step(**lookups(call))
    assert_same_bits(everything(opt), trained(optim.SparseAdam, "compiled")[1])
    optim.Adam(opt.params)
    with pytest.raises(GraphError, match="given to another optimizer after this SparseAdam"):
        step(**lookups(0))


@pytest.mark.parametrize("options", [{"eps": 0}, {"betas": (0.9, 1)}, {"lr": -1}])
def test_sparse_adam_checks_its_options(options):
    with pytest.raises(GraphError, match=next(iter(options))[:4]):
        optim.SparseAdam([Parameter(np.ones((2, 2)))], **options)
