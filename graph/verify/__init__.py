"""Harnesses that catch wrong gradients, drift between engines, and saves that die too soon."""

from graph.core.registry import Sample
from graph.verify.batches import (
    ForwardInvarianceReport,
    InvarianceError,
    assert_forward_batch_invariant,
    assert_gradient_batch_invariant,
    check_batch_invariance,
)
from graph.verify.diff import Diff
from graph.verify.differences import gradcheck
from graph.verify.layouts import Batch, Config, Keyed, build_config_matrix
from graph.verify.provenance import Profile, Provenance, declare_profile
from graph.verify.pytorch import oracle
from graph.verify.report import Report, Reports, Result, read_reports, write_reports
from graph.verify.rounding import ulp
from graph.verify.rows import invariance
from graph.verify.schedules import parity
from graph.verify.stress import StressEngine
from graph.verify.subjects import subject
from graph.verify.tapes import Tape
from graph.verify.tolerances import TOLERANCES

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
