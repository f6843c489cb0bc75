"""bfloat16 operands of the CUDA kernels."""

import numpy as np
import pytest
from support import launch
from support.narrow import assert_every_mix_rounds_once
from support.on_device import launch_on_gpu

from graph.verify.bits.kernel_cases import FAMILIES, cases


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES, ids=lambda family: family.__name__)
def test_a_narrow_launch_is_the_wide_one_rounded_once(gpu, family):
    rng = np.random.default_rng(0)
    for case in cases(family, "float32"):
        assert_every_mix_rounds_once(launch_on_gpu, case, rng)
        launch.native(case.kernel, case.outs, case.ins, case.params)  # the next case may read it
