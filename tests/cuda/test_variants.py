"""What `make test-gpu` runs on a large GPU leaves no kernel and no tile out.

A launch chooses its tile by the GPU's multiprocessors, so with the 132 of an H100 small operands
get only small tiles.
"""

import re
from importlib import import_module
from pkgutil import iter_modules

import pytest
from support.gpu import FEW, MANY, counts_to_run
from support.grids import lowered
from support.models import builder
from support.on_device import ExactEngine, grids_of
from support.processes import ROOT
from support.variants import TILED, VARIANT_FAMILIES, Variant, variant_of

from graph.compile.ir import is_kernel
from graph.engines.cuda import compiler, launches
from graph.verify.bits.kernel_cases import cases
from graph.verify.bits.operands import Mirror


def variants_run(counts):
    every = (
        it
        for dtype in ("float32", "float64")
        for family in VARIANT_FAMILIES
        for it in cases(family, dtype)
    )
    return {
        variant_of(grid) for case in every for count in counts for grid in grids_of(case, count)
    }


@pytest.fixture(scope="module")
def tested():
    """With the counts that are forced, and so on any GPU."""
    return variants_run([it for it in counts_to_run(every_variant=True, on_gpu=True) if it])


def every_tile():
    return {
        Variant(kernel, bits, tuple(tile))
        for kernel, (_, widths) in TILED.items()
        for bits, tiles in widths.items()
        for tile in tiles
    }


def test_the_cases_run_every_kernel_of_every_source(tested):
    texts = [it.read_text() for it in compiler.source_files().values() if it.suffix == ".cu"]
    kernels = {name for it in texts for name in re.findall(r"^\w*KERNEL (\w+)\(", it, re.M)}
    assert {it.kernel for it in tested} == kernels


def test_they_run_every_tile_which_the_gpus_own_count_would_not(tested):
    assert {it for it in tested if it.tile} == every_tile()
    assert every_tile() - variants_run([MANY])


def test_no_other_lowering_has_tiles():
    names = [it.name for it in iter_modules(launches.__path__)]
    tables = {name: vars(import_module(f"{launches.__name__}.{name}")) for name in names}
    tiled = {(name, key) for name, table in tables.items() for key in table if "TILES" in key}
    assert tiled == {
        ("matmul", "TILES"),
        ("attention", "TILES"),
        ("convolution", "SWEEP_TILES"),
        ("convolution", "WEIGHT_TILES"),
    }, "add its kernels to TILED"


@pytest.mark.every_variant
def test_the_engine_lowers_with_the_count_that_is_forced(gpu, request):
    count = request.node.callspec.params["gpu"]
    (case, *_), engine = cases(VARIANT_FAMILIES[0], "float32"), ExactEngine()
    used = engine._launcher.lower(
        Mirror(engine).launch_of(case.kernel, case.outs, case.ins, case.params)
    ).multiprocessors
    assert used == count if count else used > FEW


@pytest.mark.slow
def test_they_run_all_that_the_benchmark_and_larger_models_do(emulator, tested, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from steps import models, on_pinarena, report, workloads

    trained = [it for name, it in workloads.WORKLOADS.items() if report.has_one_step(name)]
    larger = models.Gpt(16, 1024, 512, 1, 8, 2048), models.ResNet(64, 56, (64, 128), 1, 100)
    used = set()
    for workload in *trained, *map(workloads.Workload, larger):
        g = on_pinarena.make_graph(workload, workload.weights(), builder("cuda"))
        step = g.compile(on_pinarena.make_optimizer(g))
        step._prepare(workload.batches()[0], {}, None)  # it plans, and runs nothing
        for launch in filter(is_kernel, step.plan.trace.instructions):
            used |= set(map(variant_of, lowered(launch).grids))
    assert used <= tested
    assert used - variants_run([MANY])
