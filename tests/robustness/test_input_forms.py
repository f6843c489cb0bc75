"""Input as people have it gives the bits of the clean form."""

import array

import numpy as np
import pytest
from support.models import assert_same_bits, builder, rows, tiny_mlp

from graph import GraphError, Parameter, ops


def unaligned(x):
    moved = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), offset=1)
    moved[...] = x
    return moved


def mapped(x, tmp_path):
    np.save(tmp_path / f"{x.dtype}.npy", x)
    return np.load(tmp_path / f"{x.dtype}.npy", mmap_mode="r")


FORMS = {
    "list": lambda x, _: x.tolist(),
    "list of arrays": lambda x, _: list(x),
    "fortran": lambda x, _: np.asfortranarray(x),
    "negative strides": lambda x, _: x[::-1].copy()[::-1],
    "stepped": lambda x, _: np.repeat(x, 2, axis=-1)[..., ::2],
    "big-endian": lambda x, _: x.astype(x.dtype.newbyteorder(">")),
    "unaligned": lambda x, _: unaligned(x),
    "read-only": lambda x, _: np.broadcast_to(x, x.shape),
    "mapped": mapped,
    "memoryview": lambda x, _: memoryview(x),
    "nothing masked": lambda x, _: np.ma.masked_array(x),
    "wide": lambda x, _: x.astype("float64" if x.dtype.kind == "f" else "uint64"),
    "widest": lambda x, _: x.astype(np.longdouble if x.dtype.kind == "f" else np.longlong),
    "tensor": lambda x, _: pytest.importorskip("torch").from_numpy(x),
}


def results(batch, compiled):
    g = tiny_mlp()
    step = g.compile(backward=True) if compiled else lambda **b: (g.forward(**b), g.backward())[0]
    step(**rows(1))  # a compiled step then has a plan, and tries its shortcut first
    return [step(**batch), *(p.grad for p in g.parameters())]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_every_lossless_form(form, compiled, tmp_path):
    clean = rows(0)
    given = {name: FORMS[form](x, tmp_path) for name, x in clean.items()}
    assert_same_bits(results(given, compiled), results(clean, compiled))
    forward = tiny_mlp().compile()
    assert_same_bits(forward(**clean), forward(**given))


@pytest.mark.parametrize("code", "bBhHiIlLqQ")
def test_any_integer_type_for_ids(code):
    clean = rows(0)
    assert_same_bits(
        results(clean | {"y": array.array(code, clean["y"])}, True), results(clean, True)
    )


def test_the_casting_rules():
    def dtypes(x, y, *parameters, declared=None):
        b = builder()
        outputs = b.build(b.input("x", declared), b.input("y"), *parameters).forward(x, y)
        return [str(output.dtype) for output in outputs[:2]]

    half, single, double = (np.ones(1, dtype) for dtype in ("f2", "f4", "f8"))
    assert dtypes(half, double) == ["float32", "float64"]
    assert dtypes(0.5, single) == ["float32", "float32"]
    assert dtypes(0.5, [True]) == ["float64", "bool"]
    assert dtypes(double, 3, Parameter(single)) == ["float32", "int64"]
    assert dtypes(double, double, Parameter(single), declared="float64") == ["float64", "float32"]
    assert dtypes([2.0], single, Parameter(double), declared="int32") == ["int64", "float64"]


class Sharded:
    """As a JAX array over several devices does, it offers DLPack and then refuses it."""

    refusal = BufferError("to_dlpack can only pack a dlpack tensor on a singular device")

    def __init__(self, x):
        self._x, self.dtype = x, x.dtype

    def __dlpack__(self, **options):
        raise self.refusal

    def __array__(self, dtype=None, copy=None):
        return self._x


class Arrow(Sharded):
    """Its bools are bits, which DLPack lacks, and it has no `dtype`."""

    refusal = TypeError("Bit-packed boolean data type not supported by DLPack.")

    def __init__(self, x):
        self._x = x


class OnlyDlpack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class Sparse:
    """NumPy takes a sparse array of SciPy's for one object."""

    def __init__(self, x):
        self._x, self.dtype = x, x.dtype

    def toarray(self):
        return self._x


def tensor(x):
    return pytest.importorskip("torch").tensor(x)


def narrow(name):
    return lambda x: x.astype(getattr(pytest.importorskip("ml_dtypes"), name))


def swapped(x):
    return x.view("u2").byteswap().view(x.dtype.newbyteorder())


def negated(t):
    return pytest.importorskip("torch")._neg_view(-t)


FOREIGN = {
    "sharded": Sharded,
    "arrow": Arrow,
    "only DLPack": OnlyDlpack,
    "sparse": Sparse,
    **{name: narrow(name) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2")},
    "byte-swapped bfloat16": lambda x: swapped(narrow("bfloat16")(x)),
    "bfloat16 tensor": lambda x: tensor(x).bfloat16(),
    "negative bit": lambda x: negated(tensor(x)),
    "part of a conjugate": lambda x: tensor(x * np.complex64(-1j)).conj().imag,
    "requires grad": lambda x: tensor(x).requires_grad_() * 1,
    "sparse tensor": lambda x: tensor(x).to_sparse(),
    "list of such tensors": lambda x: [*negated(tensor(x).bfloat16())],
}
VALUES = np.array([[1, -2, 3], [0.5, 0, -6]], "float32")


@pytest.mark.parametrize("form", FOREIGN)
def test_arrays_of_other_libraries_wherever_an_array_goes(form):
    given, b, p = FOREIGN[form](VALUES), builder(), Parameter(np.ones_like(VALUES))
    g = b.build(b.input("x", requires_grad=True) * p)
    step, constant = g.compile(), builder().build(p * given)
    for _ in range(3):  # walked, recorded and warm, after plain arrays of the same shape
        g.forward(VALUES), step(VALUES)
        found = [step(given), g.forward(given), g.backward(given)["x"], constant.forward()]
        assert_same_bits(found, [VALUES] * 4)
    p.data = p.grad = given
    assert_same_bits([p.data, p.grad], [VALUES] * 2)
    held = "bfloat16" if "bfloat16" in form else "float32"
    assert_same_bits(Parameter(given).data, VALUES.astype(held))


@pytest.mark.parametrize("dtype", ["bool", "float32", "float64"])
def test_an_array_with_no_dtype_attribute_keeps_its_dtype(dtype):
    x, b = VALUES.astype(dtype), builder()
    g = b.build(b.input("x"), ops.ones((), "float32") * Arrow(x))
    for run in (g.forward, g.compile()):
        assert_same_bits(run(Arrow(x)), [x, np.float32(1) * x])
    assert Parameter(Arrow(x)).dtype == Parameter(x).dtype


def test_narrow_integers_and_floats_do_not_share_a_plan():
    b = builder()
    step = b.build(b.input("x")).compile()
    for name, held in [("int4", "int64"), ("float8_e5m2", "float32"), ("bfloat16",) * 2] * 2:
        assert_same_bits(step(narrow(name)(VALUES[0])), VALUES[0].astype(held))


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        (lambda x: np.ma.masked_less(x, 0), "masked entries"),
        (lambda x: [*np.ma.masked_less(x, 0)], "masked entries"),
        (lambda x: tensor(x * 1j).conj(), "dtype complex"),
        (lambda x: tensor(x).to("meta"), "meta tensor"),
        (lambda x: Arrow(np.array([True, None])), "dtype object"),
    ],
)
def test_what_has_no_real_values_says_why(form, cause):
    b = builder()
    with pytest.raises(GraphError, match=f"input 'x'.*{cause}"):
        b.build(b.input("x")).forward(form(VALUES))
