"""A damaged file is refused, and a save that stops leaves the earlier one."""

import json
import os
import pickle
import signal
import sys
import threading
import zlib

import numpy as np
import pytest
import safetensors.numpy
from support.files import header_of, metadata_of, rewrite, write_raw
from support.models import assert_same_bits, builder, rows, tiny_mlp, weights
from support.mutations import assert_loads_or_refuses, mutations, replacements
from support.optimizers import everything
from support.processes import python

import graph
from graph import GraphError, Parameter, optim
from graph.engines.checksums import bytes_of, checksum


def trained():
    g = tiny_mlp()
    opt = optim.AdamW(
        [{"params": g.parameters(), "table": {"a": np.ones(2)}}], 0.5, no_decay="first.bias"
    )
    step = g.compile(opt, accumulate=2, weight=g.outputs[0])
    for seed in range(3):
        step(**rows(seed))
    return g, opt, step


def in_bytes(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def in_header(old, new):
    def change(path):
        text = metadata_of(path)["pinarena"]
        assert old in text
        rewrite(path, header=text.replace(old, new))

    return change


def format_1(lr):
    text = f'{{"format": 1, "metadata": 0, "optimizer": {{"kernel": "adamw", "lr": {lr}}}}}'
    return lambda path: write_raw(path, {}, {"pinarena": text})


def stored_as(dtype):
    return lambda path: write_raw(path, {"second.bias": (dtype, np.zeros(3, "u1"))})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (in_bytes(lambda data: data[:-5]), "truncated"),
        (in_bytes(lambda data: b""), "truncated"),
        (in_bytes(lambda data: b"not a model, only text"), "not safetensors"),
        (in_bytes(lambda data: b"version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (in_bytes(lambda data: b"PK\3\4" + data), "zip archive.*load_state_dict"),
        (stored_as("F256"), "'second.bias' is stored as 'F256'.*upgrade safetensors"),
        (stored_as({"U8": None}), "header is damaged at 'second.bias'"),
        (in_bytes(lambda data: data[:-8] + bytes(8)), "'second.bias' does not match its checksum"),
        (in_bytes(lambda data: data.replace(b":0.5,", b":0.6,")), "metadata does not match its"),
        (in_header('"format":2', '"format":3'), "format 3.*upgrade"),
        (lambda path: rewrite(path, header="[" * 100_000), "header is damaged"),
        (in_header('"lr":0.5', '"lr":' + "9" * 400), "its option 'lr' is damaged"),
        (in_header('"lr":0.5', '"lr":-1'), "lr must be a number, at least 0"),
        (in_header('"calls":1', '"calls":2'), "too many calls waiting"),
        (in_header('"rng":[0,0]', '"rng":[0,-1]'), "damaged, at 'rng'"),
        (format_1("9" * 400), "damaged, at 'optimizer'"),
        (lambda path: rewrite(path, {"second.bias": None}), "file lacks 'second.bias'"),
        (lambda path: rewrite(path, {"third": np.ones(1)}), "graph lacks 'third'"),
        (lambda path: rewrite(path, {"second.bias": np.ones(4)}), r"shape \(4,\), not \(3,\)"),
        (lambda path: rewrite(path, {"second.bias": np.ones(3, "int8")}), "stored as I8"),
    ],
)
def test_a_bad_file_names_the_cause_and_changes_nothing(path, damage, message):
    g, opt, step = trained()
    graph.save(path, g, opt)
    opt.lr = 0.1
    step(**rows(0))
    before = everything(opt)
    damage(path)
    with pytest.raises(GraphError, match=message):
        graph.load(path, g, opt)
    assert_same_bits(everything(opt), before)
    assert (opt.lr, step.accumulated) == (0.1, 0)


def test_a_dtype_that_the_library_knows_is_not_blamed_on_its_version(path):
    g = builder().build(Parameter(np.zeros(3), "second.bias"))
    stored_as("F8_E5M2")(path)
    with pytest.raises(GraphError, match="F8_E5M2, which cannot be read: convert it to"):
        graph.load(path, g)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(GraphError, match="truncated"):
        graph.load(path, g)


def test_a_pipe_is_refused_and_not_waited_for(path):
    os.mkfifo(path)
    with pytest.raises(GraphError, match="a pipe or a device"):
        graph.load(path, tiny_mlp())


@pytest.mark.parametrize("size", [0, 1, 31, 32, 33, 65535, 65536, 65537, 200_001])
def test_the_checksum_is_as_the_manual_defines_it(size):
    for data in np.random.default_rng(size).bytes(size), b"\xff" * size:
        words, sums = np.frombuffer(data + bytes(-size % 4), "<u4").astype("u8"), []
        for start in range(0, len(words), 16384):
            block = words[start : start + 16384]
            sums += [block.sum(), (block * np.arange(len(block), dtype="u8")).sum()]
        assert checksum(data, 7) == zlib.crc32(np.array(sums, "<u8"), 7)


@pytest.mark.parametrize("values", [np.full(40_000, 2.0), np.arange(80_000, dtype="float32")])
def test_a_zeroed_page_or_a_flipped_bit_anywhere_is_found(path, values):
    graph.save(path, g := builder().build(Parameter(values)))
    data, rng = path.read_bytes(), np.random.default_rng(0)
    for at in len(data) - 4096, *rng.integers(len(data) - values.nbytes, len(data) - 4096, 5):
        for new in bytes(4096), bytes([data[at] ^ 1]):
            path.write_bytes(data[:at] + new + data[at + len(new) :])
            with pytest.raises(GraphError, match="does not match its checksum"):
                graph.load(path, g)


def fuzz(path, write, inputs, g, opt=None):
    def read(data):
        write(data)
        before = weights(g)
        try:
            graph.load(path, g, opt)
        except GraphError:
            assert_same_bits(weights(g), before)
            raise

    return assert_loads_or_refuses(read, inputs, GraphError, match=str(path))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [1, 2])
def test_any_header_loads_or_is_refused(path, version):
    g, opt, _step = trained()
    graph.save(path, g, opt)
    document, arrays = header_of(path), safetensors.numpy.load_file(path)
    if version == 1:
        document = {"format": 1, "metadata": {}, "optimizer": {"kernel": "adamw", "lr": [0.5]}}

    def write(data):  # with a sound checksum, so that the header's own checks are reached
        text = data.decode(errors="replace")
        sums["__metadata__"] = f"{zlib.crc32(text.encode()):08x}"
        metadata = {"pinarena": text, "pinarena/checksums": json.dumps(sums)}
        path.write_bytes(safetensors.numpy.save(arrays, metadata))

    sums = json.loads(metadata_of(path)["pinarena/checksums"])
    inputs = mutations(document, 0, 400) if version == 2 else replacements(document)
    assert min(fuzz(path, write, inputs, g, opt)) > 5


@pytest.mark.filterwarnings("ignore")
def test_any_table_of_tensors_or_checksums_loads_or_is_refused(path):
    graph.save(path, g := tiny_mlp())
    data, metadata = path.read_bytes(), metadata_of(path)
    end, arrays = 8 + int.from_bytes(data[:8], "little"), safetensors.numpy.load_file(path)

    def write_table(text):
        path.write_bytes(len(text).to_bytes(8, "little") + text + data[end:])

    def write_checksums(text):
        fields = metadata | {"pinarena/checksums": text.decode(errors="replace")}
        path.write_bytes(safetensors.numpy.save(arrays, fields))

    sums = json.loads(metadata["pinarena/checksums"])
    assert min(fuzz(path, write_table, mutations(json.loads(data[8:end]), 0, 300), g)) > 0
    assert min(fuzz(path, write_checksums, mutations(sums, 0, 100), g)) > 0


@pytest.mark.filterwarnings("ignore")
def test_any_index_of_shards_loads_or_is_refused(path):
    graph.save(path, g := tiny_mlp())
    places = dict.fromkeys([p.name for p in g.parameters()], path.name)
    document = {"metadata": {"total_size": 1, "tied": "first.bias"}, "weight_map": places}
    index = path.with_name("model.safetensors.index.json")
    inputs = [*replacements(document), *mutations(document, 0, 200)]
    assert min(fuzz(index, index.write_bytes, inputs, g)) > 5


def test_an_interruption_at_any_line_leaves_all_of_a_load_or_none(path):
    g, opt, step = trained()
    graph.save(path, g, opt)
    step(**rows(5))
    opt.lr = 0.1
    graph.save(earlier := path.with_name("earlier"), g, opt)

    def state():
        return opt.lr, step.accumulated, [array.tobytes() for array in everything(opt)]

    def interrupted(line):
        def trace(frame, event, arg):
            nonlocal line
            if event == "line" and (line := line - 1) == 0:
                raise KeyboardInterrupt
            return trace

        graph.load(earlier, g, opt)
        try:
            sys.settrace(trace)
            graph.load(path, g, opt)
        except KeyboardInterrupt:
            return state()
        finally:
            sys.settrace(None)

    before, lines = state(), range(1, 10**6, 97)
    outcomes = [*iter(map(interrupted, lines).__next__, None)]
    assert {*map(repr, outcomes)} == {repr(before), repr(state())}


@pytest.mark.parametrize("fate", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_a_save_that_stops_halfway_leaves_the_earlier_file(path, fate):
    graph.save(path, g := tiny_mlp())
    earlier = path.read_bytes()
    code = f"""
import resource, signal, sys, numpy, graph
g = graph.Builder().build(graph.Parameter(numpy.ones(100_000)))
signal.signal(signal.SIGXFSZ, signal.{fate})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
graph.save(sys.argv[1], g)
"""
    done = python("-c", code, path)
    assert path.read_bytes() == earlier
    left = {it.name for it in path.parent.iterdir()} - {path.name}
    if fate == "SIG_IGN":
        assert "OSError: could not write" in done.stderr and not left
    else:
        assert done.returncode == -signal.SIGXFSZ and left == {".run.safetensors.partial"}
        graph.save(path, g)
        assert [*path.parent.iterdir()] == [path] and path.read_bytes() == earlier


def test_saves_to_one_path_take_turns(path):
    graphs = [builder().build(Parameter(np.full(50_000, i))) for i in range(4)]
    threads = [threading.Thread(target=graph.save, args=(path, g)) for g in graphs * 3]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    graph.load(path, graphs[0])
    assert [*path.parent.iterdir()] == [path]


def test_another_threads_step_waits_for_a_save(path, monkeypatch):
    g = tiny_mlp()
    thread = threading.Thread(target=g.compile(optim.SGD(g.parameters(), 1)), kwargs=rows(0))

    def meanwhile(*args):
        if thread.ident is None:
            thread.start()
            thread.join(0.2)
        return bytes_of(*args)

    monkeypatch.setattr("graph.weights.tensor_file.bytes_of", meanwhile)
    pickle.loads(pickle.dumps(graph.save))(path=path, g=g)
    thread.join()
    assert (weights(g)[-1] != weights(tiny_mlp())[-1]).all()
    graph.load(path, g)
    assert_same_bits(weights(g), weights(tiny_mlp()))


def test_a_save_keeps_links_and_permissions(path):
    g, link = tiny_mlp(), path.with_name("latest")
    path.touch(0o640)
    link.symlink_to(path)
    graph.save(link, g, metadata=[1])
    assert link.is_symlink()
    assert (graph.load(path, g), path.stat().st_mode & 0o777) == ([1], 0o640)
    with pytest.raises(OSError, match="a folder or a device"):
        graph.save(path.parent, g)


@pytest.mark.parametrize("function", [graph.save, graph.load])
def test_bad_arguments_are_named(path, function):
    g = tiny_mlp()
    with pytest.raises(GraphError, match=r"Builder.build returned, not of type list"):
        function(path, g.parameters())
    with pytest.raises(GraphError, match="its path is of type Graph"):
        function(g, path)
    with pytest.raises(GraphError, match="expected an optimizer"):
        function(path, g, {"epoch": 1})
    with pytest.raises(GraphError, match="JSON can hold: it has a Graph"):
        graph.save(path, g, metadata={"model": g})
