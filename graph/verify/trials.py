"""The earlier name of run_sample.py."""

from graph.verify.run_sample import as_tuple, is_float, trials, upstream

__all__ = ["as_tuple", "is_float", "trials", "upstream"]
