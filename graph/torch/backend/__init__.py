"""`torch.compile(model, backend="pinarena")`. PyTorch finds `compile_graph` by its entry point.

Each graph that Dynamo finds becomes one autograd node, whose saves are pins in the arena. Several
forwards may wait for their backward at once, and `retain_graph` works. Neither `create_graph=True`
nor batched gradients can go back through the node.

PyTorch runs whatever Dynamo leaves out, such as an `nn.TransformerEncoder` that has a `mask` but no
`is_causal`. From the first compilation on, all our CPU kernels in this process run on PyTorch's
OpenMP threads, which changes no bit.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NoReturn

import torch
from torch import fx
from torch._dynamo.eval_frame import innermost_backend
from torch._dynamo.symbolic_convert import tls

from arena import Arena
from graph.engines.errors import GraphError
from graph.engines.native import NativeEngine, openmp
from graph.torch.backend.fx_graphs import check_tensors
from graph.torch.backend.options import Options, reported
from graph.torch.backend.partition import compile_module

_OPTIONS = ("arena", "fallback")


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Nothing is traced or planned until the result is called. It is then too that any error is
    raised, since Dynamo would wrap one that came from here, or hide it."""
    try:
        checked = _checked(mode, options or {})
        check_tensors(module)
        openmp.share_threads_with(torch._C.__file__)
        return compile_module(module, checked)
    except GraphError as error:
        return partial(_raise, type(error), str(error))


compile_graph.reset = reported.clear  # type: ignore[attr-defined]  # torch.compiler.reset calls it


@cache
def default_arena() -> Arena:
    """The arena of every `torch.compile` that is given none in its options."""
    return Arena()


def _checked(mode: str | None, options: Mapping[str, Any]) -> Options:
    if mode is not None:
        raise GraphError(f"the pinarena backend has no modes: leave out mode={mode!r}")
    if unknown := [name for name in options if name not in _OPTIONS]:
        raise GraphError(
            f"the pinarena backend has no option {unknown[0]!r}: it has {' and '.join(_OPTIONS)}"
        )
    fallback, arena = options.get("fallback", "warn"), options.get("arena")
    if fallback not in ("warn", "error"):
        raise GraphError(f'the option fallback must be "warn" or "error", not {fallback!r}')
    if arena is None:
        arena = default_arena()
    if not isinstance(arena, Arena) or arena.device != NativeEngine.device:
        raise GraphError(f"the option arena must be an Arena on the CPU, not {arena!r}")
    return Options(NativeEngine(arena), fallback)


def _raise(kind: type[Exception], message: str, *_: Any) -> NoReturn:
    raise kind(message)


class _TrueForThisBackend(int):
    """A flag of Dynamo's that is false, except while Dynamo traces for this backend."""

    def __bool__(self) -> bool:
        translator = getattr(tls, "current_tx", None)
        backend = translator and innermost_backend(translator.output.compiler_fn)
        return getattr(backend, "compiler_fn", backend) is compile_graph


# Dynamo would leave nn.LSTM, nn.GRU and nn.RNN to PyTorch, in silence. Only the default changes, so
# a user's own setting still wins.
torch._dynamo.config._config["allow_rnn"].default = _TrueForThisBackend()
