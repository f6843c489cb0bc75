"""A right node and wrong ones, for the harnesses to tell apart."""

import numpy as np
import pytest
from support.models import Cube

from graph import Saver, verify
from graph.engines.numpy import NumpyEngine


def samples(rng):
    for shape in ((3, 7), (5,), (0, 2)):
        yield verify.Sample(rng.uniform(0.5, 2, shape))


HARNESSES = verify.gradcheck, verify.oracle, verify.parity, verify.ulp, verify.invariance


def drawn(*shapes, scale=1.0):
    """The samples of one call, with an array of each shape."""
    return lambda rng: [verify.Sample(*[scale * rng.uniform(0.5, 2, it) for it in shapes])]


def assert_caught(harness, record, words, **options):
    """It must be red for the reason that `words`, a pattern, gives."""
    with pytest.raises(AssertionError, match=words):
        harness(record, **options).require()


def subject(node, **options):
    return verify.subject(node, samples, lambda torch, x: x**3, **options)


class KeepsAField(Cube):
    def forward(self, x):
        self.square = np.multiply(x, x, out=self.empty(x.shape, x.dtype))
        return self.square * x

    def backward(self, grad, x):
        return (3 * self.square * grad,)


class WrongGradient(Cube):
    def backward(self, grad, x):
        return (3.003 * self.saved[0] * grad,)


class Raises(Cube):
    def backward(self, grad, x):
        raise RuntimeError("no backward yet")


def strip_the_save_of_exp(monkeypatch):
    """It still holds what it saves, but pins none of it."""
    save = Saver.save

    def hold_without_pinning(saver, *items):
        if saver.label.startswith("exp"):
            saver._pin(()).saved += items
        else:
            save(saver, *items)

    monkeypatch.setattr(Saver, "save", hold_without_pinning)


def claiming(**facts):
    """The NumPy engine, with these changes to what it says of itself."""

    class Claiming(NumpyEngine):
        def provenance(self):
            return super().provenance() | facts

    return Claiming
