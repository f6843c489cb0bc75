"""The earlier name of parity.py."""

from graph.verify.parity import SCHEDULES

__all__ = ["SCHEDULES"]
