"""Run by test_mpi.py under `mpiexec -n 3`."""

import numpy as np
import pytest
from mpi4py import MPI
from support.models import assert_same_bits, weights
from support.ranks import assert_equals_accumulation, batch, layers, model

from graph import GraphError, optim
from graph.distributed import buckets, communicators
from graph.distributed.adapters import communicator_of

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
        communicators.complete(communicator_of(own).maximum(np.zeros(1, int)))
        own.Free()


def a_communicator_that_cannot_serve_is_refused():
    (freed := world.Dup()).Free()
    for null in (MPI.COMM_NULL, world.Split(MPI.UNDEFINED), freed):
        with pytest.raises(GraphError, match="freed, or this process is not one of its members"):
            model(comm=null)
    between = world.Split(world.rank > 0).Create_intercomm(0, world, int(world.rank == 0))
    with pytest.raises(GraphError, match=r"comm.Merge\(\) for an Intercomm"):
        model(comm=between)
    merged = between.Merge()
    assert_equals_accumulation(merged, merged.rank, merged.size)


def a_step_that_outlasts_its_communicator_changes_nothing():
    own, aliased = world.Dup(), world.Dup()
    for comm, end, cause in [
        (own, own.Free, "has been freed"),
        (aliased, MPI.Intracomm(aliased).Free, "has been freed"),
        (world, MPI.Finalize, "after MPI.Finalize"),
    ]:
        g, step = model(comm=comm)
        step(**batch(0))
        before = weights(g)
        end()
        with pytest.raises(GraphError, match=cause):
            step(**batch(1))
        assert_same_bits(weights(g), before)
    with pytest.raises(GraphError, match=r"after MPI\.Finalize"):
        model(comm=world)


any_communicator_gives_the_bits_of_accumulation()
buckets.BUCKET_BYTES = 100
any_communicator_gives_the_bits_of_accumulation()
the_users_own_messages_pass_buckets_in_flight()
a_communicator_takes_its_duplicate_with_it()
a_communicator_that_cannot_serve_is_refused()
a_step_that_outlasts_its_communicator_changes_nothing()
print("checked")
