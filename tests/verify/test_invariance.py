"""invariance: green on our engine and on row-wise functions, red on whatever sees its batch."""

import numpy as np
import pytest
from support.models import Cube, builder
from support.subjects import samples, subject

from graph import Parameter, ops, verify
from graph.verify import (
    ForwardInvarianceReport,
    InvarianceError,
    Keyed,
    assert_forward_batch_invariant,
    assert_gradient_batch_invariant,
    build_config_matrix,
    check_batch_invariance,
    invariance,
)
from graph.verify.layouts import Workload

RNG = np.random.default_rng(0)
SAMPLES = [RNG.standard_normal((n, 6), np.float32) for n in (7, 1, 12)]
WITH_UPSTREAM = [{"x": x, "upstream": x[::-1]} for x in SAMPLES]
WEIGHT = RNG.standard_normal((6, 6), np.float32)


def square(batch):
    return batch["x"] * batch["x"]


def failing(report):
    return {row.transform for row in report.rows if not row.passed}


def test_the_fixed_workloads_have_the_same_bits_and_are_accurate():
    same, close = invariance(["log_probabilities", "gpt", "gpt_gradients"]).require()
    assert (same.harness, close.harness) == ("invariance", "accuracy")
    assert {diff.max_abs for it in same.results for diff in it.diffs.values()} == {0}
    assert same["gpt_gradients"].gradients["hidden"].compared > 0
    assert "chunking" in {row["transform"] for row in same["gpt"].details["rows"]}
    assert 0 < close["gpt"].forward.max_abs < 1e-4


def test_the_matrix_has_every_layout_with_packing_first():
    shapes = {
        config.name: [batch.samples.shape for batch in Workload(SAMPLES).batches(config, 0)]
        for config in build_config_matrix(chunk_size=8)
    }
    assert list(shapes.items()) == [
        ("batch/whole/packed", [(1, 20)]),
        ("alone/whole/packed", [(1, 7), (1, 1), (1, 12)]),
        ("batch/whole/left-padded", [(3, 14)]),
        ("batch/whole/right-padded", [(3, 14)]),
        ("permuted/whole/packed", [(1, 20)]),
        ("batch/chunks of 8/packed", [(1, 8), (1, 8), (1, 4)]),
        ("alone/chunks of 8/packed", [(1, 7), (1, 1), (1, 8), (1, 4)]),
        ("batch/chunks of 8/left-padded", [(3, 8), (3, 6)]),
        ("batch/chunks of 8/right-padded", [(3, 8), (3, 6)]),
    ]


def test_a_numpy_function_is_green_with_a_row_for_each_pair():
    report = assert_forward_batch_invariant(square, SAMPLES, reference=square)
    assert isinstance(report, ForwardInvarianceReport)
    assert report.invariance.provenance.actual_engine == "numpy"
    *pairs, accuracy = report.rows
    assert [row.configs[0] for row in pairs] == [it.name for it in build_config_matrix()]
    assert {(row.tensor, row.configs[1], row.max_abs) for row in pairs} == {
        ("output", "batch/whole/packed", 0)
    }
    assert accuracy.transform == "precision"
    assert 0 < accuracy.mean_abs < accuracy.max_abs < 1e-6
    assert 0 < accuracy.max_rel <= 2**-24


def test_a_function_that_depends_on_the_batch_is_red():
    with pytest.raises(InvarianceError, match=r"sample \d, position \d") as caught:
        assert_forward_batch_invariant(lambda batch: batch["x"] / batch["x"].max(), SAMPLES)
    assert {"batch size", "chunking"} <= failing(caught.value.report)
    assert not {"repetition", "permutation", "padding"} & failing(caught.value.report)


def test_one_last_place_is_red_with_its_accuracy_green():
    def nudged(batch):
        return square(batch) if batch.valid.all() else np.nextafter(square(batch), np.float32(99))

    report = check_batch_invariance(nudged, SAMPLES, reference=square)
    assert failing(report) == {"padding", "chunking and padding"}
    assert (report.ok, report.accuracy.ok) == (False, True)


def test_an_invariant_function_that_is_wrong_fails_accuracy_alone():
    report = check_batch_invariance(lambda b: square(b) * 1.01, SAMPLES, reference=square)
    assert (report.ok, report.invariance.ok, report.accuracy.ok) == (False, True, False)


def test_a_reference_that_is_no_better_than_the_function_is_red():
    def narrow(batch):
        return square(batch).astype("float32")

    assert "only rounding is measured" in str(
        check_batch_invariance(square, SAMPLES, reference=square)
    )
    wide = [x.astype("float64") for x in SAMPLES]
    for given, reference, words in (SAMPLES, narrow, "only float32"), (wide, square, "itself, in"):
        report = check_batch_invariance(square, given, reference=reference)
        assert (report.invariance.ok, report.accuracy.ok) == (True, False)
        assert words in report.accuracy.results[0].faults[0]


def test_each_output_has_the_tolerance_of_its_own_dtype():
    def reference(batch):
        return batch["x"], batch["x"], square(batch)

    def function(batch):
        half = batch["x"].astype("float16")
        return half, half, square(batch) * np.float32(1.002)

    report = check_batch_invariance(function, SAMPLES, reference=reference)
    assert [row.tensor for row in report.rows if not row.passed] == ["output 2"]


def test_what_could_not_be_checked_is_said():
    report = check_batch_invariance(
        lambda b: {"y": square(b), "z": b["x"] * np.nan}, SAMPLES, tolerance="elementwise"
    )
    assert "z has no finite value; the tolerance was not used" in str(report)


def keyed(pick):
    def function(batch):
        flat = batch.samples.ravel(), batch.positions.ravel(), square(batch).reshape(-1, 6)
        return Keyed(*(part[pick(np.arange(batch.samples.size))] for part in flat))

    return function


def test_keyed_outputs_may_come_in_any_order():
    assert_forward_batch_invariant(keyed(np.flip), SAMPLES, reference=square)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (keyed(lambda i: i[:-1]), "missing key (sample 2, position 11)"),
        (keyed(lambda i: np.r_[i, 0]), "extra key (sample 0, position 0)"),
        (lambda b: Keyed(b.samples, b.positions + 1, b["x"]), "extra key (sample 0, position 7)"),
        (lambda b: b["x"][:, 1:], "missing keys: shape (1, 19, 6)"),
        (lambda b: np.tile(b["x"], (2, 1, 1)), "extra keys: shape (2, 20, 6)"),
        (lambda b: {"y": b["x"]} | ({} if b.valid.all() else {"z": b["x"]}), "only one side has"),
        (lambda b: b["x"] * np.nan, "no finite value was compared"),
        (lambda b: {}, "no finite value was compared"),
        (lambda b: b["y"], "KeyError"),
    ],
)
def test_missing_and_extra_keys_and_empty_answers_are_red(function, words):
    report = check_batch_invariance(function, SAMPLES)
    assert not report
    assert words in str(report)


def attending(masked):
    b = builder()
    x = b.input("x", requires_grad=True) @ Parameter(WEIGHT)
    return b.build(ops.attention(x, x, x, 2, causal=True, mask=b.input("mask") if masked else None))


def test_a_graph_is_green_with_its_mask_and_red_without():
    assert_gradient_batch_invariant(attending(True), WITH_UPSTREAM, profile="native_f32")
    with pytest.raises(InvarianceError, match="gradient of x"):
        assert_gradient_batch_invariant(attending(False), WITH_UPSTREAM)


def test_a_compiled_step_is_seen_to_run_on_its_engine():
    b = builder()
    step = b.build(b.input("x") @ Parameter(WEIGHT)).compile()
    assert_forward_batch_invariant(lambda batch: step(batch["x"]), SAMPLES, profile="native_f32")


def test_a_callables_gradients():
    def with_gradient(scale):
        return lambda b: {"y": square(b), "gradient of x": 2 * b["x"] * b["upstream"] * scale(b)}

    assert_gradient_batch_invariant(with_gradient(lambda batch: 1), WITH_UPSTREAM)
    with pytest.raises(InvarianceError, match="gradient of x"):
        assert_gradient_batch_invariant(with_gradient(lambda b: 1 / b.valid.size), WITH_UPSTREAM)
    with pytest.raises(InvarianceError, match="no gradient was checked"):
        assert_gradient_batch_invariant(square, WITH_UPSTREAM)


def test_a_node_whose_rounding_follows_its_batch_is_red():
    class RoundsBySize(Cube):
        def forward(self, x):
            exact = super().forward(x)
            return np.nextafter(exact, 99) if len(x) > 20 else exact

    same, close = invariance([subject(Cube), subject(RoundsBySize)])
    assert [result.status for result in same.results] == ["passed", "failed"]
    assert close.ok


def test_a_node_that_mixes_rows_must_say_so():
    def centre(x):
        return x - x.mean(axis=0)

    assert "mixes_rows" in str(invariance(verify.subject(centre, samples)))
    assert not invariance(verify.subject(centre, samples))
    invariance(verify.subject(centre, samples, mixes_rows="It subtracts the mean.")).require()


@pytest.mark.parametrize(
    ("samples", "options", "words"),
    [
        (SAMPLES[:1], {}, "at least two samples"),
        ([SAMPLES[0], SAMPLES[0][:0]], {}, "sample 1"),
        ([{"x": SAMPLES[0]}, {"y": SAMPLES[0]}], {}, "sample 1"),
        ([SAMPLES[0], SAMPLES[0][:, :2]], {}, "sample 1"),
        ([SAMPLES[0], SAMPLES[0].astype("float64")], {}, "sample 1"),
        (SAMPLES, {"configs": [verify.Config()]}, "needs a layout"),
        (SAMPLES, {"configs": [verify.Config(chunk_size=20)]}, "needs a layout"),
        (SAMPLES, {"seed": 1.5}, "seed must be a whole number"),
        (SAMPLES, {"tolerance": "loose"}, "no tolerances for 'loose'"),
        (SAMPLES, {"profile": "tpu"}, "no profile 'tpu'"),
    ],
)
def test_a_wrong_call_raises(samples, options, words):
    with pytest.raises(ValueError, match=words):
        check_batch_invariance(square, samples, **options)
