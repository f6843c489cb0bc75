"""Random ops draw from our generator, in the distributions that eager PyTorch draws from."""

import pytest
import torch
import torch.nn.functional as F
from support.lowered import cotangents, run_lowered
from torch import distributions

from graph.torch import compile_step
from graph.torch.errors import FallbackWarning

N = 4000
# Two samples of N from one distribution are further apart than this less than once in 10^6.
LARGEST_DISTANCE = 0.062


def draws(x):
    weights = x[:, None] * torch.tensor([1.0, 0.0, 3.0, 6.0])
    pairs = weights.multinomial(2)
    return {
        "rand": torch.rand(N, dtype=torch.float64),
        "randn": torch.randn_like(x),
        "randint": torch.randint(-2, 3, (N,)),
        "wide randint": torch.randint_like(x, 2**40, dtype=torch.long),
        "random_": x.clone().random_(3, 7),
        "random_ int64": x.long().random_(),
        "randperm": torch.randperm(N).diff(prepend=x[:1].long()),
        "normal": torch.normal(x, x * 2),
        "normal_": x.clone().normal_(-1, 3),
        "uniform_": x.clone().uniform_(-1, 3),
        "log_normal_": x.clone().log_normal_(),
        "exponential_": x.clone().exponential_(2),
        "cauchy_": x.clone().cauchy_(1, 2),
        "geometric_": x.clone().geometric_(0.3),
        "geometric": distributions.Geometric(x * 0.3).sample(),
        "bernoulli": (x * 0.3).bernoulli(),
        "bernoulli_": x.bool().bernoulli_(0.8),
        "without replacement": pairs[:, 0] * 4 + pairs[:, 1],
        "with replacement": weights[0].multinomial(N, True),
        "categorical": distributions.Categorical(weights).sample(),
        "gumbel_softmax": F.gumbel_softmax(weights, 2)[:, 2],
        "laplace": distributions.Laplace(x, x).rsample(),
        "small gamma": distributions.Gamma(x * 0.1, x).sample(),
        "gamma": distributions.Gamma(x * 7, x).sample(),
        "beta": distributions.Beta(x * 0.5, x * 3).sample(),
        "dropout_": F.dropout(x.clone(), 0.3, inplace=True),
        "native_dropout": torch.mul(*torch.native_dropout(x, 0.3, True)),
        "dropout1d": F.dropout1d(x.expand(1, 3, N).mT, 0.3).sum(2)[0],
        "alpha_dropout": F.alpha_dropout(x, 0.3, True),
        "feature_alpha_dropout": F.feature_alpha_dropout(x.expand(1, 3, N).mT, 0.3, True).sum(2)[0],
        "rrelu": F.rrelu(-x, training=True),
    }


def distance(a, b):
    a, b = (it.double().sort().values for it in (a, b))
    points = torch.cat([a, b])
    points += 1e-5 * points.abs()  # so that rounding does not part equal outcomes
    below = [torch.searchsorted(it, points, right=True) for it in (a, b)]
    return (below[0] - below[1]).abs().max() / N


def test_draws_are_distributed_as_eagers_are():
    torch.manual_seed(0)
    ours, theirs = run_lowered(draws, [torch.ones(N)])[0], draws(torch.ones(N))
    for name, expected in theirs.items():
        assert (ours[name].shape, ours[name].dtype) == (expected.shape, expected.dtype), name
        assert distance(ours[name], expected) < LARGEST_DISTANCE, name


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.dropout(x, 0.5),
        lambda x: F.dropout1d(x, 0.5),
        lambda x: F.rrelu(x, training=True),
        lambda x: distributions.Normal(0, x.abs()).rsample(),
        lambda x: torch.utils.checkpoint.checkpoint(F.dropout, x, use_reentrant=False),
    ],
)
def test_the_gradient_uses_forwards_draw(fn):
    x = torch.linspace(-1, 1, 60).view(2, 10, 3).requires_grad_()
    y, (grad,), _, _ = run_lowered(fn, [x])
    assert not torch.equal(y, x)
    torch.testing.assert_close(grad * x, cotangents([y])[0] * y)


def test_a_gamma_draw_has_eagers_gradient():
    alpha = torch.logspace(-1.3, 3, 200, dtype=torch.float64, requires_grad=True)
    x, (grad,), _, _ = run_lowered(torch._standard_gamma, [alpha])
    expected = cotangents([x])[0] * torch._standard_gamma_grad(alpha.detach(), x)
    torch.testing.assert_close(grad, expected, rtol=2e-3, atol=0)


def test_draws_are_new_in_each_step_and_follow_the_seed():
    step = compile_step(lambda x: (torch.rand_like(x), torch.rand_like(x)), fallback="error")
    results = []
    for seed in (0, 0):
        torch.manual_seed(seed)
        results.append(torch.stack([*step(torch.ones(8)), *step(torch.ones(8))]))
    assert torch.equal(*results)
    assert len(results[0].unique()) == 32


def test_a_generator_is_left_to_pytorch():
    generator = torch.Generator().manual_seed(3)
    step = compile_step(lambda x: x + torch.rand(4, generator=generator))
    with pytest.warns(FallbackWarning, match="generator"):
        drawn = step(torch.zeros(4))
    assert torch.equal(drawn, torch.rand(4, generator=generator.manual_seed(3)))


@pytest.mark.parametrize(
    "fn", [lambda x: x.multinomial(1), torch.bernoulli, lambda x: torch.normal(0, x)]
)
def test_a_bad_parameter_raises(fn):
    with pytest.raises(RuntimeError, match="needs"):
        run_lowered(fn, [torch.tensor([0.5, -1.0])])


def test_a_draw_with_no_rule_runs_in_pytorch():
    def fn(x):
        counts = distributions.Binomial(5, x / 2).sample() + distributions.Poisson(x).sample()
        return counts + distributions.Beta(x, x).rsample()

    *_, lowering = run_lowered(fn, [torch.ones(3, requires_grad=True)], fallback="warn")
    names = {call.op.overloadpacket.__name__ for call, _ in lowering.fallbacks}
    assert names == {"binomial", "poisson", "_dirichlet_grad"}
