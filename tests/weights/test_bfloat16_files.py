"""Files keep bfloat16 as it is, both ways."""

import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from support.files import write_raw
from support.models import assert_same_bits, builder, tiny_gpt, tokens, weights
from support.ways import step_of

import graph
from graph import GraphError, Parameter, nn, optim

pytestmark = pytest.mark.filterwarnings("error")
EVERY_VALUE = np.arange(1 << 16, dtype="<u2")  # with each NaN and subnormal


def zeros(shape, name="w", dtype="bfloat16"):
    return Parameter(np.zeros(shape, dtype), name)


@pytest.mark.parametrize("name", ["w", "wx"])  # the data starts at an odd address too
def test_every_value_keeps_its_bits(path, name):
    write_raw(path, {name: ("BF16", EVERY_VALUE)})
    for _ in range(2):
        narrow, wide = zeros(1 << 16, name), zeros(1 << 16, name, "float32")
        graph.load(path, builder().build(wide))
        graph.load(path, g := builder().build(narrow))
        assert_same_bits(narrow.data.view("u2"), EVERY_VALUE)
        assert_same_bits(wide.data.view("u4"), EVERY_VALUE.astype("u4") << 16)
        graph.save(path, g)
    stored = safetensors.numpy.load_file(path)[name]
    assert (stored.dtype, stored.tobytes()) == ("bfloat16", EVERY_VALUE.tobytes())


def test_other_floats_are_rounded_once_to_the_nearest_even(path):
    tensors = {
        "double": ("F64", 1 + 2**-8 + np.array([0, 2**-40])),  # float32 would make a tie of both
        "single": ("F32", np.float32([1 + 2**-8, 1 + 3 * 2**-8])),
        "half": ("F16", np.float16([1 + 2**-8, 1 + 2**-8 + 2**-10])),
    }
    write_raw(path, tensors)
    graph.load(path, builder().build(*(params := [zeros(2, name) for name in tensors])))
    assert [p.data.tolist() for p in params] == [[1, 1 + 2**-7], [1, 1 + 2**-6], [1, 1 + 2**-7]]


@pytest.mark.parametrize("stored", ["BF16", "F32"])
def test_neither_a_load_nor_a_save_copies_a_tensor(path, stored):
    write_raw(path, {"w": (stored, np.ones(1 << 20, "bfloat16" if stored == "BF16" else "f4"))})
    g = builder().build(p := zeros(1 << 20))
    tracemalloc.start()
    graph.load(path, g)
    graph.save(path, g)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < p.data.nbytes / 8 and (p.data == 1).all()


def test_a_damaged_last_element_is_found(path):
    graph.save(path, g := builder().build(zeros(3)))  # it ends in half of a checksum's word
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    with pytest.raises(GraphError, match="'w' does not match its checksum"):
        graph.load(path, g)


def tied(nn):
    model = nn.Sequential(nn.Embedding(5, 3), nn.LayerNorm(3), nn.Linear(3, 5, False))
    model[2].weight = model[0].weight
    return model.bfloat16()


def test_pytorch_reads_ours_and_we_read_its_shards(path):
    torch, library, hub = map(
        pytest.importorskip, ("torch", "safetensors.torch", "huggingface_hub")
    )
    ours, theirs, b = tied(nn), tied(torch.nn), builder()

    def assert_alike():
        for key, tensor in theirs.state_dict().items():
            assert_same_bits(ours.state_dict()[key].view("i2"), tensor.view(torch.int16).numpy())

    graph.save(path, g := b.build(ours(b.input("ids"))))
    assert {it.dtype for it in library.load_file(path).values()} == {torch.bfloat16}
    library.load_model(theirs, path)
    assert_alike()
    path.unlink()
    torch.manual_seed(0)
    hub.save_torch_model(theirs := tied(torch.nn), path.parent, max_shard_size=16)
    assert len([*path.parent.glob("*.safetensors")]) > 1
    graph.load(path.parent, g)
    assert_alike()
    ours.load_state_dict((theirs := tied(torch.nn)).state_dict())
    assert_alike()


@pytest.mark.parametrize("way", ["replayed", "compiled", "accumulating"])
def test_a_resumed_run_has_the_same_bits(path, way):
    def start():
        g = tiny_gpt(dropout=0.2, layers=1, dtype="bfloat16")
        opt = optim.AdamW(g.parameters(), 1e-4, max_grad_norm=1.0)  # most updates are below an ULP
        step = g.compile(opt, accumulate=3) if way == "accumulating" else step_of(g, opt, way)
        return g, opt, step

    def go_on(g, opt, step):
        losses = [step(**tokens(i)) for i in range(5, 9)]
        return [*losses, *weights(g), *(it.read() for it in opt.moments())]

    g, opt, step = run = start()
    for i in range(5):
        step(**tokens(i))
    graph.save(path, g, opt)
    stored = safetensors.numpy.load_file(path)
    master = stored["pinarena/optimizer/head.weight/float32_master"]
    assert master.dtype == "float32" and (master != stored["head.weight"]).any()
    assert_same_bits(master.astype("bfloat16"), stored["head.weight"])

    g, opt, step = resumed = start()
    graph.load(path, g, opt)
    assert_same_bits(go_on(*resumed), go_on(*run))


def test_an_option_in_bfloat16_returns(path):
    g, scale = builder().build(zeros(2)), np.array([0.1, 2], "bfloat16")
    graph.save(path, g, optim.SGD([{"params": g.parameters(), "scale": scale}]), {"loss": scale[1]})
    opt = optim.SGD(g.parameters())
    assert graph.load(path, g, opt) == {"loss": 2}
    assert_same_bits(opt.scale, scale)
