"""Saving, loading and resuming."""

import json
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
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
from support.optimizers import Factored, Lion, everything

import graph
from graph import GraphError, Parameter, ops, optim

OPTIMIZERS = {
    "adamw": lambda g: optim.AdamW(g.parameters(), max_grad_norm=1.0),
    "sgd": lambda g: optim.SGD(g.parameters(), momentum=0.9, dampening=0.5),
    "groups": lambda g: optim.AdamW(
        [{"params": g.parameters()[:5], "amsgrad": True}, {"params": g.parameters()[5:]}],
        betas=(0.5, 0.5),
    ),
    "own": lambda g: Factored(g.parameters(), max_grad_norm=1.0),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_resumed_run_has_the_bits_of_one_that_never_stopped(tmp_path, kind, compiled):
    def start():
        g = tiny_gpt(dropout=0.2)
        opt = OPTIMIZERS[kind](g)
        return g, opt, g.compile(opt) if compiled else uncompiled_step(g, opt)

    g, opt, step = start()
    for i, group in enumerate(opt.param_groups):
        group["lr"] = 0.02 / (1 + i)
    for i in range(3):
        step(**tokens(i))
    graph.save(tmp_path / "run", g, opt, {"step": np.int64(3), "note": "é"})
    expected = [*(step(**tokens(i)) for i in range(3, 6)), *weights(g)]

    g, opt, step = start()
    step(**tokens(9))
    assert graph.load(tmp_path / "run", g, opt) == {"step": 3, "note": "é"}
    assert_same_bits([*(step(**tokens(i)) for i in range(3, 6)), *weights(g)], expected)


def test_several_optimizers_resume_with_the_options_that_were_changed(tmp_path):
    def start():
        g = tiny_mlp()
        opts = [Lion(g.parameters()[::2], 0.1), optim.AdamW(g.parameters()[1::2])]
        return g, opts, g.compile(opts)

    def go_on():
        return [*(step(**rows(i)) for i in range(1, 4)), *everything(opts)]

    g, opts, step = start()
    opts[1].param_groups[0].update(amsgrad=True, betas=(0.5, 0.6), note=object())
    step(**rows(0))
    graph.save(tmp_path / "run", g, opts)
    expected = go_on()
    for fresh in False, True:
        g, opts, step = start() if fresh else (g, opts, step)
        opts[0].param_groups[0]["beta"] = 0.1
        step(**rows(9))
        graph.load(tmp_path / "run", g, opts)
        assert_same_bits(go_on(), expected)
    for others, message in (opts[::-1], "not of adamw and Lion"), (opts[0], "not of Lion"):
        with pytest.raises(GraphError, match=f"the state of Lion and adamw, {message}"):
            graph.load(tmp_path / "run", g, others)
    with pytest.raises(GraphError, match="in two"):
        graph.save(tmp_path / "run", g, [*opts, Lion(g.parameters())])


def test_a_load_keeps_the_constructors_options_but_lr(tmp_path):
    g = tiny_mlp()
    graph.save(tmp_path / "run", g, optim.AdamW(g.parameters(), lr=0.5, weight_decay=0.5))
    graph.load(tmp_path / "run", g, opt := optim.AdamW(g.parameters(), weight_decay=0.25))
    assert (opt.lr, opt.param_groups[0]["weight_decay"]) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"exp_avg": None}, "file lacks 'pinarena/optimizer/first.bias/exp_avg'"),
        ({"other": np.ones(1)}, "optimizer lacks 'pinarena/optimizer/first.bias/other'"),
        ({"exp_avg": np.ones(2)}, r"exp_avg' has shape \(2,\), not \(7,\)"),
        ({"step": np.ones(())}, "step' is stored as F64"),
    ],
)
def test_state_that_does_not_fit_changes_no_option_and_no_state(tmp_path, arrays, message):
    g, path = tiny_mlp(), tmp_path / "run"
    saved, opt = optim.Adam(g.parameters(), 0.5), optim.Adam(g.parameters(), amsgrad=True)
    saved.param_groups[0]["amsgrad"] = False
    graph.save(path, g, saved)
    g.compile(opt)(**rows(0))
    before, options = everything(opt), dict(opt.param_groups[0])
    edit(arrays={f"pinarena/optimizer/first.bias/{key}": it for key, it in arrays.items()})(path)
    with pytest.raises(GraphError, match=message):
        graph.load(path, g, opt)
    assert_same_bits(everything(opt), before)
    assert dict(opt.param_groups[0]) == options


def version_1_model():
    w, frozen = Parameter(np.zeros(3, "float32"), "w"), Parameter(np.zeros(()), "w", False)
    return builder().build(ops.sum(ops.dropout(w, 0.5) * frozen)), optim.AdamW([w]), w, frozen


def test_a_version_1_file_opens_whole():
    g, opt, w, frozen = version_1_model()
    metadata = graph.load(Path(__file__).parent / "data" / "version-1.safetensors", g, opt)
    assert metadata == {"epoch": 2}
    assert (w.data.tolist(), frozen.data, opt.lr) == ([1, 2, 3], 0.5, 0.25)
    assert g.rng.read().tolist() == [7, 11]
    state = {name: state.read().tolist() for name, state in opt.state[w].items()}
    assert state == {"exp_avg": [4, 5, 6], "exp_avg_sq": [7, 8, 9], "step": 11}


def write_raw(path, tensors, metadata=None):
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, (dtype, array) in tensors.items():
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def test_other_tools_files_load_by_name_in_any_float_type(tmp_path):
    values = np.array([1.5, -2.25])
    tensors = {
        "half": ("F16", values.astype("<f2")),
        "brain": ("BF16", np.array([0x3FC0, 0xC010], "<u2")),
        "double": ("F64", values),
    }
    write_raw(tmp_path / "plain", tensors, {"format": "pt"})
    params = [Parameter(np.zeros(2, "float32"), name) for name in reversed(tensors)]
    assert graph.load(tmp_path / "plain", builder().build(*params)) == {"format": "pt"}
    assert [p.data.tolist() for p in params] == [values.tolist()] * 3


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize("name", ["w", "wx", "wxy", "wxyz"])  # the data starts at each alignment
def test_unaligned_scalar_and_empty_tensors_load(tmp_path, name, engine):
    tensors = {
        name: ("F32", np.arange(40, dtype="<f4")),
        "scalar": ("BF16", np.array(0x3FC0, "<u2")),
        "empty": ("F32", np.zeros((0, 3), "<f4")),
    }
    write_raw(tmp_path / "plain", tensors)
    params = [Parameter(np.ones(x.shape, "float32"), key) for key, (_, x) in tensors.items()]
    graph.load(tmp_path / "plain", builder(engine).build(*params))
    assert [p.data.tolist() for p in params] == [list(range(40)), 1.5, []]


def test_a_load_makes_no_second_copy_and_lets_go_of_the_file(tmp_path):
    g = builder().build(Parameter(np.ones(1 << 20)))
    graph.save(tmp_path / "run", g)
    tracemalloc.start()
    graph.load(tmp_path / "run", g)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


DAMAGED = json.dumps({"format": 1, "metadata": 0, "optimizer": {"kernel": "adamw"}})


def edit(**changes):
    def apply(path):
        with safetensors.safe_open(path, "np") as file:
            metadata = file.metadata()
        arrays = safetensors.numpy.load_file(path) | changes.get("arrays", {})
        arrays = {key: array for key, array in arrays.items() if array is not None}
        safetensors.numpy.save_file(arrays, path, changes.get("metadata", metadata))

    return apply


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-5]), "truncated"),
        (lambda path: path.write_bytes(b""), "truncated"),
        (lambda path: path.write_text("not a model, only text"), "not safetensors"),
        (edit(metadata={"pinarena": '{"format": 2}'}), "format 2.*upgrade"),
        (edit(metadata={"pinarena": "{"}), "header is damaged"),
        (edit(metadata={"pinarena": DAMAGED}), "header is damaged"),
        (edit(metadata={}), "no optimizer state"),
        (edit(arrays={"second.bias": None}), "file lacks 'second.bias'"),
        (edit(arrays={"third": np.ones(1)}), "graph lacks 'third'"),
        (edit(arrays={"second.bias": np.ones(4)}), r"'second.bias' has shape \(4,\), not \(3,\)"),
        (edit(arrays={"second.bias": np.ones(3, "int8")}), "stored as I8"),
    ],
)
def test_a_bad_file_names_the_cause_and_changes_nothing(tmp_path, damage, message):
    g, path = tiny_mlp(), tmp_path / "run"
    opt = optim.AdamW(g.parameters(), lr=0.5)
    graph.save(path, g, opt)
    opt.lr = 0.1
    g.compile(opt)(**rows(0))
    before = [*weights(g), *(state.read() for state in opt.moments())]
    damage(path)
    with pytest.raises(GraphError, match=message):
        graph.load(path, g, opt)
    assert_same_bits([*weights(g), *(state.read() for state in opt.moments())], before)
    assert opt.lr == 0.1


def test_without_strict_the_shared_names_load(tmp_path):
    g = tiny_mlp()
    before = weights(g)
    write_raw(tmp_path / "part", dict.fromkeys(["second.bias", "other"], ("F64", np.ones(3))))
    graph.load(tmp_path / "part", g, optim.SGD(g.parameters()), strict=False)
    assert_same_bits(weights(g), [*before[:3], np.ones(3, "float32")])


def test_another_kind_of_optimizer_is_refused(tmp_path):
    g = tiny_mlp()
    graph.save(tmp_path / "run", g, optim.AdamW(g.parameters()))
    with pytest.raises(GraphError, match="adamw, not of sgd"):
        graph.load(tmp_path / "run", g, optim.SGD(g.parameters()))
    assert graph.load(tmp_path / "run", g) == {}


def test_other_groups_are_refused_or_keep_their_rates(tmp_path):
    g = tiny_mlp()
    graph.save(tmp_path / "run", g, optim.AdamW(g.parameters(), lr=0.5))
    opt = optim.AdamW([{"params": p} for p in g.parameters()], lr=0.25)
    with pytest.raises(GraphError, match="1 groups of parameters, not 4"):
        graph.load(tmp_path / "run", g, opt)
    graph.load(tmp_path / "run", g, opt, strict=False)
    assert opt.lr == 0.25


def test_a_save_between_updates_warns_and_a_load_starts_a_new_round(tmp_path):
    g = tiny_mlp()
    opt = optim.SGD(g.parameters())
    step = g.compile(opt, accumulate=3)
    step(**rows(0))
    with pytest.warns(UserWarning, match="1 accumulated"):
        graph.save(tmp_path / "run", g, opt)
    graph.load(tmp_path / "run", g, opt)
    assert step.accumulated == 0


@pytest.mark.parametrize("fate", ["SIG_IGN", "SIG_DFL"], ids=["full disk", "killed"])
def test_a_save_that_stops_halfway_leaves_the_earlier_file(tmp_path, fate):
    path = tmp_path / "run"
    graph.save(path, tiny_mlp())
    earlier = path.read_bytes()
    code = f"""
import resource, signal, sys, numpy, graph
g = graph.Builder().build(graph.Parameter(numpy.ones(100_000)))
signal.signal(signal.SIGXFSZ, signal.{fate})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
graph.save(sys.argv[1], g)
"""
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert path.read_bytes() == earlier
    if fate == "SIG_IGN":
        assert "OSError: could not write" in done.stderr
        assert list(tmp_path.iterdir()) == [path]
    else:
        assert done.returncode == -signal.SIGXFSZ


def test_a_save_keeps_links_and_permissions(tmp_path):
    g, path, link = tiny_mlp(), tmp_path / "run", tmp_path / "latest"
    path.touch(0o640)
    link.symlink_to(path)
    graph.save(link, g, metadata=[1])
    assert link.is_symlink()
    assert (graph.load(path, g), path.stat().st_mode & 0o777) == ([1], 0o640)
    with pytest.raises(GraphError, match="JSON"):
        graph.save(path, g, metadata={"model": g})
