"""The recurrence kernel, on operands that the layers never give it."""

import numpy as np
import pytest
from support import launch
from support.rows import assert_same_bits, normal, poisoned


@pytest.mark.usefixtures("isa")
@pytest.mark.parametrize("true", [2, 255])
def test_any_byte_of_a_mask_but_zero_is_true(true):
    def states(mask):
        hs = poisoned((4, 2, 5), "float64")
        inputs, weight, h = (normal(0, it, "float64") for it in [(3, 2, 15), (15, 5), (2, 5)])
        ins = [inputs, weight, None, h, None, mask.view(bool)]
        launch.native("recurrence", [None, None, hs, None], ins, [False])
        return [hs]

    mask = np.array([[1, 1], [1, 0], [0, 1]], "uint8")
    assert_same_bits(states(mask * true), states(mask))
