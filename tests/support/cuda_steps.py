"""What the tests of `compile_step` on a CUDA device share. The step on the CPU is their oracle."""

import pytest
from support.gpu import ON_GPU

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402

import graph.torch  # noqa: E402


@pytest.fixture(autouse=True)
def pytorch_on_gpu(gpu):
    if ON_GPU:
        assert torch.cuda.is_available(), "these tests need a CUDA build of PyTorch"
        yield
        return
    if torch.backends.cuda.is_built():
        pytest.skip("the emulator stands in for CUDA only under a CPU build of PyTorch")
    from support.emulator.pytorch import emulated_pytorch

    with emulated_pytorch():
        yield


def mlp(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)).to(device)


def batch(device, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x, y = torch.randn(6, 4, generator=generator), torch.randint(3, (6,), generator=generator)
    return x.to(device), y.to(device)


def classifying(model, optimizer, **options):
    def loss_of(x, y):
        return nn.functional.cross_entropy(model(x), y)

    return graph.torch.compile_step(loss_of, optimizer, **options)


def on_cpu(item):
    return tree_map_only(torch.Tensor, lambda t: t.detach().to("cpu", copy=True), item)


def assert_as_on_cpu(scenario, exactly=True):
    """`scenario(device)` returns tensors and numbers. Only PyTorch's own kernels change a bit."""
    expected, found = on_cpu(scenario("cpu")), on_cpu(scenario("cuda"))
    torch.testing.assert_close(found, expected, **({"rtol": 0, "atol": 0} if exactly else {}))
