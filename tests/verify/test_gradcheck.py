"""gradcheck: green on right gradients, and red on wrong ones and on none."""

import sys

import numpy as np
import pytest
from support.models import Cube, assert_clean, assert_same_bits, builder, rows, tiny_mlp, weights
from support.subjects import WrongGradient, subject

from graph import Builder, GraphError, Node, Parameter, checkpoint, nn, ops, verify
from graph.core.registry import REGISTRY
from graph.ops.view import Transpose
from graph.verify import Report, Sample, gradcheck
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


@pytest.mark.parametrize("name", sorted(REGISTRY))
def test_every_op_has_right_second_derivatives(name, monkeypatch):
    # These thin out only the check of first derivatives, which the oracle's tests make in full.
    for limit, value in {"MAX_ELEMENTS": 1, "DIRECTIONS": 1, "LAYOUTS": ["contiguous"]}.items():
        monkeypatch.setattr(sys.modules["graph.verify.gradcheck"], limit, value)
    result = gradcheck(name).require()[name]
    assert result.gradients.keys() <= result.second_derivatives.keys()


def test_a_rule_that_is_not_its_backward_is_red(monkeypatch):
    rule = Transpose.vjp
    monkeypatch.setattr(Transpose, "vjp", lambda *args: [rule(*args)[0] * 1.001])
    assert "ops.grad against backward" in gradcheck("transpose").log()


class CubeWithVjp(Cube):
    def vjp(self, grad, x):
        return 3 * x * x * grad


class FlatInItsInput(Cube):
    def vjp(self, grad, x):
        return 3 * x * ops.stop_gradient(x) * grad


class FlatInItsGradient(Cube):
    def vjp(self, grad, x):
        return 3 * x * x * ops.stop_gradient(grad)


@pytest.mark.parametrize(
    ("node", "red"),
    [(CubeWithVjp, []), (FlatInItsInput, ["x0"]), (FlatInItsGradient, ["the seed of output 0"])],
)
def test_a_wrong_second_derivative_is_red_though_the_first_is_right(node, red):
    report = gradcheck(subject(node))
    (result,) = report.results
    assert result.gradients["x0"].ok
    assert [name for name, diff in result.second_derivatives.items() if not diff.ok] == red
    assert report.ok == Report.from_dict(report.to_dict()).ok == (not red)
    assert ("second derivative for" in report.log()) == bool(red)


def test_a_node_with_no_vjp_passes_with_a_note_and_a_built_in_op_does_not(monkeypatch):
    assert "no second derivative" in gradcheck(subject(Cube)).require().log()
    monkeypatch.delattr(Transpose, "vjp")
    assert "neither a definition nor a vjp" in gradcheck("transpose")["transpose"].error


def test_a_subject_with_a_parameter_has_second_derivatives_for_it():
    w = Parameter(np.array([0.5, 2.0]), "w")
    record = verify.subject(lambda x: ops.sin(x * w), lambda rng: [Sample(rng.normal(size=2))])
    (result,) = gradcheck(record).require().results
    assert result.second_derivatives["w"].compared == 2


def test_a_report_with_no_second_derivatives_is_read():
    data = gradcheck("exp").to_dict()
    del data["results"][0]["second_derivatives"]
    assert Report.from_dict(data).ok


def test_a_wrong_call_raises():
    with pytest.raises(GraphError, match="input 'y' is missing"):
        gradcheck(tiny_mlp(), x=rows(0)["x"])
    with pytest.raises(ValueError, match=r"floats of an engine are .* not 'float16'"):
        gradcheck("exp", dtype="float16")
