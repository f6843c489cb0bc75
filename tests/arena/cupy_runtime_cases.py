"""The real CudaDevice under CuPy's real streams, devices and pool. test_device.py runs this."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.emulator import runtime
from support.host_device import library, on_host

from arena import Arena
from arena.devices import device_of
from graph import Builder, GraphError

runtime.install()
cupy = pytest.importorskip("cupy")
Device, Stream = cupy.cuda.Device, cupy.cuda.Stream


@pytest.fixture(autouse=True)
def as_in_a_new_thread():
    Stream.null.use()
    library().cuCtxSetCurrent(None)
    runtime.initialised.clear()


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


class ForgetfulStream(Stream):
    """As before CuPy 14.3, the end of its `with` undoes an earlier `use`."""

    def __exit__(self, *error):
        super().__exit__(*error)
        Stream.null.use()


@pytest.mark.parametrize("kind", [Stream, ForgetfulStream])
def test_the_engine_leaves_current_the_stream_that_was_current(kind):
    stream = kind(non_blocking=True).use()
    memory = Builder(engine="cuda")._engine.memory
    assert cupy.cuda.get_current_stream() is stream
    assert memory.as_array(given := cupy.empty(3), "x") is given
    other = Stream().use()
    with pytest.raises(KeyError), memory.device.activate():
        with Stream():
            pass
        assert cupy.cuda.get_current_stream() is stream
        raise KeyError
    assert cupy.cuda.get_current_stream() is other


def test_an_arena_on_another_gpu_makes_no_context_on_the_first():
    memory = Builder(Arena(device="cuda:1"), "cuda")._engine.memory
    assert memory.device.zeros((3,), np.dtype("float32")).device.id == 1
    assert runtime.initialised == {1} and Device().id == 0


@pytest.mark.parametrize(("own", "other"), [(0, 1), (1, 0)])
def test_the_allocator_refuses_another_gpu(own, other):
    a = Arena(device=f"cuda:{own}")
    with a.use(), Device(own):
        assert a.owns(x := cupy.empty(3)) and x.device.id == own
        with Device(other), pytest.raises(RuntimeError, match=f"is on GPU {own}, but CuPy is"):
            cupy.empty(3)
    assert a.stats().allocs == 1


def test_an_input_is_judged_by_the_current_stream_of_its_own_gpu():
    memory = Builder(Arena(device="cuda:1"), "cuda")._engine.memory
    with Device(1):
        x = cupy.empty(3)
        with Stream(), Device(0), pytest.raises(GraphError, match="current stream must be"):
            memory.as_array(x, "x")
    with Stream():
        assert memory.as_array(x, "x") is x


def allocate_under_use(a):
    with a.use():
        return cupy.empty(3)


WAYS = [allocate_under_use, lambda a: a.empty(3), lambda a: a.zeros(3), lambda a: a.array([1])]


@pytest.mark.parametrize("make", WAYS)
def test_no_array_is_made_on_another_stream(make):
    a = Arena(device="cuda")
    with Stream(), pytest.raises(RuntimeError, match="one arena for each stream"):
        make(a)
    assert a.stats().allocs == 0 and a.owns(in_another_thread(make, a))


@pytest.mark.parametrize("make", WAYS)
def test_the_default_stream_of_another_thread_is_another_stream(make):
    def on_own_stream():
        with Stream.ptds:
            return make(a)

    with Stream.ptds:
        a = Arena(device="cuda")
    with pytest.raises(RuntimeError, match="default stream of thread 'MainThread'"):
        in_another_thread(on_own_stream)
    assert a.stats().allocs == 0 and a.owns(on_own_stream())


def test_poison_from_another_thread_is_in_order_with_a_threads_default_stream():
    """The emulated driver takes no work on a per-thread stream."""
    with Stream.ptds:
        a = Arena(device="cuda", poison=True)
        x = a.zeros(3)
    assert not on_host(x).any()
    in_another_thread(a.free, x)
    assert np.isnan(on_host(x)).all()


@pytest.mark.parametrize("name", ["OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "LOCAL_RANK"])
def test_a_rank_takes_its_own_gpu_unless_one_was_chosen(name, monkeypatch):
    def index(device="cuda"):
        return device_of(Arena(device=device)).index

    monkeypatch.setenv("SLURM_LOCALID", "1")
    monkeypatch.setenv(name, "6")  # of four GPUs
    assert index("cuda:3") == 3
    assert index() == index() == in_another_thread(index) == cupy.empty(1).device.id == 2
    Device(0).use()
    assert index() == 0
    monkeypatch.setenv(name, "first")
    with pytest.raises(ValueError, match=f"{name}='first'"):
        in_another_thread(index)


def test_a_copied_engine_stays_on_the_gpu_that_was_named():
    engine = copy.deepcopy(Builder(Arena(device="cuda:1"), "cuda")._engine)
    assert engine.memory.device.index == 1 and Device().id == 0


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(RuntimeError, match="there is no GPU 4: this process sees 4"):
        Arena(device="cuda:4")
