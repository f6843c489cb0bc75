"""Bfloat16 tensors and models come in as they are, and each call is rounded as eager's is."""

from functools import partial

import peft
import pytest
import torch
from support.follow_eager import plain_step, through_compile_step, through_the_backend
from support.lowered import assert_like_eager, run_lowered
from support.patterns import FUSED, cases, rewritten
from support.torch_zoo import HEADS, TOKENS, ZOO, hugging_face, language_model, padded_text
from torch import nn
from torch.nn import functional as F

from graph.torch import FallbackWarning, compile_step
from graph.torch.lower import lowering

BFLOAT16 = torch.bfloat16
exactly = partial(torch.testing.assert_close, rtol=0, atol=0)


def leaves(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(it, generator=generator).to(BFLOAT16).requires_grad_() for it in shapes]


SEVERAL_OPS = {
    "add with alpha": lambda x, y: torch.add(x, y, alpha=0.3),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=0.3),
    "lerp": lambda x, y: torch.lerp(x, y, 0.3),
    "celu": lambda x, y: F.celu(x, 0.7),
    "std": lambda x, y: x.std(1),
    "norm": lambda x, y: torch.linalg.vector_norm(x, 3, 1),
    "dot": lambda x, y: x.flatten() @ y.flatten(),
    "addmm": lambda x, y: torch.addmm(x[0], x, y),
    "addmm with factors": lambda x, y: torch.addmm(x, x, y, beta=0.3, alpha=0.7),
    "a decomposition": lambda x, y: F.cosine_similarity(x, y),
    "rms_norm's own eps": lambda x, y: F.rms_norm(x / 64, (16,), y[0]),
}


@cases(SEVERAL_OPS)
def test_a_call_is_that_of_float32_rounded_once(fn):
    x, y = leaves((16, 16), (16, 16))
    wide = run_lowered(fn, [t.detach().float().requires_grad_() for t in (x, y)])[0]
    exactly(run_lowered(fn, (x, y))[0], wide.to(BFLOAT16))


DTYPES = {
    "a float32 with no axes": lambda x, n: x * x.sum(dtype=torch.float32).detach().round(),
    "a float32 with axes": lambda x, n: x + x[0].float(),
    "a bfloat16 with no axes": lambda x, n: (n * x[0, 0].detach().round(), x[0, 0] * 0.3),
    "integers": lambda x, n: (x * n, n.to(BFLOAT16) / 3, x.long(), torch.cat([x, n])),
    "comparisons": lambda x, n: (x.new_full((), 256) + x * 0 == n + 255, (x * 0 + 0.1) == 0.1),
    "round trips": lambda x, n: (x.float().exp().type_as(x), x.double().to(x.dtype)),
    "dtype arguments": lambda x, n: (x.softmax(1, torch.float32), n.sum(1, dtype=BFLOAT16)),
    "the lowest mask": lambda x, n: x.masked_fill(n > 1, torch.finfo(x.dtype).min).softmax(1),
    "a large arange": lambda x, n: (
        torch.arange(2**18 + 1, dtype=BFLOAT16)[::999] + x[0, 0].detach()
    ),
    "a write": lambda x, n: x.clone().index_fill_(1, n[0, :1], 0.1).mul_(x.detach().float()),
}


@cases(DTYPES)
def test_results_and_gradients_have_eagers_dtypes(fn):
    assert_like_eager(fn, *leaves((3, 4)), torch.arange(12).view(3, 4) % 4, rtol=2**-6, atol=2**-8)


@pytest.mark.parametrize("options", [{}, {"reduction": "none"}, {"label_smoothing": 0.1}])
def test_logits_that_are_cast_for_the_loss_are_read_in_place(options):
    def loss(x, y):
        return F.cross_entropy(x.float().view(6, 7), y, **options)

    compare = partial(assert_like_eager, rtol=1e-5, atol=1e-6)
    calls = rewritten(loss, *leaves((2, 3, 7)), torch.arange(6), compare=compare)
    assert [*calls] == ["reshape", "cross_entropy_loss"]


def test_t5s_norm_is_one_call():
    def norm(x, weight):
        scale = torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
        return weight * (x * scale).to(x.dtype)

    compare = partial(assert_like_eager, rtol=2**-6, atol=2**-6)
    assert [*rewritten(norm, *leaves((3, 4), 4), compare=compare)] == ["rms_norm"]


def test_a_cast_that_stops_the_gradient_stays():
    def norms(x, weight):
        with torch.no_grad():
            wide = x.float()
        scaled = x * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 0.1)
        return scaled, F.layer_norm(wide, (4,), weight.float()).to(x.dtype)

    assert_like_eager(norms, *leaves((3, 4), 4), rtol=2**-6, atol=2**-8)


def test_uniform_draws_stay_below_their_bound():
    def draws(x):
        return torch.rand_like(x), x.clone().uniform_(1, 2), torch.randn_like(x)

    torch.manual_seed(0)
    unit, shifted, normal = compile_step(draws, fallback="error")(torch.ones(9999, dtype=BFLOAT16))
    assert {unit.dtype, shifted.dtype, normal.dtype} == {BFLOAT16}
    assert (unit.max(), shifted.min(), shifted.max()) == (1 - 2**-8, 1, 2 - 2**-7)
    assert normal.float().std().item() == pytest.approx(1, abs=0.03)


def test_pytorch_gets_bfloat16_in_a_fallback_and_in_a_hook():
    seen, (p, x) = [], leaves(4, 4)

    @torch.library.custom_op("pinarena_tests::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        seen.append(x.dtype)
        return x * 3

    noted.register_fake(torch.empty_like)
    noted.register_autograd(lambda ctx, grad: seen.append(grad.dtype) or grad * 3)

    def loss(x):
        y = noted(p * x)
        y.register_hook(lambda grad: seen.append(grad.dtype))
        return y.sum()

    with pytest.warns(FallbackWarning):
        compile_step(loss, torch.optim.SGD([p], lr=0))(x)
    assert seen == [BFLOAT16] * 3
    exactly(x.grad, p.detach() * 3)


def test_an_input_is_read_and_written_where_it_lies():
    step, x = compile_step(lambda x, scale: x.mul_(scale) + 1), torch.ones(4, 6, dtype=BFLOAT16)
    for view in (x, x, x.T[::2]):
        expected = view * 0.3
        exactly([step(view, 0.3), view], [expected + 1, expected])


MODELS = {
    "bert": (ZOO["bert"], {FUSED: 2, "layer_norm": 5, "gelu": 2}),
    "gpt2": (ZOO["gpt2"], {FUSED: 2, "layer_norm": 5, "gelu": 2, "cross_entropy_loss": 1}),
    "llama with attention written out": (
        language_model("LlamaForCausalLM", "eager", num_key_value_heads=1),
        {FUSED: 2, "rms_norm": 5, "rotate_halves": 4, "silu": 2},
    ),
}


def gradients(make, dtype, entrance):
    """The loss, and all the gradients as one float32 vector."""
    torch.manual_seed(0)
    model, loss, batches = make()
    model.to(BFLOAT16).to(dtype)
    optimizer = torch.optim.NAdam(model.parameters(), lr=0)
    result = entrance(partial(loss, model), optimizer)(**batches(4, 8))
    assert {p.grad.dtype for p in model.parameters()} == {dtype}
    return result, torch.cat([p.grad.float().flatten() for p in model.parameters()])


def assert_as_near_to_float32_as_eager(make, entrance):
    (loss, grads), (eager_loss, eager) = [
        gradients(make, BFLOAT16, it) for it in (entrance, plain_step)
    ]
    exact_loss, exact = gradients(make, torch.float32, plain_step)
    assert loss.dtype == eager_loss.dtype
    assert loss.item() == pytest.approx(exact_loss.item(), rel=2**-7)
    assert (grads - exact).norm() < 1.5 * (eager - exact).norm()


@pytest.mark.parametrize(("make", "fused"), MODELS.values(), ids=MODELS)
def test_a_model_is_fused_and_has_nothing_widened(make, fused, monkeypatch):
    monkeypatch.delattr(lowering, "widened_call")
    calls = rewritten(make, through_compile_step, compare=assert_as_near_to_float32_as_eager)
    assert {name: len(calls[name]) for name in fused} == fused
    assert {it.operands[0].dtype for name in fused for it in calls[name]} == {BFLOAT16}


def test_the_backend_trains_a_model():
    make = hugging_face(
        "LlamaForCausalLM", padded_text, **HEADS | {"num_hidden_layers": 1}, **TOKENS
    )
    assert_as_near_to_float32_as_eager(make, through_the_backend)


def test_a_memory_budget_changes_no_bit():
    def trained(budget):
        torch.manual_seed(0)
        model = nn.Sequential(*[it for _ in range(8) for it in (nn.Linear(16, 16), nn.Tanh())])
        optimizer = torch.optim.AdamW(model.to(BFLOAT16).parameters())
        step = compile_step(lambda x: model(x).square().mean(), optimizer, memory_budget=budget)
        step(torch.randn(512, 16, dtype=BFLOAT16))
        return step.plan.peak_bytes, optimizer.state_dict()["state"]

    peak, expected = trained(None)
    smaller, state = trained(peak * 3 // 4)
    assert smaller <= peak * 3 // 4
    exactly(state, expected)


def is_large(t):
    return t is not None and t.size >= 256 * TOKENS["vocab_size"]


def test_float32_adapters_hold_a_frozen_base_once():
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 2}
    make = hugging_face("LlamaForCausalLM", padded_text, num_hidden_layers=1, **sizes, **TOKENS)
    base, loss, batches = make()
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    model = peft.get_peft_model(base.to(BFLOAT16), config)
    frozen = [p for p in model.parameters() if not p.requires_grad]
    before = [(p.data_ptr(), p.clone()) for p in frozen]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    step, batch = through_compile_step(partial(loss, model), optimizer), batches(1, 4)
    losses = [step(**batch) for _ in range(5)]
    assert losses[-1] < 0.9 * losses[0]
    assert {p.dtype for p in optimizer.state} == {torch.float32}
    exactly([(p.data_ptr(), p) for p in frozen], before)
    launches = step.plan.trace.instructions
    read = {(t.buffer.ptr, t.dtype.itemsize) for it in launches for t in it.ins if is_large(t)}
    assert read == {(p.data_ptr(), 2) for p in frozen if p.ndim == 2}
    assert not any(is_large(t) for it in launches for t in it.outs)
