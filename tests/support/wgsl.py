"""Evaluates WGSL expressions over arrays, with no engine between the test and the driver."""

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support.launch import native
from support.on_wgpu import WgpuDevice

from arena.devices.wgpu.adapter import Dispatch, Read
from arena.devices.wgpu.array import flat_bytes
from graph.engines import _kernels
from graph.engines.program import ARITIES, single
from graph.engines.wgpu.library import link

DTYPES = {"f32": np.float32, "f64": np.float64, "i64": np.int64, "bool": np.bool_, "bf16": bfloat16}
NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}
# Every element travels as two words.
LOADS = {"f32": "bitcast<f32>({}.x)", "bool": "{}.x != 0u", "bf16": "{}.x"}
STORES = {"f32": "vec2(bitcast<u32>({}), 0u)", "bool": "vec2(u32({}), 0u)", "bf16": "vec2({}, 0u)"}


def open_adapter():
    return WgpuDevice.open(0).adapter


def flushing(source):
    """A driver that flushes subnormals. Whatever it adds, multiplies or compares, and each result,
    passes through `opaque`."""
    flushed = """fn opaque(x: f32) -> f32 {
        let bits = bitcast<u32>(x);
        return barrier(select(bits, bits & 0x80000000u, (bits & 0x7f800000u) == 0u));
    }
    fn barrier(bits: u32) -> f32 { let x = bitcast<f32>(bits);"""
    return source.replace("fn opaque(x: f32) -> f32 {", flushed)


def bits_of(array):
    return array.view(f"u{array.itemsize}")


def evaluate(
    results, *columns, definitions="", first="", unflushed=False, edit=lambda source: source
):
    """`results` are (type, expression) pairs, in which the columns are named a, b, c and d.

    The statements in `first` run before them. `edit` may change the linked source, to stand for
    another driver.
    """
    count, rows = len(columns[0]), len(columns) + len(results)
    lines = [
        f"let {name} = {LOADS.get(NAMES[column.dtype], '{}').format(f'cells[at + {row}u]')};"
        for row, (name, column) in enumerate(zip("abcd", columns))
    ]
    lines.append(first)
    lines += [
        f"cells[at + {row}u] = {STORES.get(type_, '{}').format(expression)};"
        for row, (type_, expression) in enumerate(results, len(columns))
    ]
    source = f"""{definitions}
        @group(0) @binding(1) var<storage, read_write> cells: array<vec2<u32>>;
        @group(0) @binding(0) var<uniform> zero: u32;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3<u32>) {{
            opaque_zero = zero;
            let at = id.x * {rows}u;
            {" ".join(lines)}
        }}"""
    groups = -(-count // 64)
    cells = np.zeros((groups * 64, rows), np.uint64)
    cells[:count, : len(columns)] = np.stack([bits_of(column) for column in columns], 1)
    cells = _dispatch(edit(link(source, unflushed)), cells, groups)[:count, len(columns) :]
    dtypes = [np.dtype(DTYPES[type_]) for type_, _ in results]
    return [it.astype(f"u{dtype.itemsize}").view(dtype) for it, dtype in zip(cells.T, dtypes)]


def _dispatch(source, cells, groups):
    adapter = open_adapter()
    buffer = adapter.buffer_of(cells.tobytes(), "STORAGE|COPY_SRC")
    dispatch = Dispatch(adapter.pipeline(source, 1), (buffer,), bytes(4), groups)
    adapter.submit([dispatch], [Read(flat_bytes(cells), buffer, 0)])
    return cells


def edges(dtype):
    """Where rounding, ranges and the special cases change."""
    if dtype == np.bool_:
        return np.array([False, True])
    if dtype == np.int64:
        sizes = [2**power + step for power in (1, 24, 31, 32, 53, 62) for step in (-1, 0, 1)]
        return np.array([0, -(2**63), 2**63 - 1, *sizes, *(-size for size in sizes)])
    limits = np.finfo(np.float32 if dtype == bfloat16 else dtype)
    one, tiny, least = limits.dtype.type(1), limits.tiny, limits.smallest_subnormal
    sizes = [0, least, 3 * least, tiny - least, tiny, 0.5, one - limits.epsneg, 1, one + limits.eps]
    sizes += [1.5, 2, 2.5, 3, 1 / limits.eps, 2.0**63, limits.max, np.inf, np.nan]
    with np.errstate(all="ignore"):
        return np.array(sizes + [-size for size in sizes], limits.dtype).astype(dtype)


def numbers(dtype, count, rng):
    """Random bits, long runs of equal bits, which make ties and carries, and everyday sizes."""
    if dtype == np.bool_:
        return rng.random(count) < 0.5
    width = 8 * np.dtype(dtype).itemsize
    bits = rng.integers(0, 2**width, count, f"u{width // 8}")
    places = rng.integers(0, width, (3, count), bits.dtype)
    runs = np.bitwise_xor.reduce(~bits.dtype.type(0) >> places)
    everyday = bits_of((rng.normal(size=count) * 10 ** rng.uniform(-1, 2, count)).astype(dtype))
    short = everyday >> places[0] << places[0]
    if dtype == np.int64:
        short = bits_of(bits.view(dtype) >> places[0].view(dtype))
    return np.choose(rng.integers(0, 5, count), [bits, runs, everyday, everyday, short]).view(dtype)


def samples(dtype, arity, count=4096):
    """Columns with every pair of edges, edges among random numbers, and random numbers."""
    rng, special = np.random.default_rng(arity), edges(dtype)
    grid = [it.ravel() for it in np.meshgrid(special, special)]
    columns = []
    for place in range(arity):
        paired = grid[place - arity] if arity - place <= 2 else rng.choice(special, len(grid[0]))
        mixed = np.where(
            rng.random(count) < 0.1, rng.choice(special, count), numbers(dtype, count, rng)
        )
        columns.append(np.concatenate([paired, mixed]))
    return columns


def differing(found, expected):
    """Where the bits differ, apart from which NaN a NaN is."""
    with np.errstate(all="ignore"):
        both_nan = (found != found) & (expected != expected)
    return (bits_of(found) != bits_of(expected)) & ~both_nan


def assert_same_bits(found, expected, what, *columns):
    wrong = np.flatnonzero(differing(found, expected))
    shown = [([it[i] for it in columns], found[i], expected[i]) for i in wrong[:3]]
    assert not len(wrong), f"{what}: {len(wrong)} differ; (arguments, found, expected): {shown}"


def on_cpu(formula, dtype, *columns):
    """With the generic kernels, which on x86-64 have no fused multiply-add either."""
    out = np.empty(len(columns[0]), dtype)
    program = single(formula, columns[0].dtype, (None,) * len(columns))
    native("map", [out], columns, [program], isa="generic")
    return out


def formula_call(name, t):
    """A result for `evaluate`."""
    return t, f"formula_{name}_{t}({', '.join('abcd'[: ARITIES[name]])})"


def check(expected, *columns, **options):
    """`expected` gives the array for each result of `evaluate`."""
    found = evaluate(list(expected), *columns, **options)
    for result, ((_, expression), wanted) in zip(found, expected.items()):
        assert_same_bits(result, wanted, expression, *columns)


def check_formulas(names, t, **options):
    """Against the CPU, with several formulas of one arity in each shader."""
    for arity in sorted({ARITIES[name] for name in names}):
        columns, group = samples(DTYPES[t], arity), [it for it in names if ARITIES[it] == arity]
        for start in range(0, len(group), 8):
            some = group[start : start + 8]
            expected = {formula_call(it, t): on_cpu(it, DTYPES[t], *columns) for it in some}
            check(expected, *columns, **options)


needs_unfused_cpu = pytest.mark.skipif(
    _kernels.ISA_HAS_FMA[_kernels.ISAS.index("generic")],
    reason="this CPU's generic kernels fuse multiply-adds, so their last bits differ from WGSL's",
)
