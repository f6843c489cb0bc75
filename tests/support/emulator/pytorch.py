"""Gives a CPU build of PyTorch tensors on the emulated GPU.

They are plain tensors whose device is CUDA to all of PyTorch: to its dispatcher, to autograd, to
fake tensors and to DLPack, and so `numpy()` refuses them. An op on them waits for the current
stream and runs the CPU's kernel, but what it writes arrives only when that stream next runs. As
under the caching allocator, memory that was dropped is overwritten by later work on the stream
that allocated it, whoever else may still be using it.
"""

import ctypes
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from support.emulator import build, device
from torch.utils._pytree import tree_leaves, tree_map_only

from arena.devices import open_device
from arena.devices.cuda_driver import context_of
from graph.torch.ir.schemas import by_name, written_arguments

aten, Key = torch.ops.aten, torch._C.DispatchKey
_NO_KERNEL = (aten.empty, aten.empty_strided)
_TAKE_CPU_TENSORS = (aten.copy_, aten.index, aten._index_put_impl_)
_NON_BLOCKING = 1


class Gpu:
    def __init__(self, label):
        self._label, self._device = label, open_device("cuda:0")
        self.current = self._device.stream
        self._storages = []
        self._kept = []
        self._lock = threading.RLock()

    def call(self, name, *arguments):
        with context_of(self._device.driver, self._device.context):
            assert self._device.driver[name](*map(ctypes.c_void_p, arguments)) == 0, name

    def new_stream(self):
        stream = ctypes.c_void_p()
        self.call("cuStreamCreate", ctypes.addressof(stream), _NON_BLOCKING)
        return stream.value

    @contextmanager
    def using(self, stream):
        before, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = before

    def synchronize(self):
        self.call("cuCtxSynchronize")

    def run(self, op, *args, **kwargs):
        with (
            self._lock,
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            if op.overloadpacket is aten.set_:  # it takes a storage, and reads nothing
                return op.redispatch(torch._C.DispatchKeySet(Key.CPU), *args, **kwargs)
            if op.is_view or op.overloadpacket in _NO_KERNEL:
                return self._on_cpu(op, args, kwargs)[0]
            if op.overloadpacket not in _TAKE_CPU_TENSORS:
                _check_devices(op, _tensors_in((args, kwargs)))
            self.call("cuStreamSynchronize", self.current)
            self._overwrite_dropped()
            named = by_name(op, args, kwargs)
            targets = _tensors_in([named.get(name) for name in written_arguments(op)])
            before = {_memory(t): ctypes.string_at(*_memory(t)) for t in targets if t.is_cuda}
            result, made = self._on_cpu(op, args, kwargs)
            for memory in {_memory(t) for t in [*targets, *made] if t.is_cuda and t.numel()}:
                self._write_late(*memory, before.get(memory))
            return result

    def _on_cpu(self, op, args, kwargs):
        """The result, and the tensors in it that are new."""
        given = _tensors_in((args, kwargs))
        on_gpu = [(t, t.get_device()) for t in given if t.is_cuda]
        index = (kwargs["device"].index or 0) if kwargs.get("device") else on_gpu[0][1]
        for t, _ in on_gpu:
            self._label(t, -1)
        try:
            result = op(*args, **tree_map_only(torch.device, lambda _: "cpu", kwargs))
        finally:
            for t, own in on_gpu:
                self._label(t, own)
        made = [t for t in _tensors_in(result) if not any(t is it for it in given)]
        for t in made:
            self._label(t, index)
            if not op.is_view:
                self._storages.append((t.untyped_storage(), self.current))
        return result, made

    def _write_late(self, address, nbytes, before):
        """Takes back what a kernel has written, and queues the write."""
        after = ctypes.string_at(address, nbytes)
        ctypes.memmove(address, before or b"\xff" * nbytes, nbytes)
        self._kept.append(source := ctypes.create_string_buffer(after))
        self.call("cuMemcpyDtoDAsync_v2", address, ctypes.addressof(source), nbytes, self.current)

    def _overwrite_dropped(self):
        kept = []
        for storage, stream in self._storages:
            if stream == self.current and torch._C._storage_Use_Count(storage._cdata) == 1:
                ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
                self._kept.append(storage)  # a kernel that comes too late must not crash
            else:
                kept.append((storage, stream))
        self._storages = kept


def _tensors_in(item):
    return [it for it in tree_leaves(item) if isinstance(it, torch.Tensor)]


def _memory(t):
    storage = t.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


def _check_devices(op, tensors):
    if len({t.device for t in tensors if t.is_cuda or t.ndim}) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")


@contextmanager
def emulated_pytorch():
    """Inside it and `device.emulated`, `model.cuda()` and `torch.cuda.stream` work."""
    shim = ctypes.CDLL(str(build.for_pytorch(Path(torch.__file__).parent)))
    gpu = Gpu(lambda t, index: shim.label(ctypes.c_void_p(t._cdata), index))
    # Autograd counts the devices at its first backward, and would start a thread for each.
    with torch.enable_grad():
        torch.ones((), requires_grad=True).backward()
    with ExitStack() as stack:
        stack.enter_context(device.setting(behind=True))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        shim.install(True)
        stack.callback(shim.install, False)
        every_op = stack.enter_context(torch.library._scoped_library("_", "IMPL"))
        every_op.fallback(gpu.run, "CUDA")
        ops = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        # The fallback comes after a composite `copy_`, and cannot serve `torch.tensor` in a mode.
        for op in (aten.copy_.default, aten.empty.memory_format, aten.empty_strided.default):
            ops.impl(op, partial(gpu.run, op), "CUDA")
        patch = partial(mock.patch.multiple, create=True)
        stack.enter_context(patch(torch._C, _cuda_getCurrentRawStream=lambda index: gpu.current))
        stack.enter_context(
            patch(
                torch.cuda,
                _lazy_init=lambda: None,
                _sleep=lambda cycles: None,  # queued work is behind the host as it is
                Stream=type("Stream", (), {"__new__": lambda _: gpu.new_stream()}),
                stream=gpu.using,
                synchronize=gpu.synchronize,
                is_current_stream_capturing=lambda: False,
                default_generators=(torch.default_generator,),  # which the CPU's kernels use
            )
        )
        yield
