"""Run by test_mpi.py under `mpiexec -n 3`."""

import numpy as np
from mpi4py import MPI
from support.models import assert_same_bits, weights
from support.ranks import assert_equals_accumulation, batch, layers

from graph import optim
from graph.distributed import buckets, communicators

world = MPI.COMM_WORLD


class Backwards(MPI.Intracomm):
    """A user's own communicator, with no library handle and only the methods that release 0.1
    called. It sums from the last rank to the first."""

    Get_rank, Get_size = staticmethod(world.Get_rank), staticmethod(world.Get_size)
    Bcast, allgather = staticmethod(world.Bcast), staticmethod(world.allgather)

    def Allreduce(self, source, array, operation):
        if operation != MPI.SUM:
            return world.Allreduce(source, array, operation)
        array[...] = sum(reversed(self.allgather(array)))


def any_communicator_gives_the_bits_of_accumulation():
    for comm in (world, Backwards()):
        assert_equals_accumulation(comm, comm.Get_rank(), comm.Get_size())


def the_users_own_messages_pass_buckets_in_flight():
    def talk():
        assert world.allreduce(1) == 3
        world.Barrier()

    def trained(calls, action, **options):
        g = layers(action)
        step = g.compile(optim.AdamW(g.parameters()), **options)
        for call in calls:
            step(**batch(call))
        return weights(g)

    listener = world.Irecv(message := np.zeros(1), MPI.ANY_SOURCE, MPI.ANY_TAG)
    ours = trained([world.rank], talk, comm=world)
    world.Send(np.ones(1), (world.rank + 1) % 3)
    listener.Wait()
    assert message == 1
    assert_same_bits(ours, trained(range(3), None, accumulate=3))


def a_communicator_takes_its_duplicate_with_it():
    """MPICH has about 2,000 of them."""
    for _ in range(2100):
        own = MPI.COMM_SELF.Dup()
        communicators.complete(communicators.communicator_of(own).maximum(np.zeros(1, int)))
        own.Free()


any_communicator_gives_the_bits_of_accumulation()
buckets.BUCKET_BYTES = 100
any_communicator_gives_the_bits_of_accumulation()
the_users_own_messages_pass_buckets_in_flight()
a_communicator_takes_its_duplicate_with_it()
print("checked")
