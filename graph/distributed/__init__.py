"""Data parallelism over an mpi4py communicator or a torch.distributed process group."""
