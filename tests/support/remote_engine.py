"""An engine whose kernels run in another process: a build of csrc/tests/launch_server.c."""

import ctypes
import struct
import subprocess
from contextlib import contextmanager

from numpy.lib.array_utils import byte_bounds

from graph.engines.base import Engine
from graph.engines.dtypes import DTYPE_TABLE
from graph.engines.kernels import KERNELS
from graph.engines.memory import address
from graph.engines.tensor import MAX_RANK

TENSOR = struct.Struct(f"Qii{2 * MAX_RANK}q")  # a pk_tensor


@contextmanager
def remote_engine(*command):
    """Starts the server, and gives the class of the engines that use it."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        isa, width, has_fma = server.stdout.readline().decode().split()

        class RemoteEngine(Engine):
            name, vector_bytes = "remote", int(width)

            def launch(self, kernel, outs, ins, params):
                spans = _merged(byte_bounds(self.view(t)) for t in (*outs, *ins) if t and t.size)
                message, offsets = _message(KERNELS[kernel], [*outs, *ins], params, spans)
                counts = KERNELS[kernel].id, len(outs), len(ins), len(params), len(message)
                server.stdin.write(struct.pack("5q", *counts) + message)
                server.stdin.flush()
                reply = server.stdout.read(len(message))
                if len(reply) < len(message):
                    raise RuntimeError(f"{kernel}: the server ended with status {server.wait()}")
                for (start, stop), offset in zip(spans, offsets):
                    ctypes.memmove(start, reply[offset : offset + stop - start], stop - start)

            def provenance(self):
                facts = {"engine": self.name, "device": "cpu", "isa": isa, "threads": None}
                return facts | {"portable_bits": has_fma == "1"}

        yield RemoteEngine


def _merged(spans):
    """Operands that overlap here must overlap there too."""
    merged = []
    for start, stop in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged


def _message(kernel, tensors, params, spans):
    """The message, and where each span of memory lies in it."""
    message = bytearray(TENSOR.size * len(tensors) + 8 * len(params) + 8)

    def append(data, like_address=0):
        message.extend(bytes((like_address - len(message)) % 64) + data)
        return len(message) - len(data)

    offsets = [append(ctypes.string_at(start, stop - start), start) for start, stop in spans]
    for i, t in enumerate(tensors):
        if t is not None:
            at = address(t)
            found = (to + at - a for (a, b), to in zip(spans, offsets) if a <= at < b)
            padding = (0,) * (MAX_RANK - t.ndim)
            layout = DTYPE_TABLE[t.dtype].id, t.ndim, *t.shape, *padding, *t.strides, *padding
            TENSOR.pack_into(message, i * TENSOR.size, next(found) if t.size else 8, *layout)
    types = {it.place % len(params): it.type for it in kernel.params if not it.repeated}
    for i, param in enumerate(params):
        if types.get(i) == "program":
            param = 0 if param is None else append(param)
        code, place = "d" if types.get(i) == "float" else "q", TENSOR.size * len(tensors) + 8 * i
        struct.pack_into(code, message, place, param)
    return message, offsets
