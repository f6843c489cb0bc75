"""Which versions of PyTorch are supported. The tracer uses private interfaces, which any release
may change, so a version is listed only once the tests have passed on it."""

from __future__ import annotations

from graph.engines.errors import GraphError

SUPPORTED = ("2.13", "2.14")
REQUIREMENT = "torch>=2.13,<2.15"
"""The same versions, as the `torch` extra declares them."""


def check_pytorch() -> None:
    remedy = f"run `pip install '{REQUIREMENT}'`"
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"graph.torch needs PyTorch: {remedy}") from error
    if ".".join(torch.__version__.split(".")[:2]) not in SUPPORTED:
        raise GraphError(
            f"graph.torch supports PyTorch {' and '.join(SUPPORTED)}, and this is "
            f"{torch.__version__}: {remedy}"
        )


def pytorch_is_at_least(major: int, minor: int) -> bool:
    import torch

    return tuple(map(int, torch.__version__.split(".")[:2])) >= (major, minor)
