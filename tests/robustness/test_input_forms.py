"""Input as people have it gives the bits of the clean form."""

import array

import numpy as np
import pytest
from support.models import assert_same_bits, builder, rows, tiny_mlp

from graph import GraphError, Parameter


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


def test_tensors_that_cannot_be_shared_say_why():
    torch = pytest.importorskip("torch")
    x, y = map(torch.from_numpy, rows(0).values())
    with pytest.raises(GraphError, match=r"'x'.*detach"):
        tiny_mlp().forward(x.clone().requires_grad_(), y)
    with pytest.raises(GraphError, match=r"'x'.*dtype"):
        tiny_mlp().forward(x.bfloat16(), y)
