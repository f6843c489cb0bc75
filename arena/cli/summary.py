"""The summary that the main process prints at exit."""

from collections import Counter, defaultdict

from arena import state
from arena.cli.worker_stats import ProcessStats
from arena.core import Arena
from arena.diagnostics import sites
from arena.diagnostics.tables import counted, printable
from arena.sizes import format_size

OWN_CAP = (
    "Each process has its own cap, and a forked one starts with a copy of its parent's blocks."
)
NOT_SEEN = (
    "Not seen: Python objects, shared memory, native threads' scratch, GPUs, and programs started "
    "by subprocess or exec."
)
_LISTED_WORKERS = 4
_INTERVALS = 10


def say(*messages: str) -> None:
    """It avoids `sys.stderr`, which the program may have replaced, or be in the middle of using."""
    with open(2, "w", errors="backslashreplace", closefd=False) as stderr:
        stderr.writelines(f"arena: {message}\n" for message in messages)


def totals(arena: Arena) -> list[str]:
    stats = state.raw_stats(arena)
    sentences = [
        f"{stats.allocs:,} allocations, high water {format_size(stats.high_water)} of "
        f"{format_size(stats.capacity)}, {format_size(stats.live_bytes)} live at exit"
    ]
    if stats.refusals:
        advice = "" if arena.trace else " --trace names the lines that hold the memory."
        sentences.insert(0, f"The arena refused {counted(stats.refusals, 'request')}.{advice}")
    return sentences


def coverage(main: ProcessStats, workers: list[ProcessStats], capped: bool) -> list[str]:
    processes = [main, *workers]
    missed = sum(it.missed_torch for it in processes)
    covered = any(it.imported_torch and not it.missed_torch for it in processes)
    libraries = "NumPy's arrays and PyTorch's CPU tensors" if covered else "NumPy's arrays"
    where = f" and {counted(len(workers), 'worker')}" if workers else ""
    sentences = [f"Covered: {libraries}, in the Python threads of the main process{where}."]
    if missed:
        sentences.append(
            f"PyTorch is NOT covered in {missed:,} of {len(processes):,} processes: "
            "its allocator could not be compiled or installed."
        )
    return [*sentences, *([OWN_CAP] if capped or workers else []), NOT_SEEN]


def peaks(workers: list[ProcessStats]) -> list[str]:
    """`workers` come with the highest peak first."""
    if not workers:
        return []
    listed, rest = workers[:_LISTED_WORKERS], workers[_LISTED_WORKERS:]
    sizes = ", ".join(f"{format_size(it.peak)} (pid {it.pid})" for it in listed)
    more = f", and {len(rest):,} more of at most {format_size(rest[0].peak)}" if rest else ""
    sentences = [f"Workers' peaks: {sizes}{more}."]
    if refused := [it for it in workers if it.refused_bytes]:
        sentences.append(
            f"Arenas refused requests in {counted(len(refused), 'worker')}, such as "
            f"{format_size(refused[0].refused_bytes)} in pid {refused[0].pid}."
        )
    return sentences


def holders(arena: Arena) -> list[str]:
    """A `main()` has dropped its locals by the end, so its leak shows only at the peak."""
    report = arena.report()
    tables = [
        f"The largest holders {moment}, of {format_size(usage.nbytes)}:\n{usage.by('site')}"
        for moment, usage in (("at exit", report.now), ("at the peak", report.peak))
        if usage and usage.nbytes
    ]
    return tables + _likely_leaks(arena)


def _likely_leaks(arena: Arena) -> list[str]:
    """The lines whose blocks at the peak are of all ages. Lasting state is all old, and
    temporaries are all young. The run is cut into intervals, and a line counts if it has blocks
    from half of them, and holds a twentieth of the peak."""
    blocks = state.list_peak(arena)
    ids, labels, sizes = (blocks[name].tolist() for name in ("id", "label", "nbytes"))
    site_of = {label: sites.named(arena, label).site for label in set(labels)}
    end = max(ids, default=0) + 1  # ids count the allocations
    kept: defaultdict[str | None, Counter[int]] = defaultdict(Counter)
    for block, label, nbytes in zip(ids, labels, sizes):
        kept[site_of[label]][block * _INTERVALS // end] += nbytes
    return [
        f"A likely leak: at the peak, {printable(sites.shortened(site))} held "
        f"{format_size(made.total())} that it had made all through the run."
        for site, made in kept.items()
        if site and 2 * len(made) >= _INTERVALS and 20 * made.total() >= sum(sizes)
    ]
