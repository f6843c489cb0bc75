"""Each layer, written as it is in torch.nn, has the same keys, outputs and gradients."""

from collections import OrderedDict

import numpy as np
import pytest
from support.layers import IMAGE, LAYERS, SEQUENCE, maker
from support.models import builder
from support.primitives import PrimitiveEngine
from support.torch_modules import assert_alike, torch

from graph import GraphError, nn


@pytest.mark.parametrize("source", LAYERS)
def test_a_layer_is_like_pytorchs(source):
    assert_alike(maker(source), LAYERS[source])


def model(nn):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
            self.register_buffer("order", (torch if nn is torch.nn else np).arange(8))
            self.norm = nn.BatchNorm1d(5)
            self.gain = nn.Parameter(torch.ones(8))

        def forward(self, x):
            for layer in self.layers:
                x = x + layer(x)
            return self.norm(x * self.gain + self.order / 8)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens = nn.Embedding(6, 8, padding_idx=1)
            shared = Block()
            self.blocks = nn.Sequential(shared, nn.ReLU(inplace=False), Block(), shared)
            last = nn.Sequential(OrderedDict(norm=nn.RMSNorm(8), out=nn.Linear(8, 6, False)))
            self.heads = nn.ModuleDict({"words": last, "score": nn.Conv1d(5, 1, 3)})
            last.out.weight = self.tokens.weight

        def forward(self, ids):
            x = self.blocks(self.tokens(ids))
            return self.heads["words"](x), self.heads.score(x)

    return Model()


@pytest.mark.parametrize("engine", ["native", "numpy"])
def test_a_model_with_shared_parts_is_like_pytorchs(engine):
    assert_alike(model, np.arange(15).reshape(3, 5) % 6, engine=engine)


def test_pytorch_loads_our_state_dict():
    ours, theirs = model(nn), model(torch.nn)
    theirs.load_state_dict({key: torch.from_numpy(x) for key, x in ours.state_dict().items()})
    np.testing.assert_array_equal(theirs.tokens.weight.detach(), ours.tokens.weight.data)


@pytest.mark.parametrize(
    "source",
    [
        "Conv1d(40, 600, 5, groups=2)",
        "ConvTranspose2d(20, 600, 2, groups=2)",
        "Embedding(4, 1000, padding_idx=2)",
        "MultiheadAttention(400, 2, add_bias_kv=True)",
        "MultiheadAttention(64, 2, kdim=30, vdim=200)",
        *("BatchNorm1d(3)", "GroupNorm(1, 3)", "RMSNorm(3)", "LayerNorm((2, 3))", "PReLU()"),
    ],
)
def test_first_weights_have_pytorchs_distribution(source):
    torch.manual_seed(0)
    nn.manual_seed(0)
    theirs = maker(source)(torch.nn).state_dict()
    for key, actual in maker(source)(nn).state_dict().items():
        expected, levels = theirs[key].numpy(), [0.1, 0.3, 0.5, 0.7, 0.9]
        # A quantile of 400 normal draws has a standard error of 0.09 deviations at most.
        margin = 8 * expected.std() / expected.size**0.5
        np.testing.assert_allclose(
            np.quantile(actual, levels), np.quantile(expected, levels), 0, margin, err_msg=key
        )


@pytest.mark.parametrize(
    ("source", "shape", "cause"),
    [
        ("Embedding(5, 3, 5)", (), "padding_idx 5 is out of range for 5"),
        ("Conv1d(4, 3, 1, groups=2)", (), "groups=2 does not divide out_channels=3"),
        ("Conv1d(4, 4, (2, 2))", (), "kernel_size must be one number"),
        ("Conv1d(4, 4, 1, padding_mode='mirror')", (), "padding_mode is one of"),
        ("Conv1d(4, 4, 3, 2, 'same', padding_mode='reflect')", SEQUENCE, "stride of 1"),
        ("GroupNorm(3, 4)", (), "num_groups=3 does not divide num_channels=4"),
        ("Dropout(1.5)", (), "Dropout: p must be"),
        ("BatchNorm1d(4)", IMAGE, r"must be \(batch, channels\) or"),
        ("LayerNorm(6, elementwise_affine=False)", SEQUENCE, "does not end in normalized_shape"),
        ("Unflatten(1, (3, -1))", IMAGE, "cannot split axis 1"),
        ("PReLU(7)", SEQUENCE, r"must be \(batch, 7, ...\)"),
    ],
)
def test_a_bad_argument_is_named(source, shape, cause):
    b = builder()
    with pytest.raises(GraphError, match=cause):
        b.build(maker(source)(nn)(b.input("x"))).forward(np.ones(shape))


@pytest.mark.parametrize(
    "source",
    [
        *("Embedding(5, 3, max_norm=1)", "Embedding(5, 3, 0, 1.0)", "LayerNorm(3, width=3)"),
        *("LayerNorm(3, normalized_shape=3)", "MaxPool1d(2, 2, 0, 1, True)", "Softmax()"),
    ],
)
def test_an_argument_that_we_lack_is_refused(source):
    with pytest.raises(TypeError, match="argument"):
        maker(source)(nn)


@pytest.mark.parametrize("momentum", [0.1, None])
def test_statistics_that_are_no_longer_tracked_stay_and_serve_in_evaluation(momentum):
    ours, theirs = (it.BatchNorm1d(3, momentum=momentum) for it in (nn, torch.nn))
    ours.track_running_stats = theirs.track_running_stats = False
    x = np.random.default_rng(0).normal(2, 3, (5, 3)).astype("float32")
    for engine in ("native", PrimitiveEngine):
        b = builder(engine=engine)
        g = b.build(ours(b.input("x")))
        for training in (True, True, False):
            g.training = training
            expected = theirs.train(training)(torch.from_numpy(x)).detach()
            np.testing.assert_allclose(g.forward(x), expected, 1e-5, 1e-6)
    for key, expected in theirs.state_dict().items():
        np.testing.assert_array_equal(ours.state_dict()[key], expected)


def test_zero_grad_can_keep_the_gradients_as_zeros():
    layer = nn.Linear(2, 1)
    layer.weight.grad = np.ones((1, 2))
    layer.zero_grad(set_to_none=False)
    assert layer.weight.grad.tolist() == [[0, 0]] and layer.bias.grad is None
    layer.zero_grad()
    assert layer.weight.grad is None
