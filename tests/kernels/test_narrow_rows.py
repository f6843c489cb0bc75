"""The row kernels on bfloat16: the bits of float32 on the same numbers, rounded once."""

import numpy as np
import pytest
from support import rows
from support.narrow_rows import check_narrow_addend, check_narrow_rows

from graph.engines.dtypes import bfloat16

pytestmark = pytest.mark.usefixtures("isa")


def test_every_mix_of_operands_rounds_once():
    check_narrow_rows(rows.native(3))


def test_an_addend_joins_the_gradient_as_it_would_be_stored():
    check_narrow_addend(rows.native())


def test_every_bfloat16_is_read_and_every_tie_rounds_to_even():
    stored = np.arange(2**16, dtype="uint16")
    x, wide = stored.view(bfloat16()), (stored.astype("uint32") << 16).view("float32")
    rows.native()("reduce", [out := np.empty((1, 2**16), "float32")], [x[None, None]], (1, 1.0))
    assert out.tobytes() == wide.tobytes()
    for lost in (1, 0x7FFF, 0x8000, 0x8001, 0xFFFF):
        x = (wide.view("uint32") + lost).view("float32")
        rows.native()(
            "reduce", [out := np.empty((1, 2**16), bfloat16())], [x[None, None]], (1, 1.0)
        )
        with np.errstate(all="ignore"):
            assert out.tobytes() == x.astype(bfloat16()).tobytes()
