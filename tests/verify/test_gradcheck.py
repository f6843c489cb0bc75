"""gradcheck: green on right gradients, and red on wrong ones and on none."""

import numpy as np
import pytest
from support.models import Cube, assert_clean, assert_same_bits, builder, rows, tiny_mlp, weights
from support.subjects import WrongGradient, subject

from graph import Builder, GraphError, Node, Parameter, checkpoint, nn, ops, verify
from graph.verify import Sample, gradcheck
from graph.verify.gradcheck import MAX_ELEMENTS


def test_a_wrong_gradient_is_red_and_names_its_place():
    report = gradcheck([subject(Cube), subject(WrongGradient)])
    assert (report.passed, report.failed, report.errored) == (1, 1, 0)
    assert report["WrongGradient"].gradients["x0"].max_rel == pytest.approx(1e-3, rel=1e-3)
    assert "FAIL gradcheck WrongGradient" in report.log()
    assert "gradient of x0: sample " in report.log()


def test_a_float32_graph_is_checked_in_float64_and_left_as_it_was():
    g = tiny_mlp(Cube)
    g.forward(**rows(0))
    g.backward()
    before = weights(g), [p.grad.copy() for p in g.parameters()]
    report = gradcheck(g, **rows(1)).require()
    assert list(report["graph"].gradients) == ["x", *(p.name for p in g.parameters())]
    assert report.provenance.dtype == "float64"
    assert_same_bits((weights(g), [p.grad for p in g.parameters()]), before)
    assert_clean(g.arena)


def test_a_fault_shows_in_the_gradients_below_it_and_in_no_others():
    gradients = gradcheck(tiny_mlp(WrongGradient), **rows(0))["graph"].gradients
    red = {name for name, diff in gradients.items() if not diff.ok}
    assert red == {"x", "first.weight", "first.bias"}


@pytest.mark.parametrize("check", [False, True])
def test_dropout_checkpoints_stops_and_running_statistics(check):
    b, norm = Builder(check=check), nn.BatchNorm2d(2)
    x = b.input("x")
    hidden = checkpoint(lambda x: ops.dropout(b.add(Cube(), norm(x)), 0.3), x)
    g = b.build(hidden * ops.stop_gradient(x))
    before = weights(g), g.rng.read()
    gradcheck(g, x=np.random.default_rng(0).normal(size=(3, 2, 2, 2))).require()
    assert_same_bits((weights(g), g.rng.read()), before)


def test_every_output_is_checked():
    b = builder()
    x = b.input("x")
    assert not gradcheck(b.build(x.sum(), b.add(WrongGradient(), x)), x=np.ones(3))


def test_one_wrong_element_of_a_large_tensor_is_found():
    class OneWrong(Cube):
        def backward(self, grad, x):
            (right,) = super().backward(grad, x)
            right[1] *= 2
            return (right,)

    b = builder()
    g = b.build(b.add(OneWrong(), b.input("x")))
    assert "along random directions" in gradcheck(g, x=np.ones(40 * MAX_ELEMENTS)).log()


def test_a_node_that_ignores_strides_is_red():
    class AssumesRowMajor(Cube):
        def backward(self, grad, x):
            return (3 * self.saved[0] * grad.ravel("K").reshape(x.shape),)

    assert "transposed with gaps" in gradcheck(subject(AssumesRowMajor)).log()


def test_nan_on_both_sides_is_red():
    b = builder()
    assert not gradcheck(b.build(ops.sqrt(b.input("x"))), x=np.array([1.0, -1.0]))


def test_a_node_that_computes_in_float32_is_told_so():
    class Narrow(Node):
        def forward(self, x):
            return x.astype("float32")

    assert "too coarse" in gradcheck(subject(Narrow)).log()


def test_checking_no_gradient_is_red_unless_there_is_none_to_have():
    b, frozen = builder(), Parameter(np.ones((3, 2)), requires_grad=False)
    g = b.build(ops.embedding(b.input("ids"), frozen))
    assert "no gradient was checked" in gradcheck(g, ids=[0, 1]).log()
    for given in ([1.0, 2.0], np.arange(3)):
        record = verify.subject(Cube, lambda rng, given=given: [Sample(given)])
        assert not gradcheck(record)
    assert not gradcheck(verify.subject(Cube, lambda rng: []))
    gradcheck(["less", "logical_and", "arange", "astype", "stop_gradient"]).require()


def test_a_wrong_call_raises():
    with pytest.raises(GraphError, match="input 'y' is missing"):
        gradcheck(tiny_mlp(), x=rows(0)["x"])
    with pytest.raises(ValueError, match="float64, not float32"):
        gradcheck("exp", dtype="float32")
