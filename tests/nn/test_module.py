"""Module and its containers: what they hold, and their state dicts."""

import copy
import pickle
import textwrap
from dataclasses import dataclass

import numpy as np
import pytest
from support.models import assert_same_bits, builder

from graph import GraphError, Parameter, nn, ops, optim
from graph.verify import gradcheck

X = np.random.default_rng(0).standard_normal((5, 2), "float32")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2, bias=False)])
        self.norm = nn.BatchNorm1d(2)
        self.gain = Parameter([1.0, 2.0])
        self.register_buffer("keep", np.array([True, True]))
        self.register_buffer("shift", [0.5, 0.25], persistent=False)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return ops.where(self.keep, self.norm(x) * self.gain, 0) + self.shift


def keys(named):
    return [key for key, _ in named]


def assert_state(m, expected):
    assert [*m.state_dict()] == [*expected]
    assert_same_bits([*m.state_dict().values()], [*expected.values()])


def test_members_are_found_in_plain_collections_and_without_init():
    class Careless(nn.Module):
        def __init__(self):
            self.blocks = []
            self.blocks.append(nn.Linear(1, 1, bias=False))
            self.heads = {"a": (None, nn.PReLU()), "words": ["a", "b"]}
            self.gains = [Parameter([1.0])]
            self.blocks.append(self.blocks)

    m = Careless()
    assert m.blocks[0].weight.name == "blocks.0.weight"
    assert keys(m.named_parameters()) == ["gains.0", "blocks.0.weight", "heads.a.1.weight"]
    assert not m.eval().heads["a"][1].training
    with pytest.raises(GraphError, match="extra is a set"):
        m.extra = {nn.ReLU()}


def test_a_list_that_only_gathers_members_adds_no_keys():
    m = Net()
    m.more = [nn.PReLU()]
    before = [*m.state_dict()]
    m.order, m.trained = [m.norm, m.layers[0]], m.parameters()
    assert [*m.state_dict()] == before and "more.0.weight" in before
    a, b = m.pair = nn.PReLU(), nn.PReLU()
    a.other, b.other = b, a
    assert a.weight in m.parameters() and b.weight in m.parameters()


def test_a_dataclass_can_be_a_module():
    @dataclass(frozen=True)
    class Scaled(nn.Module):
        inner: nn.Module

        def forward(self, x):
            return 2 * self.inner(x)

    m = Scaled(nn.Linear(2, 2))
    assert keys(nn.Sequential(m).named_parameters()) == ["0.inner.weight", "0.inner.bias"]
    assert not m.eval().training and not m.inner.training


def test_shared_parts_come_once_but_have_each_key_in_the_state_dict():
    layer = nn.Linear(2, 2, bias=False)
    m = nn.Sequential(layer, nn.Sequential(layer), nn.Linear(2, 2, bias=False))
    m[2].weight = layer.weight
    assert keys(m.named_parameters()) == ["0.weight"] and layer.weight.name in m.state_dict()
    assert keys(m.named_modules()) == ["", "0", "1", "2"]
    assert [*m.state_dict()] == ["0.weight", "1.0.weight", "2.weight"]
    visited = []
    assert m.apply(visited.append) is m and visited == [layer, m[1], m[2], m]

    assert m.load_state_dict({"2.weight": np.eye(2)}) == ([], [])
    with pytest.raises(GraphError, match=r"'0\.weight' and '2\.weight' are tied, but"):
        m.load_state_dict({"0.weight": np.ones((2, 2)), "2.weight": np.eye(2)})
    np.testing.assert_array_equal(layer.weight.data, np.eye(2))


def test_a_link_back_to_the_holder_is_not_followed():
    m = nn.Sequential(nn.Linear(1, 1, bias=False))
    m[0].owner = m
    assert [*m.state_dict()] == ["0.weight"] and m[0].weight.name == "0.weight"
    assert not m.eval()[0].training and "..." in repr(m)


def test_freezing_reaches_a_step_that_exists():
    m, b = Net(), builder()
    step = b.build((m(b.input("x")) ** 3).mean()).compile(optim.SGD(m.parameters(), 0.1))
    step(X)
    before = m.layers.requires_grad_(False).state_dict(), m.gain.data.copy()
    step(X)
    assert_state(m.layers, before[0])
    assert (m.gain.data != before[1]).all() and len(m.parameters()) == 6
    assert keys(m.named_parameters(recurse=False)) == ["gain"]
    assert not any(buffer.requires_grad for buffer in m.requires_grad_().buffers())


def test_a_loaded_state_reaches_graphs_and_steps_that_exist():
    m, other, b = Net(), Net(), builder()
    x = b.input("x")
    g = b.build(m(x))
    step = g.compile()
    for _ in range(3):
        g.forward(X), step(X)
    other.keep = np.array([True, False])
    state = other.state_dict()
    assert "shift" not in state and state["norm.num_batches_tracked"].dtype == np.int64
    m.load_state_dict(state)
    state["gain"] += 1  # neither module shares memory with the dict
    assert_state(m, other.state_dict())
    expected = b.build(other(x)).forward(X)
    assert_same_bits([g.forward(X), step(X)], [expected, expected])
    assert not expected[:, 1].std()


def test_any_arrays_load():
    torch, ml_dtypes = map(pytest.importorskip, ("torch", "ml_dtypes"))
    m, values = nn.PReLU(2), [1.5, -2.0]
    for given in (
        *(values, np.array(values, "float16"), np.array(values, ml_dtypes.bfloat16)),
        *(Parameter(values), torch.nn.Parameter(torch.tensor(values, dtype=torch.bfloat16))),
        torch.tensor([values, values], dtype=torch.float64, requires_grad=True).T[:, 0],
    ):
        m.weight.data = [0, 0]
        m.load_state_dict({"weight": given})
        assert m.weight.data.tolist() == values and m.weight.dtype == np.float32


def test_two_parameters_can_swap_their_values():
    m = nn.LayerNorm(2)
    m.load_state_dict({"weight": m.bias.data, "bias": m.weight.data})
    assert (m.weight.data == 0).all() and (m.bias.data == 1).all()


def test_a_dict_that_does_not_fit_has_every_cause_named_and_changes_nothing():
    m, state = Net(), Net().state_dict()
    before = m.state_dict()
    del state["gain"]
    state |= {"extra": 1, "norm.bias": np.ones(3), "keep": [2, 0], "norm.weight": ["a", "b"]}
    with pytest.raises(GraphError) as caught:
        m.load_state_dict(state)
    for cause in (
        *("Net.load_state_dict", "the dict lacks 'gain'", "the module lacks 'extra'"),
        *("'norm.bias' has shape (3,), not (2,)", "'keep' must be bool", "'norm.weight' has dtype"),
    ):
        assert cause in str(caught.value)
    with pytest.raises(GraphError, match=r"'norm\.bias' has shape"):
        m.load_state_dict(state, strict=False)
    with pytest.raises(GraphError, match="takes a dict of arrays by key, not a Net"):
        m.load_state_dict(m)
    assert_state(m, before)


def test_without_strict_the_unmatched_keys_are_returned():
    m = nn.BatchNorm1d(1)
    with pytest.raises(GraphError, match=r"nothing would load.*'module\.weight'.*'weight'"):
        m.load_state_dict({"module.weight": [3]}, strict=False)
    with pytest.warns(UserWarning, match="lacks 'bias', 'running_mean', 'running_var'"):
        unmatched = m.load_state_dict({"weight": [3], "other": [4]}, strict=False)
    assert unmatched.missing_keys == ["bias", "running_mean", "running_var"]
    assert unmatched.unexpected_keys == ["other"] and m.weight.data == 3


def test_a_buffer_stays_one():
    m = Net()
    m.register_buffer("late", None)
    m.late = np.arange(2)
    assert keys(m.named_buffers(recurse=False)) == ["keep", "shift", "late"]
    with pytest.raises(GraphError, match=r"'shift' is a buffer.*updates="):
        m.shift = m.shift + 1
    with pytest.raises(GraphError, match="'late' is int64, and only floats have gradients"):
        m.late.requires_grad = True
    with pytest.raises(GraphError, match="must be int64"):
        m.late = [0.5, 1]


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_a_model_of_its_own(copied):
    outer, b = nn.Sequential(Net()), builder()
    m = outer[0]
    m.layers[1].weight = m.layers[0].weight
    m.output = m(b.input("x"))
    g = b.build(m.output)
    m.norm.eval()
    twin = copied(m)
    assert_state(twin, m.state_dict())
    assert (m.gain.name, twin.gain.name) == ("0.gain", "gain")
    assert twin.layers[1].weight is twin.layers[0].weight is not m.layers[0].weight
    assert twin.training and not twin.norm.training and twin.keep.dtype == bool
    twin.train()
    g.forward(X)
    assert m.norm.num_batches_tracked.data == 0


def test_repr_shows_the_tree():
    m = nn.Sequential(nn.Linear(2, 3, False), nn.ModuleDict({"act": nn.LeakyReLU(0.2)}))
    expected = """\
        Sequential(
          (0): Linear(in_features=2, out_features=3, bias=False)
          (1): ModuleDict(
            (act): LeakyReLU(negative_slope=0.2, inplace=False)
          )
        )"""
    assert repr(m) == textwrap.dedent(expected)


@pytest.mark.parametrize("make", [nn.ModuleList, lambda modules: nn.Sequential(*modules)])
def test_an_ordered_container_is_like_a_list(make):
    a, b, c, d = (nn.PReLU() for _ in range(4))
    m = make([a]).append(b)
    m += [c]
    m.insert(0, d)
    assert [*m] == [d, a, b, c] and m[-1] is c and [*m[1:3]] == [a, b] and len(m + m) == 8
    del m[1]
    m[0] = a
    assert m.pop() is c and [*m] == [a, b] and b in m
    assert [p.name for p in m.parameters()] == [*m.state_dict()] == ["0.weight", "1.weight"]
    with pytest.raises(IndexError, match="index 2 is out of range for 2 modules"):
        m[2]
    with pytest.raises(GraphError, match="takes a Module here, not <function relu"):
        m.extend([c, ops.relu])
    assert [*m] == [a, b]


def test_a_module_dict_is_like_a_dict():
    a, b = nn.ReLU(), nn.Tanh()
    m = nn.ModuleDict([("name", a)])
    m["b"] = b
    assert m.items() == [("name", a), ("b", b)] and m.values() == [a, b] and m.b is b and "b" in m
    for key, cause in (("train", "has its own 'train'"), ("a.b", "no dot"), (1, "is text")):
        with pytest.raises(GraphError, match=cause):
            m.update({"fine": a, key: a})
    del m["b"]
    assert m.keys() == [*m] == ["name"] and len(m) == 1
    with pytest.raises(GraphError, match="ModuleDict defines no forward"):
        m(X)


def test_gradcheck_takes_a_model_with_buffers_of_any_dtype():
    m, b = Net(), builder()
    m.register_buffer("order", [1, 0])
    gradcheck(b.build(m(b.input("x"))[:, m.order]), x=X).require()
    assert m.norm.num_batches_tracked.data == 0
