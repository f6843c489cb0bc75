"""What a launch becomes on a GPU, from shapes alone."""

from types import SimpleNamespace

from support.gpu import MANY

from graph.engines.cuda.launches import LOWERINGS
from graph.engines.cuda.lowering import Lowering
from graph.engines.dtypes import named
from graph.engines.tensor import Tensor, row_major

H100_MULTIPROCESSORS = MANY


def shaped(*shape, dtype="float32"):
    """A tensor with no memory."""
    return Tensor(SimpleNamespace(ptr=0), 0, shape, row_major(shape), named(dtype))


def lowered(case):
    to = Lowering(H100_MULTIPROCESSORS)
    LOWERINGS[case.kernel](to, case.outs, case.ins, case.params)
    return to
