"""The rules of linear layers, embeddings, norms and losses, against eager PyTorch."""

from functools import partial
from math import inf

import pytest
import torch
from support.lowered import assert_like_eager, run_lowered
from support.torch_layers import assert_module_like_eager, assert_one_trace_serves, normal
from torch import nn
from torch.nn import functional as F


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def test_linear_layers_take_every_rank_of_weight_and_bias():
    def layers(x, weight, bias, cube):
        vector, row = F.linear(x, weight[0]), F.linear(x[0], weight, bias[None])
        return F.linear(x, weight, bias), vector, row, F.bilinear(x, x[..., :2], cube, bias)

    assert_like_eager(layers, normal(2, 3, 4), normal(5, 4), normal(5), normal(5, 4, 2))


def test_embedding_honours_its_options():
    def lookups(ids, table, bounded):
        return (
            F.embedding(ids, table, padding_idx=-1),
            F.embedding(ids, table, 0, scale_grad_by_freq=True),
            F.embedding(ids, bounded, max_norm=1.5, norm_type=1.0),
            F.embedding(ids, table.detach(), sparse=True),
            F.embedding(ids, (table * 9).long()),
        )

    assert_like_eager(lookups, torch.tensor([[0, 4, 2], [2, 2, 1]]), normal(5, 3), normal(5, 3))


def test_bags_may_be_empty_padded_weighted_and_tied():
    def bags(ids, offsets, table, weights):
        bag, ends = partial(F.embedding_bag, ids, table), F.pad(offsets, (0, 1), value=6)
        return (
            [bag(offsets, mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")],
            bag(ends, mode="sum", per_sample_weights=weights, include_last_offset=True),
            [F.embedding_bag(ids.view(2, 3), table, mode=mode) for mode in ("mean", "max")],
        )

    ids, table = torch.tensor([3, 0, 1, 1, 2, 3]), torch.tensor([[1.0, 2], [7, 0], [1, 5], [1, 2]])
    assert_like_eager(bags, ids, torch.tensor([0, 2, 2, 3]), table.requires_grad_(), normal(6))
    with pytest.raises(RuntimeError, match="offsets must start at 0"):
        run_lowered(F.embedding_bag, (ids, table, torch.tensor([0, 4, 2])))


def test_norms():
    def norms(x, weight, bias, plane):
        return (
            F.layer_norm(x, (3, 2), plane, plane * 2, 0.1),
            F.rms_norm(x, (2,)),
            F.group_norm(x, 2, weight, bias),
            F.instance_norm(x, weight=weight, bias=bias),
            F.normalize(x),
            torch._weight_norm(x, x[:, :1, :1, :1]),
        )

    assert_like_eager(norms, normal(2, 4, 3, 2), normal(4), normal(4), normal(3, 2))


class _Twice(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        return self.norm(self.norm(x).exp()), self.norm.running_mean is None


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.BatchNorm1d(3), (5, 3)),
        (nn.BatchNorm1d(3, momentum=None), (2, 3, 4)),
        (nn.BatchNorm2d(3, momentum=0.7, affine=False), (1, 3, 4, 2)),
        (nn.BatchNorm2d(3).eval(), (2, 3, 1, 2)),
        (nn.BatchNorm2d(3), (0, 3, 2, 2)),
        (nn.BatchNorm3d(3, track_running_stats=False).eval(), (2, 3, 2, 1, 2)),
        (nn.InstanceNorm1d(3, affine=True, track_running_stats=True), (2, 3, 5)),
    ],
)
def test_running_statistics_chain_through_two_calls(norm, shape):
    for t in norm.state_dict().values():
        t += torch.rand(t.shape).to(t.dtype)
    assert_module_like_eager(_Twice(norm), normal(*shape), atol=1e-4)


def test_the_other_forms_of_batch_norm():
    def forms(x, weight, mean, var):
        aten, operands = torch.ops.aten, (x, weight, weight * 2, mean, var)
        return (
            aten.native_batch_norm(*operands, True, 0.3, 0.1),
            aten._native_batch_norm_legit(*operands, True, 0.3, 0.1)[0],
            aten._native_batch_norm_legit(x, weight, None, True, 0.3, 0.1)[0],
            aten._batch_norm_with_update(*operands, 0.3, 0.1)[0],
            aten._native_batch_norm_legit_functional(*operands, True, 0.3, 0.1)[3:],
            aten._native_batch_norm_legit_no_training(x, weight, None, mean + 1, var + 1, 0, 0.1)[
                0
            ],
        )

    assert_like_eager(forms, normal(4, 3, 2), normal(3), torch.randn(3), torch.rand(3))


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_the_classes_are_the_second_axis(reduction):
    def losses(x, ids, weight):
        loss = partial(F.cross_entropy, reduction=reduction)
        return (
            loss(x, ids, ignore_index=1),
            loss(x, ids, weight, ignore_index=1, label_smoothing=0.2),
            loss(x, x.flip(0).softmax(1), weight, label_smoothing=0.1),
            loss(x[0, :, 0, 0], ids[0, 0, 0]),
            loss(x[..., 0, 0], ids[:, 0, 0].byte()),
            F.nll_loss(x[..., 0], ids[..., 0], weight, reduction=reduction),
        )

    assert_like_eager(losses, normal(2, 3, 4, 2), torch.randint(3, (2, 4, 2)), torch.rand(3))


def test_a_mean_of_no_targets_is_nan_with_a_gradient_of_zero():
    def losses(x, ids):
        return F.cross_entropy(x, ids), F.cross_entropy(x, ids, torch.ones(3)), F.nll_loss(x, ids)

    assert all(it.isnan() for it in losses(normal(2, 3), torch.full((2,), -100)))
    assert_like_eager(losses, normal(2, 3), torch.full((2,), -100))


@pytest.mark.filterwarnings("ignore:Using a target size")
def test_distances_pair_every_row_with_every_target():
    kinds = F.mse_loss, F.l1_loss, partial(F.huber_loss, delta=0.5), F.smooth_l1_loss
    assert_like_eager(lambda x, y: [loss(x, y) for loss in kinds], normal(4, 1), normal(4))


def test_losses_of_probabilities_at_zero_and_one():
    def losses(x, p, targets):
        return (
            F.binary_cross_entropy(p, targets, reduction="none"),
            F.binary_cross_entropy_with_logits(x, targets, targets + 1, pos_weight=targets + 2),
            F.kl_div(x, targets, reduction="batchmean"),
        )

    x, p = torch.tensor([-90.0, 90, 0, 1, -1]), torch.tensor([0.0, 1, 0, 1, 0.3])
    targets = torch.tensor([0, 1, 1, 0.2, 0.6])
    assert_like_eager(losses, x.requires_grad_(), p.requires_grad_(), targets)


def test_losses_check_their_values_as_they_run():
    x = torch.tensor([0.5, 1.5])
    with pytest.raises(RuntimeError, match="input should be between 0 and 1"):
        run_lowered(F.binary_cross_entropy, (x, x / 2))
    assert_like_eager(F.gaussian_nll_loss, normal(2), normal(2), x)
    with pytest.raises(ValueError, match="negative var"):
        run_lowered(F.gaussian_nll_loss, (x, x, x - inf))


def test_ctc_loss_runs_in_pytorch():
    lengths = torch.tensor([6, 4]), torch.tensor([3, 1])
    args = normal(6, 2, 4), torch.randint(1, 4, (2, 3)), *lengths
    lowering = assert_like_eager(
        lambda x, *rest: F.ctc_loss(x.log_softmax(2), *rest), *args, fallback="warn"
    )
    assert [call.op for call, _ in lowering.fallbacks] == [torch.ops.aten.ctc_loss.Tensor]


def test_one_trace_serves_other_batches_and_lengths():
    layers = nn.Sequential(nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.InstanceNorm1d(4))

    def loss(x):
        return F.cross_entropy(layers(x), x.argmax(1), reduction="none")

    assert_one_trace_serves(loss, (3, 4, 5), (20, 4, 2))


def test_the_loss_of_one_row_of_labels_has_no_axis():
    loss = partial(F.multilabel_margin_loss, reduction="none")
    assert_like_eager(loss, normal(3), torch.tensor([2, -1, 0]), fallback="warn")
