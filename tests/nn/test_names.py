"""The names of a module's parameters, in files and in an optimizer's options."""

import numpy as np
import pytest
import safetensors.numpy
from support.models import assert_same_bits, builder, weights

import graph
from graph import GraphError, Parameter, nn, ops, optim

IMAGES = np.random.default_rng(0).standard_normal((3, 2, 2, 2), "float32")


def built(m):
    b = builder()
    return b.build(ops.mean(m(b.input("x")) ** 3))


def layers():
    return nn.Linear(2, 2), nn.BatchNorm2d(2), nn.Linear(2, 2)


def names(m):
    return [p.name for p in m.parameters()]


def stored(path):
    return {key for key in safetensors.numpy.load_file(path) if "pinarena/" not in key}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.safetensors"


def test_a_name_follows_the_place_unless_it_was_given():
    m = nn.Sequential(nn.PReLU(), nn.PReLU(name="own"), nn.Sequential(nn.PReLU()))
    m[0].extra = Parameter([1.0], "mine")
    assert names(m) == ["0.weight", "mine", "own.weight", "2.0.weight"]
    assert [*m.state_dict()] == ["0.weight", "0.extra", "1.weight", "2.0.weight"]
    m[2] = nn.ModuleDict({"base": m[2]})
    assert names(m[2:]) == ["2.base.0.weight"]
    assert names(m.pop()) == ["base.0.weight"]


def test_a_file_has_the_keys_of_the_state_dict_and_resumes(path):
    def run():
        m = nn.Sequential(*layers())
        g = built(m)
        opt = optim.AdamW(m.parameters())
        return m, g, opt, g.compile(opt)

    m, g, opt, step = run()
    step(IMAGES)
    keys = {*m.state_dict()}
    nn.Sequential(m, nn.Tanh())  # the graph keeps the names that it was built with
    graph.save(path, g, opt)
    assert stored(path) == keys
    twin, g, opt, resumed = run()
    graph.load(path, g, opt)
    assert_same_bits([resumed(IMAGES), resumed(IMAGES)], [step(IMAGES), step(IMAGES)])
    assert twin[1].num_batches_tracked.data == 3


@pytest.mark.parametrize("left_out", [None, "0.weight", "2.weight", "1.num_batches_tracked"])
def test_a_file_of_a_state_dict_loads_by_key(path, left_out):
    def tied():
        m = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm2d(2, name="own"), nn.Linear(2, 2))
        m[2].weight = m[0].weight
        return m

    source, m = tied(), tied()
    state = source.state_dict()
    safetensors.numpy.save_file({key: x for key, x in state.items() if key != left_out}, path)
    graph.load(path, built(m))
    assert_same_bits([*m.state_dict().values()], [*state.values()])

    safetensors.numpy.save_file(state | {"2.weight": state["2.weight"] + 1}, path)
    with pytest.raises(GraphError, match="are tied, but their values differ"):
        graph.load(path, built(m))


def test_buffers_of_any_dtype_are_saved(path):
    class Masked(nn.Module):
        def __init__(self, keep):
            self.register_buffer("keep", np.array(keep))
            self.register_buffer("count", np.array(keep, "int32"))

        def forward(self, x):
            return ops.where(self.keep, x, self.count)

    graph.save(path, built(Masked([True, False])))
    m = Masked([False, True])
    graph.load(path, built(m))
    assert m.keep.data.tolist() == [True, False] and m.count.data.tolist() == [1, 0]


class OldStyle(nn.Layer):
    """As release 0.1 had layers written."""

    def __init__(self, name=None):
        super().__init__(name, "float64")
        self.g = self._parameter("gain", np.ones(self._shape(2)))
        self.w = self._uniform("weight", (2, 2), 2, np.random.default_rng(0))
        self.first, self.norm, self.last = layers()

    def __call__(self, x):
        return self._named(self.last(self.norm(self.first(x))) @ self.w * self.g)


def test_a_layer_in_the_old_style_keeps_its_names():
    inner = ["weight", "bias"] * 3
    assert nn.Layer is nn.Module and OldStyle().g.dtype == np.float64
    assert [p.name for p in built(OldStyle()).parameters()] == ["gain", "weight", *inner]
    assert names(OldStyle("old")) == ["old.gain", "old.weight", *inner]
    assert names(nn.Sequential(OldStyle()))[:3] == ["0.g", "0.w", "0.first.weight"]


def test_a_file_from_before_the_layers_were_in_a_module_loads(path):
    first, norm, last = layers()
    old = built(lambda x: last(norm(first(x))))
    old.forward(IMAGES)
    graph.save(path, old)
    arrays = safetensors.numpy.load_file(path)
    del arrays["num_batches_tracked"]
    safetensors.numpy.save_file(arrays, path, {"pinarena": '{"format": 1, "metadata": {}}'})
    assert "weight#2" in stored(path)

    m = nn.Sequential(*layers())
    g = built(m)
    graph.load(path, g)
    norm.num_batches_tracked = 0
    assert_same_bits(weights(g), weights(old))


@pytest.mark.parametrize(
    ("no_decay", "spared"), [("bias", ["0.bias", "1.bias"]), (["2.weight"], ["2.weight"])]
)
def test_no_decay_takes_a_path_or_a_short_name(no_decay, spared):
    m = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2, name="own"))
    opt, before = optim.SGD(m.parameters(), 0.1, weight_decay=1, no_decay=no_decay), m.state_dict()
    for p in m.parameters():
        p.grad = np.zeros(p.shape)
    opt.step()
    assert [key for key, now in m.state_dict().items() if (now == before[key]).all()] == spared
