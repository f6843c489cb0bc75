"""The old name of cast.py."""

from graph.ops.cast import AsType as AsType
