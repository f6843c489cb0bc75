"""What the backend of `torch.compile` refuses, and how PyTorch finds it."""

from importlib.metadata import entry_points

import pytest
import torch
from support.backend import compiled

from arena import Arena
from graph import GraphError

pytestmark = pytest.mark.filterwarnings("error::graph.torch.FallbackWarning")


def under_autocast(x):
    with torch.autocast("cpu"):
        return x @ x


@pytest.mark.parametrize(
    ("function", "x", "message"),
    [
        (torch.sin, torch.ones(2, device="meta"), "is on meta"),
        (torch.sin, torch.ones(2, dtype=torch.complex64), "is complex"),
        (torch.sin, torch.ones(2, dtype=torch.float16), r"float16.*\.float\(\)"),
        (lambda x: x.half() * 2, torch.ones(2), r"half, at .*refusals.py:\d+.*float16"),
        (under_autocast, torch.ones(2, 2), r"test_backend_refusals.py:\d+.*autocast is on"),
    ],
)
def test_tensors_that_no_graph_holds_are_refused(function, x, message):
    with pytest.raises(GraphError, match=message):
        compiled(function, fallback="warn")(x)


def test_autocast_around_the_call_is_refused():
    ours = compiled(lambda x: x.exp())
    ours(torch.ones(2))
    with torch.autocast("cpu"), pytest.raises(GraphError, match="autocast is on"):
        ours(torch.ones(2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "max-autotune"}, "no modes"),
        ({"options": {"budget": 1}}, "no option 'budget': it has arena and fallback"),
        ({"options": {"fallback": "never"}}, '"warn" or "error"'),
        ({"options": {"arena": Arena}}, "must be an Arena"),
    ],
)
def test_bad_options_are_refused(settings, message):
    with pytest.raises(GraphError, match=message):
        torch.compile(lambda x: x + 1, backend="pinarena", **settings)(torch.ones(2))


def test_the_entry_point_names_the_backend():
    (found,) = entry_points(group="torch_dynamo_backends", name="pinarena")
    assert found.load() is torch._dynamo.lookup_backend("pinarena")
