"""One adapter and its buffers, shaders and submissions. Only this file uses wgpu."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from arena.sizes import format_size

Buffer = Any
ARGUMENT_BYTES = 16 << 10
"""The most that a dispatch may have. Every adapter allows a uniform binding of this size."""
_UNIFORM_BYTES = 1 << 20
_READBACK = "MAP_READ|COPY_DST"
_MAX_QUERIES = 4096
_SOFTWARE_CORES = 4
_BY_PREFERENCE = "DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU"
_LEAST = {"buffer_bytes": 1 << 16, "bindings": 2, "threads": 64}


class Limits(NamedTuple):
    buffer_bytes: int
    """Of a buffer that a shader binds whole. Its offsets are 32-bit."""
    bindings: int
    """Buffers in one dispatch."""
    threads: int
    """In a workgroup: a power of two, with 64 bytes of shared memory for each."""
    groups: int
    """Workgroups in one dispatch."""
    argument_alignment: int
    cores: int = 64
    """How many workgroups keep the adapter busy. WebGPU does not tell, so it is a guess, which may
    change a kernel's speed but never its results."""

    @staticmethod
    def of(given: Mapping[str, int]) -> Limits:
        nbytes = min(given["max-buffer-size"], given["max-storage-buffer-binding-size"], 1 << 31)
        threads = min(
            given["max-compute-invocations-per-workgroup"],
            given["max-compute-workgroup-size-x"],
            given["max-compute-workgroup-storage-size"] // 64,
        )
        return Limits(
            nbytes // 256 * 256,
            min(
                given["max-storage-buffers-per-shader-stage"],
                given["max-bindings-per-bind-group"] - 1,
            ),
            min(256, 1 << threads.bit_length() >> 1),
            given["max-compute-workgroups-per-dimension"],
            given["min-uniform-buffer-offset-alignment"],
        )


class Dispatch(NamedTuple):
    """Its shader has the arguments as a uniform at binding 0, and then the buffers, each once."""

    pipeline: Any
    buffers: tuple[Buffer, ...]
    arguments: bytes
    groups: int


class Read(NamedTuple):
    """Bytes of a buffer, from `offset`, that go to a flat array of uint8."""

    target: np.ndarray
    buffer: Buffer
    offset: int


class Adapter:
    """`limits` has names from WebGPU, and lowers what the adapter offers."""

    def __init__(self, index: int, limits: Mapping[str, int]) -> None:
        found = _adapters()
        if index >= len(found):
            names = "; ".join(f"{i}: {it.summary}" for i, it in enumerate(found))
            raise RuntimeError(f"Arena: there is no device 'wgpu:{index}'. wgpu finds {names}")
        adapter = found[index]
        if unknown := limits.keys() - adapter.limits.keys():
            raise ValueError(f"Arena: wgpu has no limit named {min(unknown)!r}")
        self.name: str = adapter.info["device"]
        self.backend: str = adapter.info["backend_type"].lower()
        self.software: bool = adapter.info["adapter_type"] == "CPU"
        asked = {**adapter.limits, **limits}
        self.limits = Limits.of(asked)
        if self.software:
            self.limits = self.limits._replace(cores=_SOFTWARE_CORES)
        for name, least in _LEAST.items():
            if (has := getattr(self.limits, name)) < least:
                raise RuntimeError(f"Arena: {self.name} has {name}={has}, and {least} are needed")
        features = {"timestamp-query"} & adapter.features
        self._device = adapter.request_device_sync(
            required_features=features, required_limits=asked
        )
        self._layout = functools.cache(self._new_layout)
        # Making these anew would take most of a small submission's time.
        self._uniforms: list[Buffer] = []
        self._readback = self._create(_LEAST["buffer_bytes"], _READBACK)
        self._lasting: set[Buffer] = set()
        self._bound: dict[tuple[Buffer, ...], Any] = {}

    def buffer(self, nbytes: int, owner: object) -> Buffer:
        """Zeros that shaders read and write. Its bind groups are kept for as long as its owner."""
        buffer = self._create(nbytes, "STORAGE|COPY_SRC")
        self._lasting.add(buffer)
        weakref.finalize(owner, self._forget, buffer).atexit = False
        return buffer

    def _forget(self, buffer: Buffer) -> None:
        self._lasting.discard(buffer)
        self._bound = {}

    def buffer_of(self, data: Any, usage: str = "STORAGE") -> Buffer:
        """A copy of some bytes, which have been read on return."""
        buffer = self._create(-(-len(data) // 4) * 4, usage, mapped=True)
        buffer.write_mapped(bytes(data).ljust(buffer.size, b"\0") if len(data) % 4 else data)
        buffer.unmap()
        return buffer

    def _create(self, nbytes: int, usage: str, mapped: bool = False) -> Buffer:
        try:
            return self._device.create_buffer(size=nbytes, usage=usage, mapped_at_creation=mapped)
        except _import_wgpu().GPUError as error:
            # wgpu-native reports most failures to allocate as a GPUValidationError with this text.
            if not (isinstance(error, MemoryError) or "Not enough memory" in str(error)):
                raise
            raise MemoryError(f"{self.name} has no room for {format_size(nbytes)} more") from None

    def pipeline(self, source: str, bindings: int) -> Any:
        """Compiles the WGSL of a `Dispatch` that has so many buffers."""
        device = self._device
        layout = device.create_pipeline_layout(bind_group_layouts=[self._layout(bindings)])
        stage = {"module": device.create_shader_module(code=source), "entry_point": "main"}
        return device.create_compute_pipeline(layout=layout, compute=stage)

    def _new_layout(self, bindings: int) -> Any:
        kinds = [{"type": "uniform", "has_dynamic_offset": True}, *[{"type": "storage"}] * bindings]
        entries = [
            {"binding": i, "visibility": "COMPUTE", "buffer": kind} for i, kind in enumerate(kinds)
        ]
        return self._device.create_bind_group_layout(entries=entries)

    def submit(self, dispatches: Sequence[Dispatch], reads: Sequence[Read]) -> None:
        """One submission, which ends with the reads. It waits."""
        encoder = self._device.create_command_encoder()
        self._encode(encoder, [dispatches])
        self._finish(encoder, reads)

    def timed(self, groups: Sequence[Sequence[Dispatch]]) -> list[float]:
        """Runs them, and returns the seconds of each group by the adapter's own clock."""
        device, seconds = self._device, []
        if "timestamp-query" not in device.features:
            raise RuntimeError(f"{self.name} has no clock with which to time its kernels")
        # wgpu-py has no public way to get the length of a tick. This and READ_NOSYNC below are
        # its private names, and the reason that the `wgpu` extra allows only one minor version.
        library = _import_wgpu().backends.wgpu_native._ffi.lib
        tick = library.wgpuQueueGetTimestampPeriod(device.queue._internal) / 1e9
        for start in range(0, len(groups), _MAX_QUERIES // 2):
            part = groups[start : start + _MAX_QUERIES // 2]
            ticks = np.empty(2 * len(part), np.int64)
            queries = device.create_query_set(type="timestamp", count=ticks.size)
            resolved = self._create(ticks.nbytes, "QUERY_RESOLVE|COPY_SRC")
            encoder = device.create_command_encoder()
            self._encode(encoder, part, queries)
            encoder.resolve_query_set(queries, 0, ticks.size, resolved, 0)
            self._finish(encoder, [Read(ticks.view(np.uint8), resolved, 0)])
            seconds += ((ticks[1::2] - ticks[::2]) * tick).tolist()
        return seconds

    def _encode(
        self, encoder: Any, groups: Sequence[Sequence[Dispatch]], queries: Any = None
    ) -> None:
        """A compute pass for each group."""
        arguments = iter(self._arguments([it for group in groups for it in group]))
        for number, group in enumerate(groups):
            stamps = queries and {
                "query_set": queries,
                "beginning_of_pass_write_index": 2 * number,
                "end_of_pass_write_index": 2 * number + 1,
            }
            compute, pipeline = encoder.begin_compute_pass(timestamp_writes=stamps), None
            for it, (uniform, offset) in zip(group, arguments):
                if it.pipeline is not pipeline:
                    compute.set_pipeline(pipeline := it.pipeline)
                compute.set_bind_group(0, self._bind_group(uniform, it.buffers), [offset])
                compute.dispatch_workgroups(it.groups)
            compute.end()

    def _arguments(self, dispatches: Sequence[Dispatch]) -> list[tuple[Buffer, int]]:
        """Uploads them, and says where those of each dispatch lie."""
        sizes = [len(it.arguments) for it in dispatches]
        nbytes, places = min(self.limits.buffer_bytes, _UNIFORM_BYTES), []
        packs = _packed(sizes, self.limits.argument_alignment, nbytes - ARGUMENT_BYTES)
        while len(self._uniforms) < len(packs):
            self._uniforms.append(self._create(nbytes, "UNIFORM|COPY_DST"))
        for uniform, (pack, offsets) in zip(self._uniforms, packs):
            data = bytearray(offsets[-1] + sizes[pack[-1]])
            for i, offset in zip(pack, offsets):
                data[offset : offset + sizes[i]] = dispatches[i].arguments
            self._device.queue.write_buffer(uniform, 0, data)  # after all earlier submissions
            places += [(uniform, offset) for offset in offsets]
        return places

    def _bind_group(self, uniform: Buffer, buffers: Sequence[Buffer]) -> Any:
        bound, key = self._bound, (uniform, *buffers)
        if key in bound:
            return bound[key]
        ranges = [{"buffer": uniform, "size": ARGUMENT_BYTES}, *[{"buffer": it} for it in buffers]]
        entries = [{"binding": i, "resource": it} for i, it in enumerate(ranges)]
        group = self._device.create_bind_group(layout=self._layout(len(buffers)), entries=entries)
        if self._lasting.issuperset(buffers):
            bound[key] = group
        return group

    def _finish(self, encoder: Any, reads: Sequence[Read]) -> None:
        # A copy between buffers takes whole words, so each read is widened to them.
        sizes = [-(-(it.offset % 4 + it.target.size) // 4) * 4 for it in reads]
        mapped: list[tuple[Buffer, list[int], list[int]]] = []
        for pack, offsets in _packed(sizes, 4, self.limits.buffer_bytes):
            staging, nbytes = self._readback, offsets[-1] + sizes[pack[-1]]
            if mapped or nbytes > staging.size:
                staging = self._create(nbytes, _READBACK)
            for i, offset in zip(pack, offsets):
                _, source, start = reads[i]
                encoder.copy_buffer_to_buffer(source, start // 4 * 4, staging, offset, sizes[i])
            mapped.append((staging, pack, offsets))
        self._device.queue.submit([encoder.finish()])
        for staging, pack, offsets in mapped:
            staging.map_sync("READ_NOSYNC")  # a plain "READ" would make a submission of its own
            data = staging.read_mapped(copy=False)
            for i, offset in zip(pack, offsets):
                target, _, start = reads[i]
                target[:] = np.frombuffer(data, np.uint8, target.size, offset + start % 4)
            staging.unmap()
        if not reads:
            self._device.queue.on_submitted_work_done_sync()


def _packed(sizes: Sequence[int], alignment: int, room: int) -> list[tuple[list[int], list[int]]]:
    """Puts items into buffers of `room` bytes, in order. Gives each buffer's items and offsets."""
    packs: list[tuple[list[int], list[int]]] = []
    end = room
    for i, size in enumerate(sizes):
        if end + size > room:
            packs.append(([], []))
            end = 0
        packs[-1][0].append(i)
        packs[-1][1].append(end)
        end += -(-size // alignment) * alignment
    return packs


def _adapters() -> list[Any]:
    """The fastest kind first. OpenGL offers the same GPUs again, with fewer abilities."""
    found = _import_wgpu().gpu.enumerate_adapters_sync()
    found = [it for it in found if not it.info["backend_type"].startswith("OpenGL")]
    if not found:
        raise RuntimeError(
            "Arena(device='wgpu') found no adapter. It needs a Vulkan driver, such as those of "
            "Debian's mesa-vulkan-drivers. Without one, use device='cpu'."
        )
    ranks = {kind: rank for rank, kind in enumerate(_BY_PREFERENCE)}
    return sorted(found, key=lambda it: ranks.get(it.info["adapter_type"], ranks["Unknown"]))


def _import_wgpu() -> Any:
    try:
        import wgpu
    except ImportError as error:
        raise RuntimeError(
            f"Arena(device='wgpu') needs the wgpu package ({error}): pip install 'pinarena[wgpu]'"
        ) from error
    return wgpu
