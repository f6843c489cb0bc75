"""Run by test_updates_over_ranks.py under `mpiexec -n 2`."""

import numpy as np
import pytest
from mpi4py import MPI
from support.models import assert_same_bits, builder, weights
from support.optimizers import everything
from support.tables import lookups, table_model

from graph import GraphError, Parameter, nn, ops, optim

comm = MPI.COMM_WORLD
rank = comm.Get_rank()

for accumulate in 1, 2:
    w, average = Parameter(np.ones(1)), nn.Buffer(np.full(1, rank, float))
    log, count, b = nn.Buffer(np.zeros(4)), nn.Buffer(0), builder()
    logged = ops.update_slice(log, b.input("x"), count)
    loss = (w * logged.max() * ops.embedding(b.input("id"), np.ones((1, 1)))).sum()
    g = b.build(loss, updates={average: (average + w) / 2, log: logged, count: count + 1})
    step = g.compile(optim.SGD([w], 0.5), accumulate=accumulate, comm=comm)
    expected = np.zeros(1)  # that of rank 0
    for call in range(4):
        before = weights(g)
        with pytest.raises(GraphError, match="id 1 is out of range"):  # only on rank 1
            step([9.0], rank)
        assert_same_bits(weights(g), before)
        expected = (expected + w.data) / 2
        step([call + 1.0 + rank], 0)
        if step.accumulated == 0:
            assert_same_bits(*comm.allgather(weights(g)))
    assert_same_bits([average.data, log.data], [expected, np.array([1.0, 2, 3, 4])])
    assert w.data == {1: -5, 2: -2}[accumulate]

(g, opt), (alone, same) = table_model(optim.SparseAdam), table_model(optim.SparseAdam)
step, whole = g.compile(opt, comm=comm), alone.compile(same, accumulate=2)
for call in range(6):
    whole(**lookups(call))
    if call % 2 == rank:
        step(**lookups(call))
assert_same_bits(everything(opt), everything(same))
print("checked")
