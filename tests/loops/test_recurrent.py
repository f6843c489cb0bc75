"""LSTM and GRU against PyTorch's, from the same state dict."""

import numpy as np
import pytest

from graph import Builder, GraphError, nn, ops

OPTIONS = [
    {},
    {"num_layers": 2, "bidirectional": True, "batch_first": True},
    {"num_layers": 2, "bias": False},
]
CASES = [(kind, options) for kind in ("LSTM", "GRU") for options in OPTIONS]
CASES += [("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2})]


def parts(state):
    return list(state) if isinstance(state, tuple) else [state]


@pytest.mark.parametrize("call", ["plain", "unbatched", "state and lengths"])
@pytest.mark.parametrize(("kind", "options"), CASES)
def test_outputs_and_gradients_are_pytorchs(kind, options, call):
    torch = pytest.importorskip("torch")
    theirs = getattr(torch.nn, kind)(3, 5, **options).double()
    ours = getattr(nn, kind)(3, 5, **options, dtype="float64")
    assert list(ours.state_dict()) == list(theirs.state_dict())
    ours.load_state_dict(theirs.state_dict())
    first, rng = options.get("batch_first", False), np.random.default_rng(0)
    x = rng.normal(size=(6, 3) if call == "unbatched" else (4, 6, 3) if first else (6, 4, 3))
    given = [torch.tensor(x, requires_grad=True)]
    b = Builder()
    inputs = [b.input("x", requires_grad=True)]
    if call == "state and lengths":
        lengths, rnn = np.array([2, 6, 1, 4]), torch.nn.utils.rnn
        for i, part in enumerate(parts(theirs(given[0])[1])):
            given.append(torch.tensor(rng.normal(size=part.shape), requires_grad=True))
            inputs.append(b.input(f"state {i}", requires_grad=True))
        packed = rnn.pack_padded_sequence(given[0], lengths, first, enforce_sorted=False)
        expected, last = theirs(packed, tuple(given[1:]) if kind == "LSTM" else given[1])
        expected = rnn.pad_packed_sequence(expected, first)[0]
        output, state = ours(inputs[0], inputs[1:] if kind == "LSTM" else inputs[1], lengths)
        (x if first else x.swapaxes(0, 1))[np.arange(6) >= lengths[:, None]] = np.nan
    else:
        (expected, last), (output, state) = theirs(given[0]), ours(inputs[0])
    expected, found = [expected, *parts(last)], [output, *parts(state)]
    sum(it.sin().sum() for it in expected).backward()
    g = b.build(sum(ops.sin(it).sum() for it in found), *found)

    found = g.forward(x, *[it.detach().numpy() for it in given[1:]])[1:]
    found += (*g.backward().values(), *[p.grad for p in ours.parameters()])
    expected += [it.grad for it in (*given, *theirs.parameters())]
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b.detach(), rtol=1e-10, atol=1e-13)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dropout_acts_between_layers_while_training(kind):
    b, x = Builder(), np.ones((4, 2, 3))
    layers = kind(3, 8, 2, dropout=0.5)
    g = b.build(layers(b.input("x"))[0])
    assert (g.forward(x) != g.forward(x)).any() and g.forward(x).all()
    layers.eval()
    assert (g.forward(x) == g.forward(x)).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: nn.LSTM(4, 5)(x), r"\(time, batch, 4\) or \(time, 4\), not \(6, 2, 3\)"),
        (lambda x: nn.GRU(3, 5)(x[None]), r"not \(1, 6, 2, 3\)"),
        (lambda x: nn.GRU(3, 5)(x, np.zeros((2, 5))), r"h_0.*must have shape \(1, 2, 5\)"),
        (lambda x: nn.LSTM(3, 5)(x, x), r"a pair \(h_0, c_0\)"),
        (lambda x: nn.GRU(3, 5)(x, (x, x)), "not a tuple"),
        (lambda x: nn.LSTM(3, 5)(x, lengths=[1, 7]), "lengths.* 7 is out of range"),
        (lambda x: nn.LSTM(3, 5)(x, lengths=[-1, 2]), "lengths.* -1 is out of range"),
        (lambda x: nn.LSTM(3, 5)(x, lengths=[1, 2, 3]), "one for each sequence"),
        (lambda x: nn.LSTM(3, 5)(x, lengths=[1.5, 2]), "must be integers"),
        (lambda x: nn.LSTM(3, 5, proj_size=5), "below hidden_size"),
        (lambda x: nn.LSTM(3, 0), "hidden_size must be at least 1"),
        (lambda x: nn.GRU(3, 5, dropout=0.1), "between layers"),
    ],
)
def test_bad_use_names_its_cause(call, message):
    b = Builder()
    with pytest.raises(GraphError, match=message):
        b.build(call(b.input("x"))[0]).forward(np.ones((6, 2, 3)))
