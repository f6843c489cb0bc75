"""Gives a CPU build of PyTorch tensors on the emulated GPU.

They are plain tensors whose device is CUDA to all of PyTorch: to its dispatcher, to autograd, to
fake tensors and to DLPack, and so `numpy()` refuses them. An op on them waits for the current
stream, and then runs the CPU's kernel. Only a plain copy is queued, so that a test can leave work
behind the host. As under the caching allocator, memory that was dropped is overwritten by later
work on the stream that allocated it, whoever else may still be using it.
"""

import ctypes
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from support.emulator import build, device
from torch.utils._pytree import tree_leaves, tree_map

from arena.devices import open_device

aten, Key = torch.ops.aten, torch._C.DispatchKey
_NO_KERNEL = (aten.empty, aten.empty_strided, aten.set_)
_TAKE_CPU_TENSORS = (aten.copy_, aten.index, aten._index_put_impl_)
_NON_BLOCKING = 1


class Gpu:
    def __init__(self, label):
        self._label, self._device = label, open_device("cuda:0")
        self.streams = [self._device.stream]
        self.current = self._device.stream
        self._storages = []
        self._dropped = []
        self._lock = threading.RLock()

    def call(self, name, *arguments):
        driver = device.library()
        driver.cuCtxPushCurrent_v2(ctypes.c_void_p(self._device.context))
        status = driver[name](*[ctypes.c_void_p(it) for it in arguments])
        driver.cuCtxPopCurrent_v2(ctypes.byref(ctypes.c_void_p()))
        assert status == 0, name

    def new_stream(self):
        stream = ctypes.c_void_p()
        self.call("cuStreamCreate", ctypes.addressof(stream), _NON_BLOCKING)
        self.streams.append(stream.value)
        return stream.value

    @contextmanager
    def using(self, stream):
        before, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = before

    def synchronize(self):
        for stream in self.streams:
            self.call("cuStreamSynchronize", stream)

    def close(self):
        self.synchronize()
        for stream in self.streams[1:]:
            self.call("cuStreamDestroy_v2", stream)

    def copy(self, target, source, non_blocking=False):
        alike = all(
            getattr(target, it) == getattr(source, it) for it in ("shape", "dtype", "device")
        )
        if not (alike and target.is_contiguous() and source.is_contiguous() and target.numel()):
            return self.run(aten.copy_.default, target, source)
        addresses = target.data_ptr(), source.data_ptr()
        self.call("cuMemcpyDtoDAsync_v2", *addresses, target.nbytes, self.current)
        return target

    def run(self, op, *args, **kwargs):
        with (
            self._lock,
            torch._C.DisableTorchFunction(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
        ):
            if op.overloadpacket is aten.set_:  # it takes a storage, and reads nothing
                return op.redispatch(torch._C.DispatchKeySet(Key.CPU), *args, **kwargs)
            given = _tensors_in((args, kwargs))
            on_gpu = [(t, t.get_device()) for t in given if t.is_cuda]
            if op.overloadpacket not in _TAKE_CPU_TENSORS:
                _check_devices(op, given)
            if not (op.is_view or op.overloadpacket in _NO_KERNEL):
                self.call("cuStreamSynchronize", self.current)
                self._overwrite_dropped()
            index = (kwargs["device"].index or 0) if kwargs.get("device") else on_gpu[0][1]
            for t, _ in on_gpu:
                self._label(t, -1)
            try:
                result = op(*args, **tree_map(_on_cpu, kwargs))
            finally:
                for t, own in on_gpu:
                    self._label(t, own)
            for t in _tensors_in(result):
                if not any(t is it for it in given):
                    self._label(t, index)
                    if not op.is_view:
                        self._storages.append((t.untyped_storage(), self.current))
            return result

    def _overwrite_dropped(self):
        kept = []
        for storage, stream in self._storages:
            if stream == self.current and torch._C._storage_Use_Count(storage._cdata) == 1:
                ctypes.memset(storage.data_ptr(), 0xFF, storage.nbytes())
                self._dropped.append(storage)  # a kernel that comes too late must not crash
            else:
                kept.append((storage, stream))
        self._storages = kept


def _tensors_in(item):
    return [it for it in tree_leaves(item) if isinstance(it, torch.Tensor)]


def _on_cpu(item):
    return torch.device("cpu") if isinstance(item, torch.device) else item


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
        stack.callback(gpu.close)
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        shim.install(True)
        stack.callback(shim.install, False)
        every_op = stack.enter_context(torch.library._scoped_library("_", "IMPL"))
        every_op.fallback(gpu.run, "CUDA")
        ops = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        ops.impl("copy_", gpu.copy, "CUDA")
        for op in (aten.empty.memory_format, aten.empty_strided.default):
            ops.impl(
                op, partial(gpu.run, op), "CUDA"
            )  # no fallback serves `torch.tensor` in a mode
        patch = partial(mock.patch.multiple, create=True)
        stack.enter_context(patch(torch._C, _cuda_getCurrentRawStream=lambda index: gpu.current))
        stack.enter_context(
            patch(
                torch.cuda,
                _lazy_init=lambda: None,
                _sleep=lambda cycles: None,  # queued work is behind the host as it is
                Stream=gpu.new_stream,
                stream=gpu.using,
                synchronize=gpu.synchronize,
                is_current_stream_capturing=lambda: False,
                default_generators=(torch.default_generator,),  # which the CPU's kernels use
            )
        )
        yield
