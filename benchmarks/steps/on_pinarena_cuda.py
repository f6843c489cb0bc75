"""The workloads on pinarena's CUDA engine. Every step waits for its loss."""

from collections.abc import Mapping

import cupy
import numpy as np

from arena import Arena
from graph import Builder
from steps.on_pinarena import contender_of, make_graph
from steps.workloads import Contender, Workload

CAPACITY = "2GiB"  # all contenders are on the GPU at once


def build(workload: Workload, weights: Mapping[str, np.ndarray], compiled: bool) -> Contender:
    g = make_graph(workload, weights, Builder(Arena(CAPACITY, device="cuda"), "cuda"))
    return contender_of(g, workload, compiled)._replace(put=cupy.asarray)
