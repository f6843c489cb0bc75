"""Provenance fails closed, in every harness."""

from dataclasses import replace

import numpy as np
import pytest
from support.subjects import claiming

import graph
from graph import verify
from graph.engines import _kernels
from graph.engines.numpy import NumpyEngine
from graph.engines.tensor import Tensor
from graph.verify import Report, Reports, check_batch_invariance, declare_profile, provenance
from graph.verify.engine_under_test import Candidate

SAMPLES = [np.linspace(-2, 2, n * 4, dtype="float32").reshape(n, 4) for n in (7, 3)]


@pytest.fixture(autouse=True)
def profiles(monkeypatch):
    monkeypatch.setattr(provenance, "PROFILES", dict(provenance.PROFILES))


@pytest.fixture(params=["gradcheck", "oracle", "parity", "ulp", "invariance"])
def run(request):
    if request.param == "oracle":
        pytest.importorskip("torch")

    def call(**options):
        outcome = getattr(verify, request.param)("add", **options)
        return Reports([outcome]) if isinstance(outcome, Report) else outcome

    return call


def assert_all_red(reports, words):
    assert len(reports) > 0
    for report in reports:
        assert not report
        assert words in " ".join(report.problems)


def test_it_records_what_ran(run, monkeypatch):
    monkeypatch.setenv("PINARENA_ISA", _kernels.isa())  # or ulp would run them all
    seen = run(dtype="float64", seed=7).require()[0].provenance
    assert (seen.candidate, seen.dtype, seen.seed) == ("native/float64", "float64", 7)
    assert (seen.requested_engine, seen.actual_engine, seen.device) == ("native", "native", "cpu")
    assert (seen.isa, seen.threads) == (_kernels.isa(), graph.get_num_threads())
    assert seen.launches > 0
    assert seen.fallback_reason is None


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"engine": "tpu"}, "there is no engine 'tpu'"),
        ({"engine": claiming(device=None)}, "provenance lacks device"),
        ({"engine": claiming(engine="native")}, "claims the engine native, but numpy was"),
        ({"engine": claiming(engine="mine")}, "numpy was asked for, but mine ran"),
        ({"engine": claiming(device="cuda:0")}, "claims the device cuda:0, but cpu was"),
        ({"engine": claiming(isa="sm_90")}, "compute_capability 9.0, but the CPU was"),
        ({"engine": claiming(dtype="bfloat16")}, "claims the dtype bfloat16, but float64 was"),
        ({"engine": claiming(fallback_reason="no driver")}, "did not run as asked: no driver"),
        ({"engine": claiming(emulated=True), "profile": "numpy_f64"}, "was emulated"),
        ({"engine": "numpy", "profile": "native_f64"}, "is for native, but numpy ran"),
        ({"profile": "cuda_f64"}, "is for cuda, but native ran"),
        ({"profile": "native_f32"}, "is for float32, but float64 ran"),
    ],
)
def test_absence_a_mismatch_or_a_fallback_is_red(run, options, words):
    assert_all_red(run(dtype="float64", **options), words)


def test_cuda_is_red_unless_a_real_device_ran():
    for report in verify.parity("add", engine="cuda", profile="cuda_f32"):
        seen = report.provenance
        assert report.ok == (seen.compute_capability is not None and not seen.emulated)


def test_an_engine_that_changes_half_way_is_red():
    class Flaky(NumpyEngine):
        passes = 0

        def announce(self, provenance):
            Flaky.passes += 1

        def provenance(self):
            return super().provenance() | {"isa": "avx2" if self.passes < 3 else "generic"}

    assert_all_red([verify.gradcheck("exp", engine=Flaky)], "it changed from")


def test_the_dtype_is_seen_in_the_launches_when_no_input_was_uploaded():
    candidate = Candidate("numpy", "float32")
    x, y = Tensor.of(np.ones((2, 2))), Tensor.of(np.empty((2, 2)))
    b = candidate.builder()
    engine = b.build(b.input("x") + 1).engine
    engine.launch("hadamard", [y], [x], (1.0,))
    assert "is for float32, but float64 ran" in " ".join(candidate.report("parity", []).problems)


def test_a_green_report_with_its_provenance_gone_is_red():
    report = verify.gradcheck("exp").require()
    assert_all_red([replace(report, provenance=None)], "there is no provenance")
    for field in ("actual_engine", "device", "dtype", "isa", "threads"):
        lacking = replace(report, provenance=replace(report.provenance, **{field: None}))
        assert_all_red([lacking], f"provenance lacks {field}")


def softmax(batch):
    weights = np.exp(batch["x"])
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(("dtype", "least"), [("bfloat16", 1e-3), ("float16", 1e-4)])
def test_a_pytorch_function_in_16_bits_under_its_own_profile(dtype, least):
    torch = pytest.importorskip("torch")
    declare_profile("mine", "torch", dtype)

    def check(convert, profile="mine"):
        def function(batch):
            return convert(torch.from_numpy(batch["x"])).softmax(-1)

        options = {"reference": softmax, "tolerance": "accumulating", "profile": profile}
        return check_batch_invariance(function, SAMPLES, **options)

    def narrow(x):
        return x.to(getattr(torch, dtype))

    report = check(narrow)
    assert report.ok
    seen = report.accuracy.provenance
    assert (seen.actual_engine, seen.dtype, seen.device) == ("torch", dtype, "cpu")
    assert report.accuracy.results[0].forward.max_rel > least, "far outside float32's row"
    assert not check(lambda x: narrow(3 * x)).accuracy
    assert_all_red(check(lambda x: x).reports, f"is for {dtype}, but float32 ran")
    assert_all_red(check(lambda x: x if len(x) > 1 else narrow(x)).reports, "it changed from")
    assert_all_red(check(narrow, "native_f32").reports, "is for native, but torch ran")


def with_claims(profile, function=softmax, **facts):
    options = {"profile": profile, "provenance": lambda: facts}
    return check_batch_invariance(function, SAMPLES, **options).reports


@pytest.mark.parametrize("key", ["engine", "actual_engine"])
def test_a_kernels_author_adds_what_cannot_be_observed(key):
    declare_profile("mine", "ispc", "float32", requires=["isa"])
    claims = {key: "ispc", "isa": "avx2", "threads": np.int64(4), "dtype": np.float32}
    (report,) = with_claims("mine", **claims).require()
    assert (report.provenance.actual_engine, report.provenance.isa) == ("ispc", "avx2")
    assert "(claimed, and not observed: engine, isa, threads)" in report.log()
    assert Report.from_dict(report.to_dict()) == report
    assert_all_red(with_claims("mine"), "is for ispc, but numpy ran")
    assert_all_red(with_claims("mine", **{key: "ispc"}), "provenance lacks isa")
    assert_all_red(with_claims("mine", **claims, fallback_reason="odd width"), "odd width")
    assert_all_red(with_claims("mine", **claims, emulated=True), "was emulated")


@pytest.mark.parametrize(
    ("profile", "claims", "words"),
    [
        ("cuda_f32", {"engine": "cuda", "device": "cuda:0", "isa": "sm_90"}, "but numpy ran"),
        ("native_f32", {"engine": "native", "isa": "avx2", "threads": 1}, "but numpy ran"),
        ("triton", {"engine": "triton", "device": "H100"}, "device H100, but cpu was"),
        ("triton", {"engine": "triton", "compute_capability": (9, 0)}, "9.0, but the CPU was"),
        ("numpy_f32", {"dtype": "float64"}, "dtype float64, but float32 was"),
    ],
)
def test_what_is_observed_overrules_what_a_function_claims(profile, claims, words):
    declare_profile("triton", "triton", "float32")
    reports = with_claims(profile, **claims)
    assert_all_red(reports, words)
    seen = reports[0].provenance
    assert (seen.device, seen.dtype, seen.isa, seen.compute_capability) == (
        "cpu",
        "float32",
        None,
        None,
    )


def on(*engines):
    builders = [graph.Builder(engine=engine) for engine in engines]
    graphs = [b.build(b.input("x") * 2) for b in builders]
    return lambda batch: [g.forward(batch["x"]) for g in graphs]


@pytest.mark.parametrize("module", ["torch_helpers", "jaxtyping"])
def test_an_array_is_not_given_to_a_library_whose_name_its_module_starts_with(module):
    kind = type("Array", (np.ndarray,), {"__module__": module})
    report = check_batch_invariance(lambda batch: batch["x"].view(kind), SAMPLES).invariance
    assert report.require().provenance.actual_engine == "numpy"


def test_no_claim_hides_the_engine_that_a_function_ran():
    declare_profile("triton", "triton", "float32")
    assert_all_red(with_claims("triton", on("native"), engine="triton"), "but native ran")
    assert_all_red(with_claims("native_f32", on("native"), threads=999), "claims the threads 999")
    assert_all_red(with_claims("native_f32", on("numpy", "native")), "it changed from")
    emulated = on(claiming(emulated=True))
    assert_all_red(with_claims("numpy_f32", emulated, emulated=False), "was emulated")
    fell_back = on(claiming(fallback_reason="no driver"))
    assert_all_red(with_claims("numpy_f32", fell_back, fallback_reason=None), "no driver")


@pytest.mark.parametrize(
    ("claims", "words"),
    [
        ({"fallback": "odd width"}, "unknown key 'fallback': use .*fallback_reason"),
        ({"engine": "a", "actual_engine": "b"}, "two engines, 'a' and 'b'"),
        ({"threads": "many"}, "threads='many', which is no count"),
    ],
)
def test_a_claim_that_cannot_take_effect_is_an_error(claims, words):
    with pytest.raises(ValueError, match=words):
        with_claims(None, **claims)
    with pytest.raises(AssertionError, match=words):
        verify.gradcheck("exp", engine=claiming(**claims)).require()


def test_an_engine_cannot_pass_as_a_built_in_one_by_its_name():
    class Impostor(claiming(isa="avx2", threads=1)):
        name = "native"

    assert_all_red(verify.parity("exp", engine=Impostor, profile="native_f32"), "but numpy ran")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("native_f32", "numpy", "float32"), "already named 'native_f32'"),
        (("mine", "torch", "float8"), "'float8' is not one of"),
        (("mine", "torch", "float16", ["driver"]), "no field 'driver'"),
    ],
)
def test_a_bad_profile_is_refused(arguments, words):
    with pytest.raises(ValueError, match=words):
        declare_profile(*arguments)


def test_a_program_may_still_declare_a_name_that_is_now_built_in(monkeypatch):
    monkeypatch.setitem(provenance.PROFILES, "cuda_bf16", provenance.PROFILES["cuda_bf16"])
    monkeypatch.setattr(provenance, "_MAY_BE_DECLARED", {*provenance._MAY_BE_DECLARED})
    own = verify.declare_profile("cuda_bf16", "cupy", "bfloat16")
    assert provenance.find_profile("cuda_bf16") is own
    with pytest.raises(ValueError, match="already named"):
        verify.declare_profile("cuda_bf16", "torch", "bfloat16")
