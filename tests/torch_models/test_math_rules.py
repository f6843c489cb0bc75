"""The rules for arithmetic, reductions and products give what eager PyTorch gives."""

import torch
import torch.nn.functional as F

from tests.support.lowered import assert_like_eager


def normal(*shape, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, dtype=dtype, generator=generator).requires_grad_()


def test_everyday_ops():
    def fn(x, y, n):
        return [
            *(x + y, x - 2, 1 - x, x * y, x / y, torch.add(x, y, alpha=2), x**2, 2**x, -x, n / 2),
            *(x.exp(), x.tanh(), F.gelu(x), F.silu(x), x.relu(), x.softmax(-1), x.log_softmax(0)),
            *(x > y, (n >= 1) & (n != 2), ~(n < 1), torch.where(x > 0, x, 0.5), x.clamp(-1, 1)),
            *(x.masked_fill(n == 0, -1e9), torch.min(x, y), x.double(), n.float(), x.clone()),
            *(x.sum(), x.mean(-1, keepdim=True), x.var(0), x.std(), x.norm(dim=1), x.amax(0)),
            *(x.max(1), x.argmax(), x.topk(2), x.sort(0), x.cumsum(1), x.logsumexp(1), n.any()),
            *(x @ y, torch.einsum("ij,j->i", x, y), n // 2, n % 2, n @ n, x.prod(1)),
        ]

    assert_like_eager(fn, normal(3, 4), normal(4), torch.arange(4))
