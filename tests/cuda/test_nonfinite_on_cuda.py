"""Gradients that are not finite, on the CUDA engine, which reports a fault only later."""

import numpy as np
import pytest
from support.nonfinite import check_default, check_skips
from support.optimizers import COMPILED

pytestmark = pytest.mark.usefixtures("gpu")
pytest.importorskip("cupy")


def test_all_state_stays_as_it_was():
    check_skips("cuda", "skip", accumulate=2)


@COMPILED
def test_an_optimizer_that_clips_skips(compiled):
    check_default("cuda", compiled, bad=np.inf)
