"""The old name of view.py."""

from graph.ops.view import StopGradient as StopGradient
