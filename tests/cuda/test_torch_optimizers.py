"""PyTorch's optimizers under `compile_step` on a CUDA device."""

from functools import partial

import pytest
from support.cuda_steps import assert_as_on_cpu, batch, classifying, mlp, nn, pytorch_on_gpu, torch
from support.thread_ranks import on_ranks

from graph.torch import compile_step

__all__ = ["pytorch_on_gpu"]
optim = torch.optim


def state_of(model, optimizer):
    return model.state_dict(), optimizer.state_dict()["state"]


@pytest.mark.parametrize(
    ("make", "counts_on"),
    [
        (partial(optim.SGD, momentum=0.9), None),
        (optim.AdamW, "cpu"),
        (partial(optim.Adam, capturable=True), "cuda"),
        (partial(optim.Adam, fused=True), "cuda"),
        (optim.RMSprop, "cpu"),
    ],
)
def test_state_lies_where_pytorch_would_put_it(make, counts_on):
    def scenario(device):
        model = mlp(device)
        optimizer = make(model.parameters(), lr=0.1)
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step, losses = classifying(model, optimizer), []
        for seed in range(3):
            losses.append(step(*batch(device, seed)))
            scheduler.step()
        for name, t in optimizer.state[model[0].weight].items():
            assert t.device.type == (counts_on if name == "step" and device == "cuda" else device)
        return losses, state_of(model, optimizer)

    assert_as_on_cpu(scenario)


def test_counts_on_the_host_follow_plain_steps_edits_and_parameters_that_sit_out():
    def scenario(device):
        model, (x, _) = mlp(device), batch(device)
        optimizer = optim.AdamW(model.parameters(), lr=0.1)

        def loss_of(x, whole):
            if not whole:
                with torch.no_grad():
                    model[2].bias.mul_(0.5)  # a write is no update
            return (model if whole else model[0])(x).sum()

        step = compile_step(loss_of, optimizer)
        step(x, True), step(x, False)
        model(x).sum().backward()
        optimizer.step()
        step(x, True), step(x, False)
        optimizer.state[model[0].bias]["step"].numpy()[...] = 100
        step(x, True)
        assert [optimizer.state[p]["step"] for p in model.parameters()] == [6, 101, 4, 4]
        return state_of(model, optimizer)

    assert_as_on_cpu(scenario, exactly=False)


def test_accumulation_clipping_skips_and_a_resumed_run():
    def scenario(device):
        model = mlp(device)
        optimizer = optim.AdamW(model.parameters(), lr=0.1)
        options = {"accumulate": 2, "max_grad_norm": 0.1, "on_nonfinite": "skip"}
        step, (x, y) = classifying(model, optimizer, **options), batch(device)
        losses = [step(x, y), step(x * float("nan"), y), step(x, y), step(-x, y), step(x, y)]
        assert losses.pop(1).isnan() and {it.device.type for it in losses} == {device}
        resumed = classifying(model, optimizer, **options)
        resumed.load_state_dict(step.state_dict())
        resumed.flush()
        assert (resumed.skipped, optimizer.state[model[0].bias]["step"]) == (1, 2)
        return losses, resumed.grad_norm, state_of(model, optimizer)

    assert_as_on_cpu(scenario)


def test_bfloat16_keeps_its_masters_on_the_device():
    def scenario(device):
        model, (x, y) = mlp(device).bfloat16(), batch(device)
        optimizer = optim.AdamW(model.parameters(), lr=1e-3)
        step = classifying(model, optimizer)
        losses = [step(x.bfloat16(), y) for _ in range(2)]
        optimizer.load_state_dict(optimizer.state_dict())
        losses.append(step(x.bfloat16(), y))
        assert optimizer.state[model[0].weight]["float32_master"].device.type == device
        return losses, state_of(model, optimizer)

    assert_as_on_cpu(scenario)


def test_any_other_optimizer_gets_clipped_gradients_on_the_device():
    def scenario(device):
        model = mlp(device)
        model[0].weight.data = model[0].weight.data.T.contiguous().T
        optimizer = optim.Adadelta(model.parameters())
        step = classifying(model, optimizer, max_grad_norm=0.1)
        losses = [step(*batch(device, seed)) for seed in range(2)]
        grads = [p.grad for p in model.parameters()]
        assert {it.device.type for it in grads} == {device} and step.grad_norm > 0.1
        return losses, grads, state_of(model, optimizer)

    assert_as_on_cpu(scenario, exactly=False)


def test_sparse_adam_keeps_its_count_as_an_int():
    def scenario(device):
        torch.manual_seed(0)
        table, (_, ids) = nn.Embedding(5, 4, sparse=True).to(device), batch(device)
        optimizer = optim.SparseAdam(table.parameters(), lr=0.1)
        step = compile_step(lambda ids: table(ids).sum(), optimizer)
        step(ids), step(ids)
        assert repr(optimizer.state[table.weight]["step"]) == "2"
        return state_of(table, optimizer)

    assert_as_on_cpu(scenario)


def test_ranks_take_the_state_of_rank_0_onto_their_own_device():
    def scenario(device):
        models = [mlp(device), mlp(device)]
        optimizers = [optim.AdamW(it.parameters(), lr=0.1) for it in models]
        classifying(models[0], optimizers[0])(*batch(device))
        batches = [batch(device, seed) for seed in range(2)]

        def run(comm):
            model, optimizer = models[comm.rank], optimizers[comm.rank]
            classifying(model, optimizer, comm=comm)(*batches[comm.rank])
            assert optimizer.state[model[0].bias]["exp_avg"].device.type == device
            return state_of(model, optimizer)

        return on_ranks(2, run)

    assert_as_on_cpu(scenario)
