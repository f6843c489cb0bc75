"""PyTorch's own operator samples, through our tracer and our table, against eager PyTorch.

    python -m pytest tests/torch_models/op_samples.py -s     # a seeded few samples of every op
    export PYTHONPATH=tests
    python tests/torch_models/op_samples.py --all            # every sample
    python tests/torch_models/op_samples.py sum 'nn.functional.conv*' --inplace --strided

It forks workers of its own, so its name keeps pytest from collecting it unasked. With --dtype or
--reference, some samples differ where PyTorch promises nothing: ties in topk, kthvalue and msort,
NaN or infinity as an integer, and linspace in bfloat16, which PyTorch rounds more than once.
"""

import argparse
import multiprocessing
import os
import random
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from functools import partial
from unittest import mock

import torch
from support.op_verdicts import Verdict, judge, map_tensors
from torch.testing._internal import common_methods_invocations as invocations

import graph

FEWEST_RIGHT = 250
LARGEST_REFERENCE_INPUT = 5000
OPS = {op.full_name: op for op in invocations.op_db}


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("names", nargs="*", default=["*"], help="ops as op_db names them, with wildcards")
    add("--samples", type=int, default=5, help="how many of each op's samples to run")
    add("--all", action="store_const", const=sys.maxsize, dest="samples", help="run every sample")
    add("--seed", type=int, default=0, help="decides the samples' values, and which are run")
    add("--dtype", type=partial(getattr, torch), default=torch.float32)
    add("--inplace", action="store_true", help="run the variants that work in place")
    add("--strided", action="store_true", help="make each tensor a transposed view with gaps")
    add("--symbolic", action="store_true", help="trace with symbolic sizes")
    add("--compiled", action="store_true", help="take the values from compile_step")
    add("--reference", action="store_true", help="add the samples with NaN, inf and other edges")
    add("--jobs", type=int, default=min(os.cpu_count(), 4))
    return parser.parse_args(argv)


def samples_of(op, options):
    """Numbered, each as (args, kwargs) with tensors of its own."""
    torch.manual_seed(options.seed)
    random.seed(options.seed)
    tracked = op.supports_autograd and options.dtype in op.supported_backward_dtypes("cpu")
    tracked = tracked and options.dtype.is_floating_point
    made = [*op.sample_inputs("cpu", options.dtype, requires_grad=tracked, set_seed=False)]
    if options.reference:
        # Some of these fail to be made with gradients, so only the first argument gets one.
        for it in op.reference_inputs("cpu", options.dtype, set_seed=False):
            if torch.is_tensor(it.input) and it.input.numel() <= LARGEST_REFERENCE_INPUT:
                it.input = it.input.detach().requires_grad_(
                    tracked and it.input.is_floating_point()
                )
                made.append(it)
    samples = [it for it in enumerate(made) if not (options.inplace and it[1].broadcasts_input)]
    for at, it in sorted(random.sample(samples, min(options.samples, len(samples)))):
        yield at, map_tensors(_own_copy, ((it.input, *it.args), it.kwargs))


def _own_copy(t):
    layout = {"memory_format": torch.contiguous_format} if t.layout == torch.strided else {}
    return t.detach().clone(**layout).requires_grad_(t.requires_grad)


def _reversed(t):
    return t.permute(tuple(range(t.ndim))[::-1])


def _with_gaps(t):
    if t.layout != torch.strided:
        return t
    values = _reversed(t.detach())
    return torch.stack([torch.ones_like(values), values], -1).requires_grad_(t.requires_grad)


def _without_gaps(t):
    return _reversed(t[..., 1]) if t.layout == torch.strided else t


def function_of(op, options):
    def call(*args, **kwargs):
        if options.strided:
            args, kwargs = map_tensors(_without_gaps, (args, kwargs))
        if not options.inplace:
            return op.op(*args, **kwargs)
        target = args[0].clone()
        op.inplace_variant(target, *args[1:], **kwargs)
        return target

    return call


def judge_op(name, options):
    """The worst verdict among the op's samples, its reason, and how many samples were judged."""
    op, verdicts = OPS[name], []
    torch.set_num_threads(1)
    graph.set_num_threads(1)
    # op_db seeds PyTorch inside each random op, which would make every draw the same.
    unseeded = mock.patch.object(invocations, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k))
    with unseeded, warnings.catch_warnings(action="ignore"):
        for at, sample in samples_of(op, options):
            args, kwargs = map_tensors(_with_gaps, sample) if options.strided else sample
            verdict, reason = judge(
                function_of(op, options),
                args,
                kwargs,
                uninitialised=op.has_nondeterministic_output and "empty" in name,
                static=not options.symbolic,
                compiled=options.compiled,
            )
            shown = map_tensors(lambda t: f"{str(t.dtype)[6:]}{[*t.shape]}", sample)
            verdicts.append((verdict, reason and f"sample {at}, {shown}: {reason}"))
    worst = max(verdicts, key=lambda it: it[0], default=(Verdict.UNTESTED, ""))
    return *worst, sum(verdict != Verdict.UNTESTED for verdict, _ in verdicts)


def run(options):
    """Prints a report, and returns the reason for each op, by verdict."""
    names = [
        name
        for name, op in OPS.items()
        if any(fnmatchcase(name, it) or op.name == it for it in options.names)
        and options.dtype in op.supported_dtypes("cpu")
        and (op.inplace_variant or not options.inplace)
    ]
    if not names:
        raise SystemExit(f"op_db has no such op as {options.names} in {options.dtype}")
    # Forked workers need not import PyTorch again.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as workers:
        judged = [*workers.map(partial(judge_op, options=options), names)]
    found = defaultdict(dict)
    for name, (verdict, reason, _) in zip(names, judged):
        found[verdict][name] = reason
    for verdict, reasons in sorted(found.items()):
        print(f"\n{verdict.name}: {len(reasons)} ops")
        if verdict < Verdict.FALLS_BACK:
            print(" ".join(reasons))
        else:
            print("\n".join(f"  {name}: {reason[:500]}" for name, reason in reasons.items()))
    counts = ", ".join(f"{len(found[it])} {it.name.lower().replace('_', ' ')}" for it in Verdict)
    print(f"\n{len(names)} ops, {sum(it[2] for it in judged)} samples: {counts}")
    return found


def test_many_ops_are_right_and_none_is_wrong():
    found = run(parse([]))
    assert not found[Verdict.WRONG]
    assert not found[Verdict.CRASHES]
    assert len(found[Verdict.RIGHT]) >= FEWEST_RIGHT


if __name__ == "__main__":
    _found = run(parse(sys.argv[1:]))
    sys.exit(bool(_found[Verdict.WRONG] or _found[Verdict.CRASHES]))
