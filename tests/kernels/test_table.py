"""The tables of kernels, modes and dtypes, and the check of a launch on every engine."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from support import launch

from graph.engines import _kernels
from graph.engines.cuda.launches import LOWERINGS
from graph.engines.cuda.lowering import Lowering
from graph.engines.dtypes import (
    BOOL,
    DTYPE_TABLE,
    FLOAT32,
    FLOAT64,
    INT64,
    bfloat16,
    compute_type,
    is_float,
    promote,
)
from graph.engines.kernels import KERNELS
from graph.engines.modes import ReduceKind, SoftmaxKind
from graph.engines.numpy import kernels as reference
from graph.engines.numpy.formulas import numpy_formulas
from graph.engines.program import Program, single
from graph.engines.tensor import Spec, Tensor
from graph.verify.bits.kernel_cases import FAMILIES, cases


def lower_for_cuda(kernel, outs, ins, params):
    LOWERINGS[kernel](Lowering(1), outs, ins, params)


F, D, IDS = np.ones((1, 2), "float32"), np.ones((1, 2)), np.zeros(1, "int64")
ADD = single("add", FLOAT32, (None, None))
MISFITS = [
    ("hadamard", [F], [F, F], [1.0], r"its inputs are \(x\), but the launch has 2"),
    ("hadamard", [], [F], [1.0], r"its outputs are \(y\), but the launch has 0"),
    ("hadamard", [F], [F], [], r"its params are \(scale\), but the launch has 0"),
    ("hadamard", [F], [None], [1.0], "input x is not optional"),
    ("hadamard", [F], [D], [1.0], "input x must, like the operands before it, be float32, not"),
    ("hadamard", [IDS], [IDS], [1.0], "output y must be float32 or float64, not int64"),
    ("hadamard", [F], [F.astype("float16")], [1.0], "input x .* float16 is not in the dtype table"),
    ("hadamard", [F], [F.astype(">f4")], [1.0], "input x .* >f4 is not in the dtype table"),
    ("hadamard", [F], [F], ["1"], "param scale cannot be read: .* not str"),
    ("hadamard", [F], [F], [None], "param scale cannot be read"),
    ("arange", [IDS], [], [0, 1.0], "param step cannot be read: 'float'"),
    ("arange", [IDS], [], [2**63, 1], "param start cannot be read"),
    ("embedding", [F], [F, F], [], "input ids must be int64, not float32"),
    ("softmax", [F], [F], [3], "param kind must be a softmax_kind from 0 to 2, not 3"),
    ("norm", [F, F], [F, None, None], [0.1, 2], "param center must be a flag from 0 to 1, not 2"),
    ("map", [F], [F], [ADD], "param program has 2 inputs and 1 outputs, but .* has 1 and 1"),
    ("map", [F], [F], [None], "param program is missing"),
    ("map", [F], [F], [0], "param program cannot be read: must be a Program, not int"),
    ("map", [F], [F], [single(None, BOOL, (None,))], "param program must compute .* not bool"),
    ("matmul", [F], [F], [None], r"its inputs are \(a, b, \*extras\), but the launch has 1"),
    ("matmul", [F], [F, F, F], [None], "param program is missing"),
    ("matmul", [D], [D, D, D], [ADD], "param program must compute in float64, not float32"),
    ("matmul", [D], [F, F], [None], r"output outs\[0\] must be float32 or bfloat16, not float64"),
    ("accumulate", [F, F], [F], [1, 1], "the launch has 2 of targets but 1 of sources"),
    ("sgd", [F, None], [F, D, None], [0, 0], "its outputs are .*, but the launch has 2"),
    (
        "sgd",
        [F, None, F, IDS, F, None, F, F],
        [F, F, D, None],
        [0] * 3,
        r"output steps\[1\] must be int64",
    ),
    (
        "adamw",
        [F, None, F, F, None, F.astype(bfloat16())],
        [F, D, None],
        [0] * 3,
        r"output steps\[0\] must be .*, not bfloat16",
    ),
    ("sgd", [F, None, None, IDS], [F, F, None], [0, 0], "input hyper must be float64, not float32"),
]


@pytest.mark.parametrize("run", [launch.native, launch.numpy, lower_for_cuda])
def test_every_engine_refuses_a_launch_that_does_not_fit(run):
    for kernel, outs, ins, params, message in MISFITS:
        with pytest.raises(TypeError, match=f"^{kernel}: {message}"):
            run(kernel, outs, ins, params)


@pytest.mark.parametrize("run", [launch.native, launch.numpy])
@pytest.mark.parametrize("scale", [1, 1.0, True, np.int64(1), np.float32(1)], ids=repr)
def test_a_float_param_is_converted_and_never_reinterpreted(run, scale):
    y = np.zeros_like(F)
    run("hadamard", [y], [F], (scale,))
    assert y.tolist() == [[2, 0]]


def test_each_operand_and_param_of_each_kernel_is_checked():
    examples = {case.kernel: case for family in FAMILIES for case in cases(family, "float32")}
    for name, case in examples.items():
        kernel = KERNELS[name]
        assert kernel.check(case.outs, case.ins, case.params) in kernel.dtypes
        for it in (*kernel.outs, *kernel.ins, *kernel.params):
            items = list(getattr(case, it.group))
            place = it.place.start if it.repeated else it.place
            items[place] = np.ones(1, "int8") if it.type == "tensor" else "text"
            spoilt = replace(case, **{it.group: items})
            with pytest.raises(TypeError, match=rf"^{name}: \w+ {it.name}\b"):
                kernel.check(spoilt.outs, spoilt.ins, spoilt.params)


def test_a_tensor_needs_a_stride_for_each_axis():
    short = Tensor(None, 0, (1, 2), (1,), FLOAT32)
    with pytest.raises(TypeError, match=r"^hadamard: output y .* 2 axes but 1 strides"):
        _kernels.scratch(KERNELS["hadamard"].id, [short], [short], [1.0], 1)


def test_the_check_needs_no_memory_and_takes_an_equal_dtype():
    spec = Spec((3, 1), pickle.loads(pickle.dumps(INT64)))
    assert KERNELS["reduce"].check([spec], [spec], [ReduceKind.MAX, 1]) == INT64


def test_arguments_come_by_name_and_in_their_declared_types():
    a, b, steps, hyper = Spec((1,), FLOAT32), Spec((2,), FLOAT32), Spec((), INT64), D
    outs, ins = [a, None, None, steps, b, a, b, steps], [b, a, hyper, None]
    named = KERNELS["sgd"].arguments(outs, ins, [np.True_, 0, 1])
    assert named.pop("hyper") is hyper
    assert named == {
        "parameters": [a, b],
        "masters": [None, a],
        "buffers": [None, b],
        "steps": [steps, steps],
        "grads": [b, a],
        "squares": None,
        "maximize": True,
        "decays": [False, True],
    }
    assert KERNELS["softmax"].arguments([a], [a], [1])["kind"] is SoftmaxKind.LOG
    assert type(KERNELS["hadamard"].arguments([a], [a], [1])["scale"]) is float


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_a_row_of_the_table_is_consistent(kernel):
    assert (kernel.name in reference.KERNELS) == (kernel.name in LOWERINGS) != kernel.cpu_only
    assert not (kernel.primitive and kernel.cpu_only)
    for group in kernel.outs, kernel.ins, kernel.params:
        run = [i for i, it in enumerate(group) if it.repeated]
        assert not run or len(run) == run[-1] - run[0] + 1, "a group has one run that repeats"
    has_program = [it.type for it in kernel.params] == ["program"]
    assert has_program == (kernel.elementwise or kernel.takes_epilogue)
    assert kernel.addend is None or kernel.ins[kernel.addend].optional
    assert not (kernel.updates and kernel.cheap_to_repeat)
    assert not kernel.continued_by or KERNELS[kernel.continued_by].updates
    assert not kernel.separable or all(it.repeated for it in kernel.outs)


def test_the_dtype_table():
    assert all(info.size == dtype.itemsize for dtype, info in DTYPE_TABLE.items())
    assert all(is_float(dtype) == ("float" in dtype.name) for dtype in DTYPE_TABLE)
    assert compute_type(bfloat16()) == promote(bfloat16(), FLOAT32) == FLOAT32
    assert promote(bfloat16(), INT64) == bfloat16()
    assert (compute_type(BOOL), compute_type(FLOAT32)) == (INT64, FLOAT32)
    assert (promote(BOOL, INT64), promote(INT64, FLOAT32)) == (INT64, FLOAT32)
    assert promote(FLOAT64, FLOAT32, BOOL) == FLOAT64


@pytest.mark.parametrize(
    "use", [is_float, compute_type, promote, lambda it: single(None, it, (1,))]
)
def test_an_unknown_dtype_is_an_error(use):
    with pytest.raises(TypeError, match="float16 is not in the dtype table"):
        use(np.dtype("float16"))


@pytest.mark.parametrize(
    ("inputs", "steps", "outputs", "message"),
    [
        (17, (), (0,), "at most 16 inputs, not 17"),
        (1, (("no_such", (0,)),), (1,), "no formula no_such"),
        (1, (("add", (0,)),), (1,), "add takes 2 operands, not 1"),
        (1, (("add", (0, 1)),), (1,), "only 1 come before"),
        (1, (), (1,), "cannot store"),
    ],
)
def test_a_malformed_program_is_refused(inputs, steps, outputs, message):
    with pytest.raises(ValueError, match=message):
        Program(FLOAT32, inputs, (), steps, outputs)


def test_a_numpy_form_needs_a_formula_that_has_none():
    with pytest.raises(ValueError, match="no formula no_such"):
        numpy_formulas(no_such=np.negative)
    with pytest.raises(ValueError, match="exp has a NumPy form already"):
        numpy_formulas(exp=np.negative)


@pytest.mark.parametrize("run", [launch.native, launch.numpy])
def test_dropout_keeps_the_elements_whose_random_bits_reach_its_threshold(isa, run):
    key, draws, y = np.array([7, 3]), np.zeros((40, 50), "int64"), np.zeros((40, 50))
    run("random_bits", [draws], [key], [5])
    run("dropout", [y], [np.ones_like(y), key], [0.25, 5])
    assert 0 <= draws.min() < 2**16 and 2**24 - 2**16 < draws.max() < 2**24
    np.testing.assert_array_equal(y != 0, draws >= 2**22)
