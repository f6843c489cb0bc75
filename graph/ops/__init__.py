"""The built-in ops. Names and arguments follow NumPy and, for layers, `torch.nn.functional`."""

from graph.ops.slices import arange as arange
from graph.ops.views import broadcast_to as broadcast_to
from graph.ops.views import reshape as reshape
from graph.ops.views import stop_gradient as stop_gradient
from graph.ops.views import swapaxes as swapaxes
from graph.ops.views import transpose as transpose
