"""Each WGSL kernel against the NumPy reference, within an adapter's own limits and small ones."""

import numpy as np
import pytest
from support.on_device import assert_near_the_reference
from support.on_wgpu import new_engine

from graph.engines.wgpu.launches import LOWERINGS
from graph.verify.bits.kernel_cases import FAMILIES, cases


def ported(family):
    return [it for it in cases(family, "float32") if it.kernel in LOWERINGS and not it.formula]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_kernels_match_the_reference(family):
    assert_near_the_reference(new_engine(), ported(family), np.float32)
