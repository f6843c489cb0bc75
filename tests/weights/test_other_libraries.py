"""Files as other libraries write them load here, and ours load there."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from support.files import metadata_of, write_raw
from support.models import assert_same_bits, builder, tiny_mlp, weights

import graph
from graph import GraphError, Parameter, nn, ops

pytestmark = pytest.mark.filterwarnings("error::UserWarning:graph")


def test_any_float_type_loads_by_name(path):
    values = np.array([1.5, -2.25])
    tensors = {
        "half": ("F16", values.astype("<f2")),
        "brain": ("BF16", np.array([0x3FC0, 0xC010], "<u2")),
        "double": ("F64", values),
    }
    write_raw(path, tensors, {"format": "pt"})
    params = [Parameter(np.zeros(2, "float32"), name) for name in reversed(tensors)]
    assert graph.load(path, builder().build(*params)) == {"format": "pt"}
    assert [p.data.tolist() for p in params] == [values.tolist()] * 3


@pytest.mark.parametrize("name", ["w", "wx", "wxy", "wxyz"])  # the data starts at each alignment
def test_unaligned_scalar_and_empty_tensors_load_and_save(path, name):
    tensors = {
        name: ("F32", np.arange(40, dtype="<f4")),
        "scalar": ("BF16", np.array(0x3FC0, "<u2")),
        "empty": ("F32", np.zeros((0, 3), "<f4")),
    }
    write_raw(path, tensors)
    for _ in range(2):
        params = [Parameter(np.ones(x.shape, "float32"), key) for key, (_, x) in tensors.items()]
        graph.load(path, g := builder().build(*params))
        assert [p.data.tolist() for p in params] == [list(range(40)), 1.5, []]
        graph.save(path, g)


@pytest.mark.parametrize("stored", ["F32", "F16", "BF16"])
def test_a_load_converts_a_tensor_at_a_time_and_lets_go_of_the_file(path, stored):
    params = [Parameter(np.ones(1 << 16, "float32"), f"w{i}") for i in range(16)]
    zeros = np.zeros(1 << 16, "f4" if stored == "F32" else "u2")
    write_raw(path, {p.name: (stored, zeros) for p in params})
    g = builder().build(*params)
    tracemalloc.start()
    graph.load(path, g)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * params[0].data.nbytes and not any(p.data.any() for p in params)
    assert str(path) not in Path("/proc/self/maps").read_text()


def test_a_count_of_batches_loads_in_any_type_and_is_not_needed(path):
    b, norm = builder(), nn.BatchNorm1d(2, name="bn")
    state = {f"bn.{key}": it + 2 for key, it in norm.state_dict().items()}
    safetensors.numpy.save_file({key: np.array(it, "float16") for key, it in state.items()}, path)
    x, vectors = b.input("x"), (norm.running_mean, norm.running_var, norm.weight, norm.bias)
    assert graph.load(path, b.build(ops.batch_norm(x, *vectors))).unexpected == []
    graph.load(path, b.build(norm(x)))
    assert norm.num_batches_tracked.data == 2


def sharded(folder, index="model.safetensors.index.json"):
    state = {p.name: p.data + 1 for p in tiny_mlp().parameters()}
    places = {key: f"model-{key[0]}.safetensors" for key in state}
    for name in {*places.values()}:
        own = {key: it for key, it in state.items() if places[key] == name}
        safetensors.numpy.save_file(own, folder / name, {"format": "pt"})
    document = {"metadata": {"total_size": 264}, "weight_map": places}
    (folder / index).write_text(json.dumps(document))
    return folder / index, document, [*state.values()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_shards_load_from_their_index_or_their_folder(tmp_path, encoding):
    index, document, expected = sharded(tmp_path)
    index.write_text(json.dumps(document, indent=1), encoding, newline="\r\n")
    for given in index, tmp_path, str(tmp_path):
        g = tiny_mlp()
        assert graph.load(given, g) == {"format": "pt", "total_size": 264}
        assert_same_bits(weights(g), expected)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("absent.safetensors", "the shard 'absent.safetensors': there is no such file"),
        ("model-f.safetensors", "puts 'second.bias' in 'model-f.safetensors', which lacks it"),
        ("../model-s.safetensors", "outside the folder"),
        ("model.safetensors.index.json", "the shard 'model.*json': it is truncated"),
        (None, '"weight_map" must give a file'),
    ],
)
def test_a_bad_index_names_the_cause_and_changes_nothing(tmp_path, shard, message):
    index, document, _ = sharded(tmp_path)
    document["weight_map"]["second.bias"] = shard
    index.write_text(json.dumps(document))
    with pytest.raises(GraphError, match=message):
        graph.load(tmp_path, g := tiny_mlp())
    assert_same_bits(weights(g), weights(tiny_mlp()))


def test_a_folder_needs_one_obvious_file(tmp_path):
    with pytest.raises(GraphError, match=r"has no .safetensors file"):
        graph.load(tmp_path, g := tiny_mlp())
    graph.save(tmp_path / "a.safetensors", g, metadata="a")
    assert graph.load(tmp_path, g) == "a"
    graph.save(tmp_path / "b.safetensors", g)
    with pytest.raises(GraphError, match=r"has a.safetensors and b.safetensors: name one"):
        graph.load(tmp_path, g)
    graph.save(tmp_path / "model.safetensors", g, metadata="model")
    assert graph.load(tmp_path, g) == "model"


def tied_model(library, ones):
    """The same model in `torch.nn` and in `graph.nn`. Its head sorts before its table."""

    class Tied(library.Module):
        def __init__(self):
            super().__init__()
            self.wte, self.norm = library.Embedding(5, 3), library.BatchNorm1d(3)
            self.head = library.Linear(3, 5, bias=False)
            self.head.weight = self.wte.weight
            self.register_buffer("scale", ones(3), persistent=False)

        def forward(self, ids):
            return self.head(self.norm(self.wte(ids)) * self.scale)

    return Tied()


def graph_of(model):
    b = builder()
    return b.build(model(b.input("ids")))


def assert_same_state(ours, theirs):
    for key, t in theirs.state_dict().items():
        assert_same_bits(ours.state_dict()[key], t.numpy())


def test_a_tied_table_loads_under_the_alias_that_the_file_records(tmp_path, path):
    torch, hub = map(pytest.importorskip, ("torch", "huggingface_hub"))
    theirs = tied_model(torch.nn, torch.ones)
    pytest.importorskip("safetensors.torch").save_model(theirs, path)
    (folder := tmp_path / "shards").mkdir()
    hub.save_torch_model(theirs, folder, max_shard_size=64)
    assert metadata_of(path) == {"wte.weight": "head.weight"} and len([*folder.iterdir()]) > 2
    for given in path, folder:
        graph.load(given, graph_of(ours := tied_model(nn, np.ones)))
        assert_same_state(ours, theirs)
        table = Parameter(np.zeros((5, 3), "float32"), "wte.weight")
        result = graph.load(given, builder().build(table), strict=False)
        assert_same_bits(table.data, ours.wte.weight.data)
        assert all(key.startswith("norm.") for key in result.unexpected)


@pytest.mark.parametrize("reader", ["safetensors.torch", "huggingface_hub", "accelerate"])
def test_a_file_with_no_optimizer_loads_strictly_there(path, reader):
    torch, library = map(pytest.importorskip, ("torch", reader))
    g = graph_of(ours := tied_model(nn, np.ones))
    g.forward([0, 1, 2])
    graph.save(path, g)
    theirs = tied_model(torch.nn, torch.ones)
    if reader == "safetensors.torch":
        library.load_model(theirs, path, strict=True)
    else:
        load = getattr(library, "load_torch_model", None) or library.load_checkpoint_in_model
        load(theirs, str(path))
    assert_same_state(ours, theirs)
    assert safetensors.numpy.load_file(path).keys() == theirs.state_dict().keys() - {"head.weight"}
