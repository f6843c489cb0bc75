"""Harnesses that catch wrong gradients, engines that disagree, and saved tensors freed too soon.

A harness that cannot check something fails, or says so in the op's result. An op that raises
counts as errored, and the others still run.
"""

from graph.core.registry import Sample
from graph.verify.batches import (
    ForwardInvarianceReport,
    InvarianceError,
    assert_forward_batch_invariant,
    assert_gradient_batch_invariant,
    check_batch_invariance,
)
from graph.verify.diff import Diff
from graph.verify.gradcheck import gradcheck
from graph.verify.invariance import invariance
from graph.verify.layouts import Batch, Config, Keyed, build_config_matrix
from graph.verify.op_under_test import subject
from graph.verify.oracle import oracle
from graph.verify.parity import parity
from graph.verify.provenance import Profile, Provenance, declare_profile
from graph.verify.report import Report, Reports, Result, read_reports, write_reports
from graph.verify.stress import StressEngine
from graph.verify.tolerances import TOLERANCES
from graph.verify.ulp import ulp
from graph.verify.ulp_cases import UlpCase

# Each harness has a module of its own name. The imports above load all five modules and then bind
# those names to the functions, so `graph.verify.gradcheck` is the function in any import order.

Tape = UlpCase  # its earlier name

__all__ = [
    "TOLERANCES",
    "Batch",
    "Config",
    "Diff",
    "ForwardInvarianceReport",
    "InvarianceError",
    "Keyed",
    "Profile",
    "Provenance",
    "Report",
    "Reports",
    "Result",
    "Sample",
    "StressEngine",
    "Tape",
    "UlpCase",
    "assert_forward_batch_invariant",
    "assert_gradient_batch_invariant",
    "build_config_matrix",
    "check_batch_invariance",
    "declare_profile",
    "gradcheck",
    "invariance",
    "oracle",
    "parity",
    "read_reports",
    "subject",
    "ulp",
    "write_reports",
]
