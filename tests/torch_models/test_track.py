"""What `Arena.track` reports."""

import gc
import json
import weakref

import pytest
import torch
from support.lines import here
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import BertConfig, BertForSequenceClassification

from arena import Arena

BATCH, WIDTH = 32, 64
ACTIVATION = 4 * BATCH * WIDTH
LAYER = 4 * (WIDTH * WIDTH + WIDTH)


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.GELU())


@pytest.fixture
def x():
    return torch.ones(BATCH, WIDTH)


def saved_by_module(usage):
    modules = {name: roles["saved activations"] for name, roles in usage.modules.items()}
    return {name: nbytes for name, nbytes in modules.items() if nbytes}


def test_a_save_is_a_pin_of_its_node_and_module_until_backward(x):
    a, model = Arena(), mlp()
    with a.track(model):
        loss, line = model(x).sum(), here()
        report = a.report()
        assert a.stats().pinned_bytes == 2 * ACTIVATION
        loss.backward()
    a.assert_unpinned()
    pinned = {it.module: (it.node, it.pinned_by) for it in report.holders if it.pins}
    assert pinned == {
        "2": ("TanhBackward0", (("TanhBackward0 in 1", line), ("AddmmBackward0", line))),
        "3": ("GeluBackward0", (("GeluBackward0", line),)),
    }
    assert saved_by_module(report.now) == {"2": ACTIVATION, "3": ACTIVATION}
    assert not a.trace and a.stats().deferred_bytes == 0


def test_a_graph_that_is_kept_is_found_and_one_that_is_dropped_needs_no_collector(x):
    a, model = Arena(), mlp()
    with a.track(model):
        losses, line = [model(x).exp().mean()], here()  # exp saves its own output
    with pytest.raises(AssertionError, match=f"built at .*{line.rpartition('/')[2]} is") as caught:
        a.assert_unpinned()
    assert "ExpBackward0" in str(caught.value) and "24.0 KiB" in str(caught.value)
    gc.disable()
    try:
        losses.clear()
        assert a.stats().live_bytes == 0
    finally:
        gc.enable()


def test_a_retained_graph_keeps_its_pins_and_no_grad_takes_none(x):
    a, model = Arena(), mlp()
    with a.track(model):
        with torch.no_grad():
            out = model(x)
        assert a.stats().pinned_high_water == 0
        assert a.report().now.modules["3"]["temporaries"] == out.nbytes
        loss = model(x).sum()
        loss.backward(retain_graph=True)
        assert a.stats().pinned_bytes == 2 * ACTIVATION
    loss.backward()  # after the `with`
    a.assert_unpinned()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_pins_only_its_input(x, reentrant):
    a, model = Arena(), nn.ModuleList([nn.Linear(WIDTH, WIDTH), mlp()])
    with a.track(model):
        loss = checkpoint(model[1], model[0](x), use_reentrant=reentrant).sum()
        assert a.stats().pinned_bytes == ACTIVATION
        loss.backward()
    a.assert_unpinned()
    assert a.report().now.roles["gradients"] == 3 * LAYER


@pytest.mark.parametrize("made_inside", [True, False])
def test_roles_now_and_at_a_peak_whose_tensors_are_gone(x, made_inside):
    a = Arena()
    with a.use("torch") if made_inside else Arena().use("torch"):
        model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    batch = x.repeat(16, 1)
    with a.track(model):
        for _ in range(2):
            optimizer.zero_grad()
            model(batch).sum().backward()
            optimizer.step()
        model(batch.repeat(2, 1))  # the peak, with gradients that are dropped before any report
        optimizer.zero_grad()
    report = a.report()
    lasting = {"parameters": 2 * LAYER, "optimizer state": 2 * LAYER}
    assert report.now.roles == lasting | {"gradients": 0, "saved activations": 0, "temporaries": 0}
    assert report.peak.roles == lasting | {
        "gradients": 2 * LAYER,
        "saved activations": 3 * 32 * ACTIVATION,
        "temporaries": 32 * ACTIVATION,
    }
    assert report.peak.modules["0"]["gradients"] == LAYER
    assert report.peak.outside_bytes == (0 if made_inside else 2 * LAYER)
    assert report.peak.nbytes - report.peak.outside_bytes == a.stats().live_high_water
    assert ("outside the arena" in str(report)) != made_inside
    assert json.loads(json.dumps(report.to_dict()))["peak"]["roles"] == report.peak.roles


def test_an_optimizer_that_steps_outside_is_found_and_tied_weights_count_once(x):
    a, model = Arena(), mlp()
    model[2].weight = model[0].weight
    optimizer = torch.optim.RMSprop(model.parameters())
    with a.track(model):
        model(x).sum().backward()
    optimizer.step()
    roles, steps = a.report().now.roles, 3 * 4
    assert roles["parameters"] == roles["gradients"] == LAYER + 4 * WIDTH
    assert roles["optimizer state"] == roles["parameters"] + steps


def test_what_backward_allocates_counts_for_the_module_that_saved(x):
    a, model, kept = Arena(), mlp(), []
    with a.track(model):
        hidden = model[0](x)
        hidden.register_hook(kept.append)
        model[1](hidden).sum().backward()
        after = torch.ones(16)
    modules = a.report().now.modules
    assert modules["1"]["temporaries"] == ACTIVATION
    assert modules[None]["temporaries"] == after.nbytes


def test_a_second_model_and_a_module_added_later_are_named(x):
    a, first, second = Arena(), mlp(), mlp()
    with a.track(first):
        first(x)
    first.append(nn.Sigmoid())
    with a.track(first), a.track(second):
        outputs = first(x), second(x)
    names = {"2", "3", "4", "Sequential.2", "Sequential.3"}
    assert saved_by_module(a.report().now).keys() == names and outputs


def test_a_long_run_keeps_few_notes_and_still_knows_its_peak(x):
    a, model = Arena(), nn.Sequential(*(nn.Linear(16, 16) for _ in range(20)))
    with a.track(model):
        for rows in [64] + [1] * 250:
            model(torch.ones(rows, 16)).sum().backward()
            if rows > 1:
                torch.ones(100_000)
            model.zero_grad()
    assert len(a._tracker._notes) < 5000
    assert a.report().peak.roles["gradients"] == 20 * 4 * (16 * 16 + 16)


def test_tracking_keeps_nothing_alive(x):
    a, model = Arena(), mlp()
    optimizer = torch.optim.SGD(model.parameters())
    with a.track(model):
        model(x).sum().backward()
        optimizer.step()
    report, gone = a.report(), [*map(weakref.ref, (a, model, optimizer))]
    del model, optimizer
    gc.collect()
    assert a.stats().live_bytes == 0
    del a
    assert [it() for it in gone] == [None] * 3 and report.tracked


def test_a_hugging_face_model_names_the_users_line_and_prints_briefly():
    config = BertConfig(
        vocab_size=50, hidden_size=16, num_hidden_layers=24, num_attention_heads=2,
        intermediate_size=32,
    )  # fmt: skip
    a, model = Arena(), BertForSequenceClassification(config)
    with a.track(model):
        out, line = model(torch.ones(2, 8, dtype=int), labels=torch.ones(2, dtype=int)), here()
    report = a.report()
    assert {it.site for it in report.holders} == {line}
    assert all(it.node for it in report.holders if it.pins)
    assert "bert.encoder.layer.23.attention.self" in saved_by_module(report.now)
    assert "modeling_bert.py" in str(report.by_frame("modeling_bert"))
    assert "bert.encoder.layer.0.*" in str(report) and len(str(report).splitlines()) < 70
    out.loss.backward()
    a.assert_unpinned()


def test_what_cannot_be_tracked_is_refused_and_changes_nothing():
    a = Arena()
    with pytest.raises(TypeError, match=r"not a list.*ModuleDict"), a.track([mlp()]):
        pass
    a.close()
    with pytest.raises(RuntimeError, match="closed"), a.track(mlp()):
        pass
    assert not a.trace and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
