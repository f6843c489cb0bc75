"""Which PyTorch is supported. The tracer rests on interfaces that each release changes."""

from __future__ import annotations

from graph.engines.errors import GraphError

SUPPORTED = "2.13"


def check_pytorch() -> None:
    try:
        import torch
    except ImportError as error:
        raise ImportError(
            f"graph.torch needs PyTorch: run `pip install 'torch=={SUPPORTED}.*'`"
        ) from error
    if torch.__version__.split(".")[:2] != SUPPORTED.split("."):
        raise GraphError(
            f"graph.torch supports PyTorch {SUPPORTED}, and this is {torch.__version__}: "
            f"run `pip install 'torch=={SUPPORTED}.*'`"
        )
