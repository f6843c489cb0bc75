"""`compile_step` on a CUDA device: where its tensors lie, and what it refuses."""

from unittest import mock

import pytest
from support.cuda_steps import assert_as_on_cpu, batch, classifying, mlp, nn, pytorch_on_gpu, torch

import graph.torch
from arena.devices.cuda import CudaDevice
from graph import GraphError
from graph.core.feeds import Feeds
from graph.torch import FallbackWarning, compile_step
from graph.torch.step.evaluation import Evaluator

__all__ = ["pytorch_on_gpu"]


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_warm_step_copies_only_its_inputs_and_its_loss_and_those_on_the_device():
    model = mlp("cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    step, (x, y) = classifying(model, optimizer), batch("cuda")
    addresses = [p.data_ptr() for p in model.parameters()]
    step(x, y), step(x, y)
    before = model[0].weight.cpu()
    with (
        spy(CudaDevice, "upload") as up,
        spy(CudaDevice, "download_all") as down,
        spy(CudaDevice, "copy") as across,
        spy(Evaluator, "_prepare") as prepare,
        spy(Feeds, "bind") as bind,
    ):
        loss = step(x, y)
    assert not (up.called or prepare.called or bind.called)
    (((_, copies), _),) = down.call_args_list
    assert [array.nbytes for array, _ in copies] == [24], "the status word alone"
    (_, _, from_x, _), (_, _, from_y, _), (_, to_loss, _, _) = [c.args for c in across.mock_calls]
    assert (from_x, from_y, to_loss) == (x.data_ptr(), y.data_ptr(), loss.data_ptr())
    assert type(loss) is torch.Tensor and loss.is_cuda and not loss.requires_grad
    assert [p.data_ptr() for p in model.parameters()] == addresses
    assert not torch.equal(model[0].weight.cpu(), before)
    assert step.provenance()["engine"] == "cuda"


def test_a_step_that_checks_no_index_never_waits():
    model, (x, _) = mlp("cuda"), batch("cuda")
    step = compile_step(lambda x: model(x).sum(), torch.optim.AdamW(model.parameters()))
    step(x), step(x)
    with spy(CudaDevice, "download_all") as down, spy(CudaDevice, "synchronize") as wait:
        step(x)
    assert not down.called and not wait.called


class Language(nn.Module):
    """It makes tensors on its device in each of the usual ways."""

    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Embedding(3, 4), nn.BatchNorm1d(4)
        self.register_buffer("seen", torch.zeros((), dtype=torch.int32))
        self.scale, self.last = torch.tensor(0.5), None  # `to` leaves these on the CPU

    def forward(self, ids, shift):
        device, n = self.table.weight.device, len(ids)
        x = self.norm(self.table(ids)) * self.scale + shift
        x = x + torch.arange(n, device=ids.device)[:, None] + torch.tensor([1.0], device=device)
        x = torch.ones(n, n).tril().to(device) @ nn.functional.dropout(x, 0.25)
        x = x[:, torch.tensor([True, False, True, True], device=device)]
        self.seen += n
        self.last = x.detach()
        return x.sum(), {"x": x.T, "host": x.cpu(), "ids": ids.int(), "number": x.sum().item()}


def test_constants_buffers_draws_and_results_are_those_of_the_cpu():
    def scenario(device):
        torch.manual_seed(0)
        model, (_, ids) = Language().to(device), batch(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        step = compile_step(model, optimizer, fallback="error")
        results = [step(ids.int(), shift) for shift in (0.5, 1.5)]
        model.scale.fill_(2.0)
        loss, more = step(ids.int(), 2.5)
        devices = [t.device.type for t in (loss, more["x"], more["ids"], model.last, more["host"])]
        assert devices == [*[device] * 4, "cpu"]
        return results, loss, more, model.last, model.state_dict()

    assert_as_on_cpu(scenario)


def test_the_default_device_may_be_the_gpu():
    def scenario(device):
        model, (x, _) = mlp(device), batch(device)

        def loss_of(x):
            y = model(x)
            future = torch.ones(len(x), len(x), dtype=torch.bool).triu(1)
            weights = (y @ y.T).masked_fill(future, -torch.inf).softmax(-1)
            return (weights @ y + torch.zeros_like(y)).sum()

        with torch.device(device):
            return compile_step(loss_of)(x)

    assert_as_on_cpu(scenario)


def test_inputs_may_be_strided_written_on_the_cpu_or_want_gradients():
    def scenario(device):
        model, (x, _) = mlp(device), batch(device)

        def loss_of(strided, counter, host, wanting):
            counter += 1
            return model(strided + host.to(strided.device) + wanting).sum()

        step = compile_step(loss_of, torch.optim.SGD(model.parameters(), lr=0.1))
        given = x.T.contiguous().T, x.clone(), x.cpu().clone(), x.clone()
        losses = [step(*given[:2], *[t.requires_grad_() for t in given[2:]]) for _ in range(2)]
        assert [t.grad.device.type for t in given[2:]] == ["cpu", device]
        with pytest.raises(GraphError, match="shares its memory"):
            step(given[1], *given[1:])
        return losses, given[1], given[2].grad, given[3].grad

    assert_as_on_cpu(scenario)


def test_a_large_result_is_copied_out_on_the_device(monkeypatch):
    monkeypatch.setattr(graph.torch.step.specialised, "_LARGE_BYTES", 64)

    def scenario(device):
        model = mlp(device)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        step = compile_step(lambda x: ((y := model(x)).sum(), y), optimizer)
        results = [step(batch(device)[0]) for _ in range(2)]
        assert results[0][1].device.type == device
        return results

    assert_as_on_cpu(scenario)


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor.numpy().item()
        return torch.from_numpy(x.cpu().numpy() * ctx.factor).to(x.device)

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.factor, None


def test_fallbacks_and_hooks_run_in_pytorch_on_the_device():
    def scenario(device):
        model, seen, factor = mlp(device), [], torch.tensor([3.0])
        model[0].weight.register_hook(lambda grad: seen.append(grad.device.type) or 2 * grad)

        def loss_of(x):
            host = ThroughNumpy.apply(model(x), factor).cpu()
            host.register_hook(lambda grad: seen.append(grad.device.type))
            y = host.to(x.device)
            return torch.linalg.inv(y.T @ y + torch.eye(3, device=x.device)).sum()

        step = compile_step(loss_of, torch.optim.SGD(model.parameters(), lr=0.1))
        with pytest.warns(FallbackWarning, match="inv"):
            losses = [step(batch(device, seed)[0]) for seed in range(2)]
        assert seen == ["cpu", device] * 2
        return losses, model.state_dict()

    assert_as_on_cpu(scenario, exactly=False)


def test_a_bad_index_stops_the_step_before_pytorch_sees_garbage():
    model, (x, y), seen = mlp("cuda"), batch("cuda"), []
    model[0].weight.register_hook(seen.append)
    step, before = classifying(model, torch.optim.SGD(model.parameters())), model[0].weight.cpu()
    with pytest.raises(IndexError):
        step(x, y + 3)
    assert not seen and torch.equal(model[0].weight.cpu(), before)
    step(x, y)
    assert len(seen) == 1


def test_a_step_follows_its_model_between_devices_and_to_other_memory():
    def scenario(device):
        model, losses = mlp("cpu"), []
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        step = classifying(model, optimizer)
        for there in ("cpu", device, device, "cpu"):
            model.to(there)
            model[0].weight.data = model[0].weight.data.clone()
            optimizer.load_state_dict(optimizer.state_dict())
            losses.append(step(*batch(there)))
            assert step.provenance()["engine"] == {"cpu": "native", "cuda": "cuda"}[there]
        return losses, model.state_dict(), optimizer.state_dict()["state"]

    assert_as_on_cpu(scenario)


def test_parameters_may_lie_at_any_offset_of_one_buffer():
    """So do those of an `nn.LSTM` on a GPU."""

    def scenario(device):
        model = mlp(device)
        flat = nn.utils.parameters_to_vector([torch.zeros(1, device=device), *model.parameters()])
        nn.utils.vector_to_parameters(flat.detach()[1:], model.parameters())
        step = classifying(model, torch.optim.SGD(model.parameters(), lr=0.1))
        return [step(*batch(device)) for _ in range(2)], flat

    assert_as_on_cpu(scenario)


def test_a_move_that_would_lose_state_is_refused():
    model = mlp("cpu")
    step = classifying(model, torch.optim.AdamW(model.parameters()), accumulate=2)
    for _ in range(3):
        step(*batch("cpu"))
    model.cuda()
    for call in (lambda: step(*batch("cuda")), step.flush):
        with pytest.raises(GraphError, match="moved from cpu to cuda:0 while gradients"):
            call()
    model.cpu()
    step.flush()
    model.cuda()
    with pytest.raises(GraphError, match=r"'exp_avg' of .* on cpu, but the parameter .* on cuda:0"):
        step(*batch("cuda")), step(*batch("cuda"))


def test_a_model_on_two_devices_is_refused(on_gpu):
    for other in ["cpu"] if on_gpu and torch.cuda.device_count() == 1 else ["cpu", "cuda:1"]:
        model = mlp("cuda")
        last = model[2].to(other)
        step = compile_step(
            lambda x, model=model, last=last: last(model[0](x).to(last.bias.device))
        )
        with pytest.raises(GraphError, match=f"is on {other}, but the step also uses cuda:0"):
            step(batch("cuda")[0])


def test_an_input_on_the_wrong_device_raises_as_in_pytorch():
    step = compile_step(mlp("cuda"))
    step(batch("cuda")[0])
    with pytest.raises(RuntimeError, match="same device"):
        step(batch("cpu")[0])


def test_autocast_on_the_device_is_refused():
    step, (x, _) = compile_step(mlp("cuda")), batch("cuda")
    step(x)
    torch.set_autocast_enabled("cuda", True)
    try:
        with pytest.raises(GraphError, match="autocast is on"):
            step(x)
        compile_step(mlp("cpu"))(batch("cpu")[0])
    finally:
        torch.set_autocast_enabled("cuda", False)


def test_the_backend_points_to_compile_step():
    torch.compiler.reset()
    with pytest.raises(GraphError, match=r"is on cuda:0.*only on the CPU.*compile_step"):
        torch.compile(torch.sin, backend="pinarena")(batch("cuda")[0])
