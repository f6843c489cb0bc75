"""The built-in ops. Names and arguments follow NumPy and, for layers, `torch.nn.functional`.

Each file holds one family, and lists its public ops in `__all__`.
"""

# ruff: noqa: F403
from graph.ops.activation import *
from graph.ops.arithmetic import *
from graph.ops.attention import *
from graph.ops.batch_norm import *
from graph.ops.cast import *
from graph.ops.comparison import *
from graph.ops.concatenation import *
from graph.ops.convolution import *
from graph.ops.creation import *
from graph.ops.cross_entropy import *
from graph.ops.cumulative import *
from graph.ops.dropout import *
from graph.ops.einsum import *
from graph.ops.elementwise_loss import *
from graph.ops.embedding import *
from graph.ops.exponential import *
from graph.ops.gather import *
from graph.ops.grad import *
from graph.ops.group_norm import *
from graph.ops.hadamard import *
from graph.ops.indexing import *
from graph.ops.interpolation import *
from graph.ops.matmul import *
from graph.ops.norm import *
from graph.ops.padding import *
from graph.ops.pooling import *
from graph.ops.power import *
from graph.ops.random import *
from graph.ops.rearrange import *
from graph.ops.reduction import *
from graph.ops.rotary import *
from graph.ops.rounding import *
from graph.ops.scatter import *
from graph.ops.selection import *
from graph.ops.slicing import *
from graph.ops.softmax import *
from graph.ops.sorting import *
from graph.ops.take import *
from graph.ops.trigonometric import *
from graph.ops.update_slice import *
from graph.ops.view import *
