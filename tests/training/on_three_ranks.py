"""Run by test_mpi.py under `mpiexec -n 3`."""

from mpi4py import MPI
from support.ranks import assert_equals_accumulation


class Backwards(MPI.Intracomm):
    """Stands for a library that sums from the last rank to the first."""

    def Allreduce(self, source, array, operation):
        if operation != MPI.SUM:
            return super().Allreduce(source, array, operation)
        array[...] = sum(reversed(self.allgather(array)))


comm = Backwards(MPI.COMM_WORLD)
assert_equals_accumulation(comm, comm.Get_rank(), comm.Get_size())
print("checked")
