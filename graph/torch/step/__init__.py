"""`compile_step`: a PyTorch function, its backward and its optimizer, as one replay."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from graph.engines.errors import GraphError
from graph.torch.step.compiled_step import CompiledStep
from graph.torch.step.optimizers.binding import as_optimizers
from graph.torch.step.options import StepOptions


def compile_step(
    fn: Callable[..., Any],
    optimizer: Any = None,
    *,
    max_grad_norm: float | None = None,
    accumulate: int = 1,
    memory_budget: int | str | None = None,
    comm: Any = None,
    on_nonfinite: str | None = None,
    fallback: str = "warn",
    weight: Callable[..., Any] | None = None,
) -> CompiledStep:
    """A callable that does `zero_grad`, `fn`, `backward`, clipping and the optimizer's `step`.

    `fn` is a module, or any function that uses modules. Its first tensor is the loss. With no
    optimizer the step is forward only. Parameters, buffers and the optimizer's state stay PyTorch's
    own tensors, and are updated in place.

    Tensors and floats among the arguments are inputs. Other Python state is read when `fn` is
    traced: call `retrace` after changing it. An op that has no kernel here runs in PyTorch, with a
    warning, unless `fallback` is "error". `weight` takes the arguments of `fn`, and returns that
    call's weight in the mean over calls and ranks. The other options are those of `Graph.compile`.

    Results. The step returns what `fn` does, in the same nesting, detached. `fn` may return an
    `.item()`, but not branch on one. A call that raises changes no parameter, buffer or optimizer
    state, though it may have cleared `.grad`.

    Optimizers. `optimizer` may be a list. SGD, Adam, AdamW, SparseAdam, RMSprop and Adagrad run
    inside the step and leave `.grad` as None, and so does a list of these that has a SparseAdam.
    Any other optimizer or list gets `.grad` and runs its own `step`, with a closure if it needs
    one, as does one that has hooks or overrides `step`. An embedding's `sparse` changes nothing:
    the optimizer decides whether only some rows move, and only a SparseAdam gets a sparse `.grad`.

    Side effects. Python runs only while `fn` is traced, with three exceptions. Tensors that forward
    assigns to a module's attributes are assigned at every step, backward hooks run at every step
    on real tensors, and the checks of `torch.distributions` are made at every step. `torch.cond`
    runs both branches. A write through `.data` to a tensor that backward needs does not change
    the gradient, and gives a `TracingWarning`.

    bfloat16. Such tensors are used where they lie, alone or among float32 ones. Each ATen call
    computes in float32 and is rounded once, and results and gradients have eager's dtypes. An
    optimizer that runs inside the step keeps float32 moments and a "float32_master" of the
    parameter, and any other gets a bfloat16 `.grad` and has no master. `optimizer.state` holds
    bfloat16 views of those numbers. `state_dict`, `torch.save`, `load_state_dict` and `deepcopy`
    keep every bit, but a copy of each tensor or a plain `optimizer.step()` keeps only bfloat16.
    After an assignment to the parameter, the elements that did not change keep their masters.
    The step sets the group's `fused` to False, since PyTorch's fused kernels misread such views.

    Several processes. `comm` is a process group with gloo, or an mpi4py communicator. The first
    call gives every rank the parameters, buffers and optimizer state of rank 0. Ranks may have
    different shapes, and may reach different parameters. If all seed PyTorch alike, rank r has
    the random draws that call r would have in one process with `accumulate`.

    CUDA. The model must be on one device. Each call is ordered on PyTorch's current stream, and
    cannot be captured by `torch.cuda.graph`. The host waits only for a call that checks an index
    or clips, or for an optimizer that runs its own `step`. CPU tensors mix in as in PyTorch, and
    are uploaded at each call. Random draws are seeded from the CPU's generator, so they equal
    those of a step on the CPU. Before `model.to(...)`, flush any waiting calls. After it, move
    the optimizer's state with `load_state_dict`, and the step traces again.
    """
    if not callable(fn) or isinstance(fn, type):
        raise GraphError(f"compile_step takes a module or a function, not {fn!r}")
    optimizers = as_optimizers(optimizer)
    options = StepOptions(
        max_grad_norm, accumulate, memory_budget, comm, on_nonfinite, fallback, weight
    )
    options.check(trains=bool(optimizers))
    return CompiledStep(fn, optimizers, options)
