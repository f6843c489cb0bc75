"""`Arena.track`: pin accounting for a PyTorch loop. PyTorch is imported at its first use.

`track` applies to the current thread, and may be entered once or at every step. Each tensor that
autograd saves is a pin until autograd lets go of it. So `assert_unpinned` finds a graph that is
kept alive, and names the line that built it. A report searches all of the process's objects for
graphs and optimizers, so it is too slow to take at every step.

How bytes are counted:

- Buffers count as parameters. Parameters and optimizer state outside the arena count as they are at
  the time of the report, but a tensor outside it cannot be pinned.
- A block that several nodes save counts for the module of the latest. A temporary counts for the
  module that made it or, in backward, for the one whose saved tensor was read last.
- Under `torch.utils.checkpoint` only the inputs are pins, and the rest are temporaries. So is what
  the user's own saved-tensor hooks keep, unless those hooks were entered before `track`.
- Sparse tensors, and saves inside `torch.func`, are temporaries. A compiled region is one node.

PyTorch still refuses a backward through a tensor that was written in place. But as under any
saved-tensor hooks, a saved activation comes back detached, without its Python attributes, and does
not follow an assignment to `.data`. Parameters come back as themselves.

The running module is found in the call stack, since module hooks would change which kernels
PyTorch runs.
"""
