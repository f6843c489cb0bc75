"""Custom nodes that are wrong on purpose, each with the harness that must catch it."""

from typing import ClassVar

import numpy as np
import pytest
from support.subjects import HARNESSES, assert_caught, drawn

from graph import Builder, Node, ops, scan, verify
from graph.verify import Sample, gradcheck, invariance, oracle, parity, ulp


class Sine(Node):
    def forward(self, x):
        return np.sin(x)

    def backward(self, grad, x):
        return grad * np.cos(x)

    def vjp(self, grad, x):
        return grad * ops.cos(x)

    def infer(self, x):
        return x.shape, x.dtype


def sine(node, samples=None, **options):
    return verify.subject(node, samples or drawn((3, 4)), lambda torch, x: x.sin(), **options)


class ThroughFloat16(Sine):
    def forward(self, x):
        return np.sin(x).astype("float16").astype(x.dtype)


class ShortSeries(Sine):
    def forward(self, x):
        return x - x**3 / 6 + x**5 / 120


class NaiveExpm1(Node):
    def forward(self, x):
        return np.exp(x) - 1

    def backward(self, grad, x):
        return grad * np.exp(x)


def expm1(*points):
    def samples(rng):
        return [Sample(np.array(points))]

    return verify.subject(NaiveExpm1, samples, lambda torch, x: x.expm1())


class ScalesManyRows(Sine):
    def forward(self, x):
        return np.sin(x) * (1.01 if len(x) > 256 else 1)


class RoundsGradientOfManyRows(Sine):
    def backward(self, grad, x):
        right = super().backward(grad, x)
        return np.nextafter(right, 9) if len(x) > 2000 else right


class Centres(Sine):
    def forward(self, x):
        return np.sin(x) + (x - x.mean(0))


class SharesADict(Sine):
    kept: ClassVar = {}

    def forward(self, x):
        self.kept[x.shape] = np.cos(x)
        return np.sin(x)

    def backward(self, grad, x):
        return grad * self.kept[x.shape]


class SharesAStack(Sine):
    kept: ClassVar = []

    def forward(self, x):
        self.kept.append(np.cos(x))
        return np.sin(x)

    def backward(self, grad, x):
        return grad * self.kept.pop()


class CachesInItself(Sine):
    def backward(self, grad, x):
        return grad * vars(self).setdefault(f"cos {x.shape}", np.cos(x))


class CachesInItsClass(Sine):
    kept: ClassVar = {}

    def backward(self, grad, x):
        return grad * self.kept.setdefault((x.shape, x.dtype), np.cos(x))


class ReadsItsSavesInForward(Sine):
    """A step with no backward keeps no saves."""

    def forward(self, x):
        self.save_for_backward(np.sin(x))
        return self.saved[0] if self.saved else np.zeros_like(x)


class InfersAnotherShape(Sine):
    def infer(self, x):
        return x.shape[::-1], x.dtype


class InfersFloat32(Sine):
    def infer(self, x):
        return x.shape, "float32"


class TinyAndWrong(Node):
    def forward(self, x):
        return 1e-9 * x

    def backward(self, grad, x):
        return -5e-9 * grad


class SinCos(Node):
    def forward(self, x):
        return np.sin(x), np.cos(x)

    def backward(self, grad, x):
        return grad[0] * np.cos(x) - grad[1] * np.sin(x)

    def infer(self, x):
        return [(x.shape, x.dtype)] * 2


def sincos(node, **options):
    def function(x):
        return Builder().add(node(), x, outputs=2)

    return verify.subject(function, drawn((3, 4)), lambda torch, x: (x.sin(), x.cos()), **options)


class TakesOneGradient(SinCos):
    def backward(self, grad, x):
        return grad[0] * np.cos(x) if grad[0].any() else -grad[1] * np.sin(x)


class CoarseSecondGradient(SinCos):
    def backward(self, grad, x):
        return grad[0] * np.cos(x) - grad[1] * np.sin(x).astype("float16")


class SecondGradientFollowsTheBatch(SinCos):
    def backward(self, grad, x):
        return super().backward((grad[0], grad[1] * (1 + 2.0**-22 * (len(x) > 20))), x)


class SecondOutputIsOff(SinCos):
    def forward(self, x):
        return np.sin(x), np.cos(x) + 0.01


class InfersOneOutputWrongly(SinCos):
    def infer(self, x):
        return [(x.shape, x.dtype), ((), x.dtype)]


WRONG = [
    (
        ulp,
        verify.subject(ThroughFloat16, drawn((3, 4))),
        "no twin it would be compared with itself",
    ),
    (invariance, verify.subject(ThroughFloat16, drawn((3, 4))), "compared with itself"),
    (invariance, sine(ScalesManyRows, drawn((1000, 4))), "1000 rows at once against 16"),
    (invariance, sine(ScalesManyRows), "1031 rows at once"),
    (invariance, sine(RoundsGradientOfManyRows, drawn((2001, 1))), "gradient of x0, 2001 rows"),
    (invariance, verify.subject(Centres, drawn((1, 4))), "no sample has two different rows"),
    (invariance, sincos(SecondGradientFollowsTheBatch), "gradient of x0 from output 1"),
    (parity, sine(SharesADict), "gradient of x0: sample 0"),
    (parity, sine(SharesAStack), "gradient of x0: sample 0"),
    (parity, sine(CachesInItself), "in a graph that is called again"),
    (parity, sine(ReadsItsSavesInForward), "sample 0.*, compiled"),
    (parity, sine(InfersAnotherShape), r"gave \(3, 4\) float32, but infer promised \(4, 3\)"),
    (parity, sincos(InfersOneOutputWrongly), r"infer promised \(3, 4\) float32, \(\) float32"),
    (gradcheck, sine(InfersFloat32), r"float64, but infer promised \(3, 4\) float32"),
    (gradcheck, verify.subject(TinyAndWrong, drawn((3, 4))), "too near the tolerance"),
    (gradcheck, sincos(TakesOneGradient), "gradient of x0: sample 0, in a graph"),
]
WRONG_BY_THE_TWIN = [
    (ulp, sine(ThroughFloat16), "forward: .* over the budget of 64"),
    (ulp, sine(ShortSeries), "forward: .* over the budget of 64"),
    (ulp, expm1(1e-9), "element 0: 0.0, expected 9.99"),
    (ulp, expm1(1.0, 1e-9, -0.5), "element 1: 0.0, expected 9.99"),
    (ulp, sincos(CoarseSecondGradient), "gradient of x0: .* output 1"),
    (invariance, sine(ThroughFloat16), "FAIL accuracy .* forward: sample 0"),
    (invariance, sincos(SecondOutputIsOff, mixes_rows="It says."), "FAIL accuracy .* output 1"),
    (oracle, sine(CachesInItsClass), "sample 0, with other numbers"),
]


@pytest.mark.parametrize(("harness", "record", "words"), WRONG)
def test_a_wrong_node_is_caught(harness, record, words):
    assert_caught(harness, record, words)


@pytest.mark.parametrize(("harness", "record", "words"), WRONG_BY_THE_TWIN)
def test_a_wrong_node_is_caught_by_its_twin(harness, record, words):
    pytest.importorskip("torch")
    assert_caught(harness, record, words)


@pytest.mark.parametrize("harness", HARNESSES)
def test_the_right_nodes_pass(harness):
    pytest.importorskip("torch")
    two = verify.subject(SinCos, drawn((3, 4)), lambda torch, x: (x.sin(), x.cos()), outputs=2)
    harness([sine(Sine), sincos(SinCos), two]).require()


def test_a_sum_that_cancels_is_not_held_to_its_own_size():
    def samples(rng):
        return [Sample(np.array([[1.0, 1e-7, -1.0], [0.3, 1e-6, -0.3]]))]

    ulp(verify.subject(lambda x: x - (x + 0.1).mean(-1, keepdims=True) + 0.1, samples)).require()


def test_a_node_may_refuse_other_numbers():
    class Normalised(Sine):
        def forward(self, x):
            if abs(x.sum() - 1) > 1e-5:
                raise ValueError("these are no probabilities")
            return np.sin(x)

    record = sine(Normalised, lambda rng: [Sample(np.array([0.25, 0.75]))])
    assert "it refused other numbers" in str(parity(record).require())


def test_a_node_inside_a_scan_is_no_reference_for_itself():
    def looped(node):
        def function(xs):
            return scan(lambda carry, x: (carry, Builder().add(node(), x)), 0.0, xs)[1]

        return verify.subject(function, drawn((3, 4)))

    assert_caught(ulp, looped(ThroughFloat16), "compared with itself")
    ulp(looped(Sine)).require()


def in_a_tuple(rng):
    return [Sample(rng.normal(size=3), (rng.normal(size=3),))]


def one_is_empty(rng):
    return [Sample(rng.normal(size=3), np.empty(0))]


@pytest.mark.parametrize(
    ("harness", "record", "words"),
    [
        (ulp, verify.subject(Sine, drawn(3)), "no twin: only its rounding is measured"),
        (parity, sine(Sine), "a node is the same on both engines"),
        (parity, expm1(1.0), "not compiled, since it has no infer"),
        (parity, sine(Sine, overrides={"float32": {"forward_atol": 9}}), "forward_atol=9"),
        (gradcheck, verify.subject(ops.relu, drawn(3, scale=-1)), "every gradient was zero"),
        (gradcheck, sine(lambda x: x * ops.stop_gradient(x)), "stop_gradient was held constant"),
        (gradcheck, verify.subject(lambda x, y: x * y[0], in_a_tuple), "tuple or dict is a const"),
        (gradcheck, verify.subject(lambda x, y: x + y.sum(), one_is_empty), "for: gradient of x1"),
    ],
)
def test_a_pass_says_what_it_could_not_check(harness, record, words):
    assert words in str(harness(record).require())
