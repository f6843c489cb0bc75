"""The workloads on pinarena's CUDA engine. Every step waits for its loss."""

from collections.abc import Mapping

import cupy
import numpy as np

from steps.on_pinarena import contender_of, make_graph
from steps.workloads import Contender, Workload


def build(workload: Workload, weights: Mapping[str, np.ndarray], compiled: bool) -> Contender:
    g = make_graph(workload, weights, "cuda")
    return contender_of(g, workload, compiled)._replace(put=cupy.asarray)
