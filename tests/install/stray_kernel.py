"""Makes a kernel read arena bytes that are not live, unless the argument is `sound`."""

import sys
from pathlib import Path

import numpy as np

from arena import Arena

sys.path.append(str(Path(__file__).parents[1]))
from support.launch import native

fault = sys.argv[1]
a = Arena("1MiB")
x = a.zeros((1, 24))
if fault == "freed":
    a.free(x)
elif fault == "killed":
    a.reset()
elif fault == "overrun":  # into the padding that rounds the block up
    x = np.lib.stride_tricks.as_strided(x, (1, 32))
native("softmax", [np.empty_like(x)], [x], [0])
