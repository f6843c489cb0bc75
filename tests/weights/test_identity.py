"""A weight returns to the parameter that it came from, or the load is refused."""

import numpy as np
import pytest
import safetensors.numpy
from support.models import assert_same_bits, builder, rows, tiny_cnn, tiny_mlp, weights

import graph
from graph import GraphError, nn, ops, optim

pytestmark = pytest.mark.filterwarnings("error")
X = np.random.default_rng(0).standard_normal((3, 2), "float32")
UNCLEAR = r"not clear which of its '\w+', '\w+#\d'.* is this graph's.*rename="


def chain(x, first, second):
    return second(ops.tanh(first(x)))


def side_by_side(x, first, second):
    return first(x) * ops.tanh(second(x))


def in_a_scan(x, first, second):
    return graph.scan(lambda carry, row: (carry, chain(row, first, second)), None, x)[1]


def built(use, swapped=False):
    b, layers = builder(), [nn.Linear(2, 2), nn.Linear(2, 2)]
    return b.build(use(b.input("x"), *layers[:: -1 if swapped else 1]))


@pytest.mark.parametrize("use", [chain, side_by_side, in_a_scan])
def test_layers_that_were_created_in_another_order_are_refused_until_paired(path, use):
    graph.save(path, g := built(use))
    graph.load(path, same := built(use))
    before = weights(other := built(use, swapped=True))
    with pytest.raises(GraphError, match=UNCLEAR):
        graph.load(path, other)
    assert_same_bits(weights(other), before)
    graph.load(path, other, rename=lambda key: key[:-2] if "#" in key else key + "#1")
    assert_same_bits([same.forward(X), other.forward(X)], [g.forward(X)] * 2)
    graph.load(path, other, rename={key: key for key in safetensors.numpy.load_file(path)})
    assert_same_bits(weights(other), weights(g))


def test_branches_that_were_written_in_another_order_are_refused(path):
    def towers(*names):
        b = builder()
        return b.build(sum(nn.Linear(2, 2)(b.input(name)) for name in names))

    graph.save(path, towers("x", "y"))
    graph.load(path, towers("images", "texts"))
    with pytest.raises(GraphError, match=UNCLEAR):
        graph.load(path, towers("y", "x"))


def mlp(x, outputs=2):
    return nn.Linear(4, outputs)(ops.tanh(nn.Linear(2, 4)(x)))


def actor_and_critic(critic_outputs=2):
    b = builder()
    return b.build(mlp(x := b.input("x")), mlp(x, critic_outputs))


def alone(outputs=2):
    b = builder()
    return b.build(mlp(b.input("x"), outputs))


@pytest.mark.parametrize("part", [0, 1])
def test_a_selected_part_gets_its_own_weights(path, part):
    graph.save(path, g := actor_and_critic())
    other = actor_and_critic()
    selected = other.select(other.outputs[part]).select(other.outputs[part])
    assert len(graph.load(path, selected, strict=False).unexpected) == 4
    assert_same_bits(selected.forward(X), g.forward(X)[part])

    graph.save(path, selected)
    for target in alone(), other.select(other.outputs[1 - part]):
        graph.load(path, target)
        assert_same_bits(target.forward(X), selected.forward(X))


def test_a_part_that_is_built_alone_loads_only_if_it_is_clear_which(path):
    graph.save(path, actor_and_critic())
    with pytest.raises(GraphError, match=UNCLEAR):
        graph.load(path, alone(), strict=False)

    graph.save(path, g := actor_and_critic(critic_outputs=1))
    graph.load(path, actor := alone(), strict=False)
    assert_same_bits(actor.forward(X), g.forward(X)[0])
    with pytest.raises(GraphError, match="not clear which"):
        graph.load(path, alone(outputs=1), strict=False)

    safetensors.numpy.save_file(safetensors.numpy.load_file(path), path)
    with pytest.warns(UserWarning, match="only their order of creation pairs them"):
        graph.load(path, alone(), strict=False)


def test_other_ops_inputs_and_more_layers_around_the_same_layers_do_not_matter(path):
    def deep(layers, name, between):
        x = (b := builder()).input(name)
        for _ in range(layers):
            x = between(nn.Linear(2, 2)(x))
        return b.build(x)

    graph.save(path, g := deep(3, "x", ops.dropout))
    graph.load(path, same := deep(3, "other", ops.relu))
    graph.load(path, fewer := deep(2, "other", ops.relu), strict=False)
    with pytest.warns(UserWarning, match="lacks 'weight#3', 'bias#3'"):
        graph.load(path, more := deep(4, "other", ops.relu), strict=False)
    for loaded in same, fewer, more:
        assert_same_bits(weights(loaded)[:4], weights(g)[:4])


def test_a_loose_load_says_what_it_did(path):
    def classifier(classes, extra):
        b = builder()
        hidden = nn.Linear(2, 2, name="body")(b.input("x"))
        hidden = nn.Linear(2, 2, name=extra)(hidden)
        g = b.build(nn.Linear(2, classes, name="head")(hidden).sum())
        return g, optim.AdamW(g.parameters())

    g, opt = classifier(3, "old")
    g.compile(opt)(X)
    graph.save(path, g, opt, {"epoch": 1})
    other, other_opt = classifier(5, "new")
    before = weights(other)
    with pytest.raises(GraphError, match=r"'head.weight' has shape \(3, 2\), not \(5, 2\)"):
        graph.load(path, other)
    with pytest.warns(UserWarning, match="'head.bias' has shape.*lacks 'new.weight', 'new.bias'"):
        result = graph.load(path, other, other_opt, strict=False)
    assert result == {"epoch": 1} and isinstance(result, dict)
    assert result.missing == ["new.weight", "new.bias", "head.weight", "head.bias"]
    assert result.unexpected == ["old.weight", "old.bias"]
    assert result.mismatched == {"head.weight": ((3, 2), (5, 2)), "head.bias": ((3,), (5,))}
    assert_same_bits(weights(other), weights(g)[:2] + before[2:])
    assert [own["step"].read() for own in other_opt.state.values()] == [1, 1, 0, 0, 0, 0]


def state_of(g, start=""):
    return {start + p.name: p.data + 1 for p in g.parameters()}


@pytest.mark.parametrize("start", ["module.", "_orig_mod.", "_orig_mod.module."])
def test_a_prefix_loads_nothing_until_it_is_named(path, start):
    safetensors.numpy.save_file(state := state_of(tiny_mlp(), start), path)
    message = rf"nothing would load.*'first.weight'.*'{start}first.bias'.*Try prefix='{start}'"
    for strict in True, False:
        with pytest.raises(GraphError, match=message):
            graph.load(path, tiny_mlp(), strict=strict)
    for options in (
        {"prefix": start},
        {"rename": lambda key: key.removeprefix(start)},
        {"rename": {start: ""}},
        {"rename": {start[:-1]: ""}},
        {"rename": {key: key.removeprefix(start) for key in state}},
    ):
        graph.load(path, g := tiny_mlp(), **options)
        assert_same_bits(weights(g), [*state.values()])


def test_rename_moves_modules_and_drops_keys(path):
    state = state_of(g := tiny_mlp())
    moved = {key.replace("first", "body.0"): it for key, it in state.items()}
    safetensors.numpy.save_file(moved | {"body.mask": X}, path)
    graph.load(path, g, rename={"body.0": "first", "body": None})
    assert_same_bits(weights(g), [*state.values()])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prefix": "model."}, "no key starts with the prefix 'model.': it has 'first.weight'"),
        ({"prefix": None}, "prefix must be text"),
        ({"rename": {"third": "first"}}, "rename lists 'third'"),
        ({"rename": {"second": "first"}}, "gives 'first.weight' to both"),
        ({"rename": len}, "rename must give text or None"),
        ({"rename": "first"}, "rename must be a dict or a function"),
    ],
)
def test_a_prefix_or_a_rename_that_cannot_take_effect_is_refused(path, options, message):
    graph.save(path, g := tiny_mlp())
    with pytest.raises(GraphError, match=message):
        graph.load(path, g, **options)


def test_the_optimizers_state_follows_a_renamed_parameter(path):
    g, other = tiny_mlp(), tiny_mlp()
    step = g.compile(opt := optim.AdamW(g.parameters(), 0.1), accumulate=2)
    for seed in range(3):
        step(**rows(seed))
    graph.save(path, g, opt)
    other.parameters()[0].name = "moved"
    resumed = other.compile(other_opt := optim.AdamW(other.parameters()), accumulate=2)
    graph.load(path, other, other_opt, rename={"first.weight": "moved"})
    step(**rows(3)), resumed(**rows(3))
    assert_same_bits(weights(other), weights(g))


def test_trainable_only_writes_what_training_changes_and_loads_strictly(path):
    def adapted():
        g = tiny_cnn()
        for p in g.parameters()[1:]:
            p.requires_grad = False
        return g, optim.SGD(g.parameters())

    g, opt = adapted()
    g.compile(opt)(x=np.arange(64.0).reshape(1, 4, 4, 4), y=[1])
    graph.save(path, g, trainable_only=True)
    keys = safetensors.numpy.load_file(path).keys()
    assert {key for key in keys if "running" not in key and "tracked" not in key} == {
        "conv0.weight"
    }
    graph.save(path, g, opt, trainable_only=True)
    other, other_opt = adapted()
    assert graph.load(path, other, other_opt).missing == []
    assert_same_bits(weights(other), weights(g))
    with pytest.raises(GraphError, match=r"the file lacks 'new.weight'"):
        graph.load(path, other.select(nn.Linear(1, 1, name="new")(other.outputs[0].reshape(1))))
