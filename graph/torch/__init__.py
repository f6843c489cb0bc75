"""Trains PyTorch models as they are. Importing this package imports PyTorch.

Both entrances, `step/` and `backend/`, take a function through `trace/`, `rewrites/` and `lower/`,
which looks up `rules/`. The stages pass on the `Program` of `ir/`.
"""

from graph.torch.versions import check_pytorch

check_pytorch()

from graph.torch import rules  # noqa: E402, F401  (they register themselves)
from graph.torch.backend import default_arena  # noqa: E402
from graph.torch.errors import FallbackWarning, TracingWarning  # noqa: E402
from graph.torch.step import compile_step  # noqa: E402
from graph.torch.step.compiled_step import CompiledStep  # noqa: E402

__all__ = ["CompiledStep", "FallbackWarning", "TracingWarning", "compile_step", "default_arena"]
