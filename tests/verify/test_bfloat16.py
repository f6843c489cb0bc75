"""The five harnesses in bfloat16: green for one rounding, and red for the usual faults."""

import numpy as np
import pytest
from support.models import Cube, builder
from support.subjects import HARNESSES, KeepsAField, assert_caught, drawn, samples, subject

from graph import Node, Parameter, ops, verify
from graph.engines.dtypes import FLOAT32, bfloat16
from graph.engines.native import NativeEngine
from graph.engines.numpy import NumpyEngine
from graph.engines.tensor import Tensor
from graph.verify import Report, Reports, UlpCase, check_batch_invariance
from graph.verify.__main__ import main
from graph.verify.op_under_test import records
from graph.verify.run_sample import trials

NARROW = {"dtype": "bfloat16"}


@pytest.fixture(params=HARNESSES, ids=lambda harness: harness.__name__)
def harness(request):
    pytest.importorskip("torch")  # for the twins
    return request.param


def truncated(x):
    return (np.asarray(x, FLOAT32).view("u4") >> 16).astype("u2").view(bfloat16())


class Truncating(NumpyEngine):
    def launch(self, kernel, outs, ins, params):
        if outs[0].dtype != bfloat16():
            return super().launch(kernel, outs, ins, params)
        wide = np.empty(outs[0].shape, FLOAT32)
        super().launch(kernel, [Tensor.of(wide), *outs[1:]], ins, params)
        self.view(outs[0])[...] = truncated(wide)


class Product(Node):
    """It sums in the dtype that `sums` gives for its operands'."""

    scale = 1.0

    def sums(self, dtype):
        return np.promote_types(dtype, FLOAT32)

    def product(self, a, b):
        total = np.zeros((len(a), b.shape[1]), self.sums(a.dtype))
        for column, row in zip(a.T.astype(total.dtype), b.astype(total.dtype)):
            total += column[:, None] * row
        return total

    def forward(self, x, w):
        return self.product(x, w).astype(x.dtype)

    def backward(self, grad, x, w):
        scale = self.scale if x.dtype == bfloat16() else 1.0
        return scale * self.product(grad, w.T), self.product(x.T, grad)


class SumsInBfloat16(Product):
    def sums(self, dtype):
        return dtype


class WrongInBfloat16(Product):
    scale = 1.01


def product(node):
    return verify.subject(
        node, drawn((3, 6), (6, 5)), lambda torch, x, w: x @ w, tolerance="accumulating"
    )


def test_built_in_ops_are_green_and_are_seen_to_run_in_bfloat16(harness, tmp_path):
    path = tmp_path / "reports.json"
    ops = ["--op", "exp", "divide", "softmax", "less"]
    assert main([harness.__name__, *ops, "--dtype", "bfloat16", "--json", str(path)]) == 0
    seen = {(it.profile.name, it.provenance.dtype) for it in verify.read_reports(path)}
    assert seen == {("native_bf16", "bfloat16")}


def test_the_profile_gives_the_dtype(harness):
    outcome = harness("square", engine="stress", profile="stress_bf16").require()
    reports = Reports([outcome]) if isinstance(outcome, Report) else outcome
    assert {report.provenance.dtype for report in reports} == {"bfloat16"}


@pytest.mark.parametrize("op", ["log", "matmul"])
def test_an_engine_that_truncates_is_red(harness, op):
    assert_caught(harness, op, f"FAIL .* {op} .*expected", engine=Truncating, **NARROW)


def test_a_node_is_green_only_if_it_sums_in_float32(harness):
    harness(product(Product), **NARROW).require()
    assert_caught(harness, product(SumsInBfloat16), "gradient of x0: .*expected", **NARROW)


def test_a_gradient_that_is_wrong_only_in_bfloat16_is_red(harness):
    assert_caught(harness, product(WrongInBfloat16), "gradient of x0: .*expected", **NARROW)


def test_gradcheck_still_takes_differences_for_a_gradient_that_is_wrong_in_every_dtype():
    class Wrong(Product):
        def backward(self, grad, x, w):
            return [1.001 * it for it in super().backward(grad, x, w)]

    assert_caught(verify.gradcheck, product(Wrong), "sample 0, in float64", **NARROW)


def test_a_rounded_save_widens_only_the_limits_of_its_gradient():
    found = {
        record.name: next(trials(record, "bfloat16", 0))
        for record in records(["exp", "log", subject(Cube), product(Product)])
    }
    assert [name for name, trial in found.items() if trial.rounded_saves] == ["exp", "Cube"]
    assert found["exp"].limits.forward == found["log"].limits.forward

    class Wrong(Cube):
        def backward(self, grad, x):
            return ((3.15 if x.dtype == bfloat16() else 3) * self.saved[0] * grad,)

    verify.gradcheck(subject(Cube), **NARROW).require()
    assert_caught(verify.gradcheck, subject(Wrong), "gradient of x0", **NARROW)


def test_a_function_that_rounds_several_times_must_say_so(harness):
    def chain(x):
        return ops.log(x * x + 1) * x

    def twin(torch, x):
        return torch.log(x * x + 1) * x

    if harness is not verify.gradcheck:  # which judges no values
        words = 'for several, give tolerance="model"'
        assert_caught(harness, verify.subject(chain, samples, twin), words, **NARROW)
    harness(verify.subject(chain, samples, twin, tolerance="model"), **NARROW).require()


def test_pytorch_code_gets_bfloat16_tensors(harness):
    seen = set()

    def sine(x):
        seen.add(str(x.dtype))
        return x.sin()

    def twin(torch, x):
        return (x - torch.pi / 2).cos()

    torch = pytest.importorskip("torch")
    module = type("Sine", (torch.nn.Module,), {"forward": staticmethod(sine)})()
    harness(verify.subject(module, samples, twin), **NARROW).require()
    assert "torch.bfloat16" in seen


def test_parity_finds_a_lost_save_and_a_call_that_differs_by_one_bit():
    plain, reset = verify.parity(subject(KeepsAField, tolerance="model"), **NARROW)
    assert (plain.ok, reset.ok) == (True, False)

    class Drifts(Cube):
        calls = 0

        def forward(self, x):
            self.calls += 1
            y = super().forward(x)
            return y if self.calls == 1 else np.nextafter(y, np.zeros_like(y))

    record = subject(Drifts, tolerance="model")
    assert_caught(verify.parity, record, r"against its first call.*\(bits 0x", **NARROW)


def test_ulp_sweeps_every_value_and_keeps_a_users_budget():
    details = verify.ulp("tanh", **NARROW).require()[0]["tanh sweep"].details
    assert details["points"] == 2**16
    assert 0.49 < details["max_ulps"] <= details["budget"] < 0.501

    def case(**options):
        points = np.linspace(1, 2, 50)
        return UlpCase(
            "cube", 4, lambda x: x * x * x, lambda x: (x**3, 3 * x * x), points, **options
        )

    verify.ulp(case(), **NARROW).require()
    assert_caught(verify.ulp, case(bfloat16_budget=0.5), "over the budget of 0.5", **NARROW)
    with pytest.raises(ValueError, match="the budget must be finite"):
        case(bfloat16_budget=-1)


@pytest.mark.parametrize("held", ["float32", "bfloat16"])
def test_gradcheck_of_a_graph(held):
    def graph(node):
        b, rng = builder(), np.random.default_rng(0)
        w = Parameter(rng.normal(size=(6, 5)).astype(held), "w")
        return b.build(ops.tanh(b.add(node, b.input("x"), w)).astype(held))

    x, wrong = np.random.default_rng(1).normal(size=(3, 6)) / 4, WrongInBfloat16()
    wrong.scale = 1.2
    report = verify.gradcheck(graph(Product()), x=x, **NARROW).require()
    assert report.provenance.dtype == "bfloat16"
    verify.gradcheck(graph(wrong), x=x).require()
    assert_caught(verify.gradcheck, graph(wrong), "gradient of x: graph in bfloat16", x=x, **NARROW)


def test_the_workloads_have_the_same_bits_in_every_way():
    same, close = verify.invariance(["gpt", "gpt_step"], **NARROW).require()
    transforms = {row["transform"] for it in same.results for row in it.details["rows"]}
    assert {"batch size", "chunking", "padding", "threads", "compilation", "replay"} <= transforms
    assert close["gpt"].forward.max_abs > 1e-3, "far outside float32's row"


def test_a_step_that_changes_with_the_thread_count_is_red():
    class Uneven(NativeEngine):
        def launch(self, kernel, outs, ins, params):
            super().launch(kernel, outs, ins, params)
            if kernel == "matmul" and self.threads == 5:
                self.view(outs[0])[...] *= 1.01

    same, _ = verify.invariance("gpt_step", engine=Uneven, **NARROW)
    failed = {row["configs"][0] for row in same["gpt_step"].details["rows"] if not row["passed"]}
    assert failed == {"5 threads"}


@pytest.mark.parametrize(("dtype", "truncation_passes"), [("bfloat16", False), ("float32", True)])
def test_a_function_of_a_batch_is_held_to_one_rounding_on_bfloat16_samples(
    dtype, truncation_passes
):
    given = [np.random.default_rng(n).normal(size=(n, 8)).astype(dtype) for n in (7, 3)]

    def accurate(convert):
        return check_batch_invariance(
            lambda batch: convert(np.exp(batch["x"].astype(FLOAT32))),
            given,
            reference=lambda batch: np.exp(batch["x"]),
            tolerance="elementwise",
        ).ok

    assert accurate(lambda y: y.astype(bfloat16()))
    assert accurate(truncated) == truncation_passes
