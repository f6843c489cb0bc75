"""Trains PyTorch models as they are. Importing this package imports PyTorch."""

from graph.torch.support import check_pytorch

check_pytorch()

from graph.torch.backend import default_arena  # noqa: E402
from graph.torch.entrance import compile_step  # noqa: E402
from graph.torch.errors import FallbackWarning, TracingWarning  # noqa: E402
from graph.torch.step import CompiledStep  # noqa: E402

__all__ = ["CompiledStep", "FallbackWarning", "TracingWarning", "compile_step", "default_arena"]
