"""Run by test_ranks.py: under torchrun with the address of a file store, or else under mpiexec."""

import copy
import os
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support.models import rows, tiny_mlp, weights
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from graph import GraphError, optim
from graph.distributed import buckets, overlap
from graph.torch import compile_step
from graph.torch.step.optimizers.upper_halves import whole_floats

if len(sys.argv) > 1:
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", sys.argv[1], rank=rank, world_size=2)
    comm = dist.group.WORLD
else:
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    rank = comm.Get_rank()


class Model(nn.Module):
    def __init__(self, seed, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(seed)
        self.frozen = nn.Linear(5, 5).requires_grad_(False)
        self.trunk = nn.Sequential(nn.Linear(5, 6, bias=False), norm(6), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(6, 3) for _ in range(3))
        self.register_buffer("scale", torch.rand(5))
        self.double()

    def forward(self, x, y, head=0):
        if head == "fails":
            return x.sum() if x.sum() > 0 else x.mean()
        return F.cross_entropy(self.heads[head](self.trunk(self.frozen(x) * self.scale)), y)


def batch(seed, size=4):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 5, generator=generator, dtype=torch.float64)
    return x, torch.randint(3, (size,), generator=generator)


def plain_update(model, opt, calls):
    opt.zero_grad()
    for call in calls:
        (model(*call) / len(calls)).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    opt.step()


def assert_alike(model, opt, twin, twin_opt):
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(opt.state_dict()["state"], twin_opt.state_dict()["state"])


def equals_one_process_on_the_whole_batch(kind):
    """Only rank 0 has the right weights, buffers and optimizer state, as if it had loaded them."""
    model, twin = Model(seed=rank), Model(seed=0)
    opt, twin_opt = kind(model.parameters(), 0.05), kind(twin.parameters(), 0.05)
    plain_update(twin, twin_opt, [batch(9)])
    plain_update(model, opt, [(*batch(9), 2 * rank)])
    step = compile_step(model, opt, max_grad_norm=0.5, comm=comm, fallback="error")
    for i in range(3):
        x, y = batch(i, size=8)
        step(x[rank::2], y[rank::2])
        plain_update(twin, twin_opt, [(x, y)])
        assert_alike(model, opt, twin, twin_opt)


def ranks_trace_plan_and_fail_at_different_calls():
    model, twin = Model(seed=rank), Model(seed=0)
    opt, twin_opt = (torch.optim.AdamW(it.parameters(), 0.05) for it in (model, twin))
    step = compile_step(model, opt, max_grad_norm=0.5, accumulate=2, comm=comm)

    def fails(culprit, *bad):
        with pytest.raises(Exception, match=None if rank == culprit else f"rank {culprit} failed"):
            step(*(bad if rank == culprit else batch(0)))

    # For each call, the batch size and the head of each rank.
    windows = [
        [((4, 0), (3, 0)), ((4, 0), (5, 0))],
        [((1, 0), (3, 1)), ((4, 0), (3, 1))],
        [((4, 1), (3, 1))],
    ]
    fails(1, *batch(0), "fails")
    for seed, window in enumerate(windows):
        calls = [[(*batch(seed + n, n), head) for n, head in call] for call in window]
        for call in calls:
            fails(seed % 2, batch(0)[0], torch.full((4,), 7))
            step(*call[rank])
        step.flush()
        plain_update(twin, twin_opt, [it for call in calls for it in call])
        assert_alike(model, opt, twin, twin_opt)
    fails(0, batch(0)[0][:, :2], batch(0)[1])


def statistics_follow_rank_zero_and_all_skip_together():
    model = Model(rank, nn.BatchNorm1d)
    alone, opt = Model(0, nn.BatchNorm1d), torch.optim.SGD(model.parameters(), 0.1)
    step = compile_step(model, opt, comm=comm, on_nonfinite="skip")
    step(*batch(rank))
    alone(*batch(0))
    assert_close(dict(model.named_buffers()), dict(alone.named_buffers()))
    before, (x, y) = copy.deepcopy(model.state_dict()), batch(2)
    step(x / (1 - rank), y)
    assert step.skipped == 1
    assert_close(model.state_dict(), before, rtol=0, atol=0)


class Averaging(Model):
    def forward(self, x, y):
        self.scale = 0.5 * self.scale + x.mean(0)
        return super().forward(x, y)


def assigned_buffers_and_added_parameters_follow_rank_zero():
    model, twin = Averaging(rank), Averaging(0)
    opt = torch.optim.SGD(model.trunk.parameters(), 0.0)
    step = compile_step(model, opt, comm=comm)
    for i in range(2):
        step(*batch(i + 5 * rank))
        twin(*batch(i))
        assert_close(model.state_dict(), twin.state_dict())
        model.heads[i].bias.data += rank
        opt.add_param_group({"params": model.heads[i].parameters()})


def a_line_search_sees_the_mean_loss():
    model, twin = Model(rank), Model(0)
    options = {"max_iter": 3, "line_search_fn": "strong_wolfe"}
    opt, twin_opt = (torch.optim.LBFGS(it.trunk.parameters(), **options) for it in (model, twin))
    x, y = batch(0, size=8)
    compile_step(model, opt, comm=comm)(x[rank::2], y[rank::2])
    twin_opt.step(lambda: (twin_opt.zero_grad(), (loss := twin(x, y)).backward(), loss)[-1])
    assert_close(model.state_dict(), twin.state_dict())


def ranks_that_differ_are_told_so():
    model = nn.Linear(2, 2 + rank)
    step = compile_step(lambda x: model(x).sum(), torch.optim.SGD(model.parameters()), comm=comm)
    with pytest.raises(GraphError, match="disagree"):
        step(torch.ones(2))
    model = Model(seed=0)
    with pytest.raises(GraphError, match="disagree"):
        compile_step(model, torch.optim.Adamax(model.parameters(), 1 + rank), comm=comm)(*batch(0))
    if rank:
        model.trunk[0].weight.data = model.trunk[0].weight.T.contiguous().T
    with pytest.raises(GraphError, match="disagree"):
        compile_step(model, torch.optim.SGD(model.parameters()), comm=comm)(*batch(0))


def later_differences_are_named():
    model = Model(seed=0)
    step = compile_step(model, opt := torch.optim.AdamW(model.parameters()), comm=comm)
    step(*batch(0))
    earlier = copy.deepcopy((model.state_dict(), opt.state_dict()))
    step(*batch(1))
    for change, what in [
        (model.trunk.eval, "the modules that are in evaluation"),
        (lambda: model.load_state_dict(earlier[0]), "the values of their parameters"),
        (lambda: opt.load_state_dict(earlier[1]), "the values of their parameters"),
    ]:
        change() if rank else None
        with pytest.raises(GraphError, match=f"disagree on {what}"):
            step(*batch(0))
        None if rank else change()
        step(*batch(rank))
    with pytest.raises(GraphError, match="disagree on what they are doing"):
        step.flush() if rank else step(*batch(0))


def the_mean_by_weight_is_that_of_all_ranks_rows():
    model, twin = Model(seed=0), Model(seed=0)
    opt, twin_opt = [torch.optim.SGD(it.parameters(), 0.1) for it in (model, twin)]
    step = compile_step(model, opt, max_grad_norm=0.5, comm=comm, weight=lambda x, y: len(y))
    x, y = batch(0, 7)
    step(x.split([2, 5])[rank], y.split([2, 5])[rank])
    plain_update(twin, twin_opt, [(x, y)])
    assert_alike(model, opt, twin, twin_opt)


def other_ways_to_communicate_are_refused():
    model = Model(seed=0)
    opt, wrapped = torch.optim.SGD(model.parameters()), nn.parallel.DistributedDataParallel(model)
    for fn, given in [(wrapped, None), (lambda *it: wrapped(*it), comm)]:
        with pytest.raises(GraphError, match=r"DistributedDataParallel.*\.module.*comm="):
            compile_step(fn, opt, comm=given)(*batch(0))

    def reduces(x, y):
        dist.all_reduce(x := x.clone())
        return model(x, y)

    with pytest.raises(GraphError, match=r"in reduces.*outside the step"):
        compile_step(reduces, opt, comm=comm)(*batch(0))


def has_the_bits_and_the_dropout_masks_of_accumulation():
    def trained(turns, **options):
        model = Model(seed=0, norm=lambda _: nn.Dropout(0.5))
        step = compile_step(model, torch.optim.AdamW(model.parameters()), **options)
        for update in range(2):
            for turn in turns:
                step(*batch(2 * update + turn))
        return [*model.parameters(), torch.get_rng_state()]

    assert all(map(torch.equal, trained([rank], comm=comm), trained([0, 1], accumulate=2)))


def a_graph_takes_a_process_group_or_a_subgroup():
    only_the_last = dist.new_group([1])
    for group, members in [(comm, [0, 1]), (dist.new_group([0, 1]), [0, 1]), (only_the_last, [1])]:
        g, alone = tiny_mlp(), tiny_mlp()
        if rank not in members:
            with pytest.raises(GraphError, match="not in the group"):
                g.compile(optim.SGD(g.parameters()), comm=group)
            continue
        g.parameters()[0].data += members.index(rank)
        step = g.compile(optim.AdamW(g.parameters()), comm=group)
        whole = alone.compile(optim.AdamW(alone.parameters()), accumulate=len(members))
        step(**rows(rank))
        for member in members:
            whole(**rows(member))
        assert all(map(np.array_equal, weights(g), weights(alone)))


def bfloat16_has_the_masters_of_accumulation():
    def trained(calls, **options):
        torch.manual_seed(0)
        model = nn.Linear(5, 1).bfloat16()
        opt = torch.optim.AdamW(model.parameters())
        step = compile_step(lambda x: model(x).square().mean(), opt, **options)
        for call in calls:
            step(batch(call)[0].bfloat16())
        return [whole_floats(own["float32_master"]) for own in opt.state.values()]

    ours, alone = trained(range(rank, 6, 2), comm=comm), trained(range(6), accumulate=2)
    assert_close(ours, alone, rtol=0, atol=0)


def buckets_follow_the_model_and_not_the_optimizer():
    def trained(turns, **options):
        model = Model(seed=0)
        opt = torch.optim.AdamW([*model.parameters()][::-1])
        step = compile_step(model, opt, **options)
        if rank:  # it plans before the ranks have met
            step.profile(*batch(0), repeat=1)
        for call in [2 * update + turn for update in range(2) for turn in turns]:
            step(*batch(call))
        return [*model.parameters()]

    start = overlap.Overlap._start
    with mock.patch.object(overlap.Overlap, "_start", side_effect=start, autospec=True) as started:
        ours = trained([rank], comm=comm)
    assert [it.args[-1].size for it in started.call_args_list] == [3, 18] * 2  # a head's
    assert all(map(torch.equal, ours, trained([0, 1], accumulate=2)))


if __name__ == "__main__":
    equals_one_process_on_the_whole_batch(torch.optim.AdamW)
    buckets.BUCKET_BYTES, overlap.COST_PER_POLL = 8, 1
    buckets_follow_the_model_and_not_the_optimizer()
    if dist.is_initialized():
        equals_one_process_on_the_whole_batch(torch.optim.Adamax)  # it runs its own step()
        ranks_trace_plan_and_fail_at_different_calls()
        statistics_follow_rank_zero_and_all_skip_together()
        assigned_buffers_and_added_parameters_follow_rank_zero()
        a_line_search_sees_the_mean_loss()
        has_the_bits_and_the_dropout_masks_of_accumulation()
        bfloat16_has_the_masters_of_accumulation()
        ranks_that_differ_are_told_so()
        later_differences_are_named()
        the_mean_by_weight_is_that_of_all_ranks_rows()
        other_ways_to_communicate_are_refused()
        a_graph_takes_a_process_group_or_a_subgroup()
        dist.destroy_process_group()
    print("checked")
