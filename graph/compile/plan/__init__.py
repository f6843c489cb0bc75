"""Chooses the passes for a trace, and gives each of its buffers a place in memory."""

# Pickles from release 0.1 name these classes by this package's path.
from graph.compile.plan.plan import Allocation, BudgetError, Plan

__all__ = ["Allocation", "BudgetError", "Plan"]
