"""Gradients that are not finite, on a device, which reports a fault only later."""

import numpy as np
import pytest
from support.nonfinite import check_default, check_skips
from support.optimizers import COMPILED


@pytest.mark.parametrize(("choice", "accumulate"), [("skip", 2), ("raise", 1)])
def test_all_state_stays_as_it_was(engine, choice, accumulate):
    check_skips(engine, choice, accumulate)


@COMPILED
def test_an_optimizer_that_clips_skips(engine, compiled):
    check_default(engine, compiled, bad=np.inf)
