"""Whole training runs that must follow PyTorch's."""

import numpy as np
import pytest
from support.models import builder, tiny_gpt, tokens

from graph import Parameter, ops, optim

torch = pytest.importorskip("torch")
F = torch.nn.functional


def torch_gpt_loss(w, x, y, heads=3):
    def linear(name, h):
        return F.linear(h, w[f"{name}.weight"], w[f"{name}.bias"])

    def norm(name, h):
        return F.layer_norm(h, h.shape[-1:], w[f"{name}.weight"], w[f"{name}.bias"])

    h = w["tokens.weight"][x] + w["places.weight"][: x.shape[1]]
    for block in ("blocks.0", "blocks.1"):
        qkv = linear(f"{block}.qkv", norm(f"{block}.norm1", h))
        q, k, v = qkv.unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        h = h + linear(f"{block}.mix", attended.transpose(1, 2).flatten(2))
        hidden = F.gelu(linear(f"{block}.up", norm(f"{block}.norm2", h)), approximate="tanh")
        h = h + linear(f"{block}.down", hidden)
    return F.cross_entropy(linear("head", norm("norm", h)).flatten(0, 1), y.flatten())


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize(
    ("dtype", "rtol", "atol"), [("float32", 1e-4, 1e-6), ("float64", 1e-9, 1e-12)]
)
def test_ten_adamw_steps_of_a_gpt(engine, dtype, rtol, atol):
    g = tiny_gpt(engine, dtype=dtype)
    twins = {p.name: torch.tensor(p.data, requires_grad=True) for p in g.parameters()}
    ours, theirs = optim.AdamW(g.parameters()), torch.optim.AdamW(twins.values())
    for seed in range(10):
        batch = tokens(seed)
        want = torch_gpt_loss(twins, torch.tensor(batch["x"]), torch.tensor(batch["y"]))
        want.backward()
        np.testing.assert_allclose(g.forward(**batch), want.item(), rtol / 10)
        g.backward()
        for p in g.parameters():
            np.testing.assert_allclose(p.grad, twins[p.name].grad, rtol, atol, err_msg=p.name)
        for opt in (ours, theirs):
            opt.step()
            opt.zero_grad()


@pytest.mark.parametrize("engine", ["native", "numpy"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "maximize": True}),
        ("AdamW", {}),
        ("AdamW", {"betas": (0.5, 0.8), "eps": 1e-3, "weight_decay": 0.3, "maximize": True}),
    ],
)
def test_optimizers_with_clipping_exemptions_and_missing_gradients(engine, kind, options):
    rng = np.random.default_rng(0)
    params = [Parameter(rng.normal(size=n), f"p{n}") for n in (37, 5, 1)]
    builder(engine).build(*map(ops.sum, params))
    twins = [torch.tensor(p.data) for p in params]
    ours = getattr(optim, kind)(params, max_grad_norm=5.0, no_decay=["p5"], **options)
    groups = [{"params": twins[::2]}, {"params": [twins[1]], "weight_decay": 0}]
    theirs = getattr(torch.optim, kind)(groups, **options)
    for step in range(6):
        for i, (p, twin) in enumerate(zip(params, twins)):
            p.grad = None if step % 3 == i else rng.normal(size=p.shape)
            twin.grad = None if p.grad is None else torch.tensor(p.grad)
        torch.nn.utils.clip_grad_norm_(twins, 5.0)
        ours.step()
        theirs.step()
        ours.lr = 0.1 / (step + 1)
        for group in theirs.param_groups:
            group["lr"] = ours.lr
    for p, twin in zip(params, twins):
        np.testing.assert_allclose(p.data, twin, 1e-12)
