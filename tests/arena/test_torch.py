"""PyTorch on an arena."""

import gc
import mmap
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from arena import Arena
from arena.adapters.torch import compile_allocator, load_allocator

torch = pytest.importorskip("torch")


def train(context):
    torch.manual_seed(0)
    with context:
        # oneDNN, behind the convolution, uses the allocator's raw interface.
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.GELU())
        for _ in range(3):
            model(torch.randn(4, 3, 16, 16)).square().mean().backward()
    return model[0].weight.grad


def test_training_gives_the_same_bits_and_leaks_nothing():
    a = Arena(poison=True)
    grad = train(a.use("torch"))
    assert a.owns(grad) and torch.equal(grad, train(nullcontext()))
    del grad
    gc.collect()
    assert a.stats().live_bytes == 0


def test_a_tensor_from_before_may_grow_inside():
    a, x = Arena(), torch.arange(4.0)
    with a.use("torch"):
        assert not a.owns(x)
        x.resize_(1000)
    assert a.owns(x) and x[:4].tolist() == [0, 1, 2, 3]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers():
    a = Arena("16MiB", poison=True)
    with a.use("torch"):
        data = torch.utils.data.TensorDataset(torch.arange(64.0))
        loader = torch.utils.data.DataLoader(data, batch_size=8, num_workers=1, timeout=60)
        assert sum(batch.sum() for (batch,) in loader) == 2016
    a.check()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_workers_refusal_names_the_arena_in_the_parent():
    loader = torch.utils.data.DataLoader(
        [1 << 20], batch_size=None, collate_fn=torch.empty, num_workers=1, timeout=60
    )
    text = r"4194304 bytes in the arena of process \d+, whose capacity is 1048576 bytes"
    with pytest.raises(torch.OutOfMemoryError, match=text), Arena("1MiB").use("torch"):
        list(loader)


def test_the_profiler_sees_the_same_memory():
    def profiled(context):
        with context, torch.profiler.profile(profile_memory=True) as profile:
            torch.ones(1000).exp()
        return [(event.name, event.self_cpu_memory_usage) for event in profile.events()]

    expected = profiled(nullcontext())
    assert {4000, -4000} <= {nbytes for _, nbytes in expected}
    assert profiled(Arena().use("torch")) == expected


def test_a_dropped_arena_is_unmapped_with_no_further_tensor():
    def mapped_bytes():
        return int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE

    with Arena("4GiB").use("torch"):
        torch.empty(1)
        inside = mapped_bytes()
    assert mapped_bytes() < inside - (3 << 30)


def test_a_closed_arena_is_not_said_to_be_full():
    with Arena().use("torch") as a, pytest.raises(RuntimeError, match="arena in use is closed"):
        a.close()
        torch.empty(1)


def test_arena_arrays_pass_through_dlpack_with_no_copy():
    x = Arena().array(np.arange(6.0))
    tensor, address = torch.from_dlpack(x), x.ctypes.data
    del x
    assert tensor.data_ptr() == address and tensor.sum() == 15


def test_a_borrowed_address_never_names_the_block_that_has_it_now():
    a = Arena()
    stale = torch.from_dlpack(a.empty(16))
    a.reset()
    with a.use("torch"):
        new = torch.empty(16)
        assert not a.owns(torch.eye(2).to_sparse())
    assert stale.data_ptr() == new.data_ptr() and a.owns(new) and not a.owns(stale)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_failed_compile_says_what_is_needed(monkeypatch, tmp_path, compiler):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(RuntimeError, match=f"needs a C.* compiler .tried {compiler}"):
        compile_allocator(torch)
    assert not list((tmp_path / "pinarena").iterdir())


def test_the_headers_are_found_where_conda_puts_them(monkeypatch, tmp_path):
    """Its torch/lib has links into the environment, and its torch/include has no c10."""
    package, environment = tmp_path / "torch", tmp_path / "environment"
    for folder in (package / "lib", environment / "lib", environment / "include/c10/core"):
        folder.mkdir(parents=True)
    (package / "lib/libc10.so").symlink_to(environment / "lib/libc10.so")
    (environment / "include/c10/core/CPUAllocator.h").write_text("#error found\n#include <stop>")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    from_conda = SimpleNamespace(**{**vars(torch), "__file__": package / "__init__.py"})
    with pytest.raises(RuntimeError, match="#error found"):
        compile_allocator(from_conda)


def test_a_damaged_file_in_the_cache_is_named(monkeypatch, tmp_path):
    damaged = tmp_path / "pinarena" / compile_allocator(torch).name
    damaged.parent.mkdir()
    damaged.touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(RuntimeError, match=f"cannot load its allocator.* Delete {damaged} "):
        load_allocator.__wrapped__()


def test_the_cache_needs_no_compiler(monkeypatch):
    built = compile_allocator(torch)
    monkeypatch.setenv("CXX", "false")
    assert compile_allocator(torch) == built
