"""The calls that the recorder cannot record as they are, one family a file. Importing this package
registers their handlers."""

from graph.torch.trace.handlers import (  # noqa: F401
    aliased_apply,
    autograd,
    autograd_function,
    backward_hooks,
    distributed,
    higher_order,
    known_masks,
    scalar_index,
    storage,
    torchscript,
    untraced_function,
    value_reads,
)
