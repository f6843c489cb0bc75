"""PyTorch code that is wrong on purpose, each with the harness that must catch it."""

import pytest
from support.subjects import HARNESSES, assert_caught, drawn

from graph import ops, verify
from graph.core.registry import Record
from graph.verify import Sample, gradcheck, invariance, oracle, parity, ulp

torch = pytest.importorskip("torch")
SHARED = {}


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * ctx.saved_tensors[0] * g


def square(target, twin=lambda torch, x: x**2):
    return verify.subject(target, drawn((3, 4)), twin)


class Times999(Square):
    @staticmethod
    def forward(ctx, x):
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 999 * g


class KeepsAConstant(Square):
    """Its backward is right, but PyTorch differentiates that as if x were a constant."""

    @staticmethod
    def backward(ctx, g):
        return 2 * ctx.saved_tensors[0].detach() * g


class OnlyOnce(Square):
    backward = staticmethod(torch.autograd.function.once_differentiable(Square.backward))


class InNumpy(Square):
    @staticmethod
    def backward(ctx, g):
        return torch.from_numpy(2 * ctx.saved_tensors[0].detach().numpy() * g.numpy())


class SharesADict(Square):
    @staticmethod
    def forward(ctx, x):
        SHARED["x"] = x
        return x * x

    @staticmethod
    def backward(ctx, g):
        return 2 * SHARED["x"] * g


class WritesItsInput(Square):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.clone())
        return x.mul_(x).clone()


class WritesItsGradient(Square):
    @staticmethod
    def backward(ctx, g):
        return g.mul_(2 * ctx.saved_tensors[0])


class AssumesRowMajor(Square):
    @staticmethod
    def backward(ctx, g):
        return 2 * ctx.saved_tensors[0] * g.as_strided(g.shape, (g.shape[1], 1))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return g * w, g * x


class MisreadsNeeds(Product):
    @staticmethod
    def backward(ctx, g):
        return Product.backward(ctx, g) if ctx.needs_input_grad[0] else (None, None)


class HalvesTheWeightsGradient(Product):
    @staticmethod
    def backward(ctx, g):
        by_x, by_w = Product.backward(ctx, g)
        return by_x, by_w / 2


class Scale(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, torch.nn.Parameter(torch.linspace(1, 2, 4))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.function.apply(x, self.weight).relu_()


def scale(module):
    def twin(torch, x):
        return x * module.weight.to(x)

    return verify.subject(module, drawn((3, 4)), twin, tolerance="accumulating")


def hooked():
    module = torch.nn.Tanh()
    module.register_full_backward_hook(lambda module, grads, _: (2 * grads[0],))
    return module


def off_by_a_little(x):
    return torch.square(x) * 1.001


ALIAS = Times999.apply
LAYER = torch.nn.Linear(4, 4).double()
WRONG = [
    (gradcheck, square(Times999), "gradient of x0"),
    (gradcheck, square(Times999.apply), "FAIL gradcheck Times999 .* gradient of x0"),
    (gradcheck, square(lambda x: ALIAS(x + 0)), "gradient of x0"),
    (gradcheck, Record("registered", ALIAS, drawn(3), lambda torch, x: x**2), "gradient of x0"),
    (gradcheck, square(lambda x: ops.abs(Times999.apply(x))), "Times999 is an autograd.Function"),
    (oracle, square(Times999.apply), "gradient of x0"),
    (gradcheck, square(KeepsAConstant), "second derivative for x0"),
    (gradcheck, square(WritesItsInput), "wrote to input 0 with no ctx.mark_dirty"),
    (gradcheck, square(WritesItsGradient), "wrote to the gradient that it was given"),
    (gradcheck, square(AssumesRowMajor), "transposed with gaps"),
    (gradcheck, verify.subject(MisreadsNeeds, drawn(3, 3)), "when only x1 wants a gradient"),
    (gradcheck, scale(Scale(HalvesTheWeightsGradient)), "gradient of weight"),
    (gradcheck, square(hooked()), "gradient of x0"),
    (gradcheck, square(lambda x: x.detach() * x), "gradient of x0"),
    (gradcheck, square(lambda x: LAYER(x)), "holds a tensor that requires a gradient"),
    (parity, square(SharesADict), "gradient of x0"),
    (ulp, square(lambda x: x.square().bfloat16().to(x.dtype)), "over the budget of 64"),
    (invariance, square(lambda x: x.square() * (1 + 1e-6 * (len(x) > 256))), "1031 rows at once"),
    (oracle, square(Times999, lambda torch, x: Times999.apply(x)), "compared with itself"),
    (ulp, square(Times999, lambda torch, x: Times999.apply(x)), "compared with itself"),
    (oracle, square(off_by_a_little, lambda torch, x: off_by_a_little(x)), "compared with itself"),
    (ulp, square(Square, lambda torch, x: x.float() ** 2), "its reference is only float32"),
    (oracle, square(Square, lambda torch, x: ()), "the twin must return tensors"),
    (oracle, square(lambda x: torch.frexp(x)), "it returned 2 tensors: give outputs=2"),
]


@pytest.mark.parametrize(("harness", "record", "words"), WRONG)
def test_wrong_pytorch_code_is_caught(harness, record, words):
    assert_caught(harness, record, words)


def with_indices(rng):
    yield Sample(rng.normal(size=(3, 4)), index=rng.integers(0, 4, (3, 2)))


@pytest.mark.parametrize("harness", HARNESSES)
def test_right_pytorch_code_passes(harness):
    module = Scale(Product)
    right = [
        square(Square),
        square(lambda x: torch.square(x), lambda torch, x: torch.square(x)),
        scale(module),
        verify.subject(
            lambda x, index: (x.gather(1, index), x.argmax(dim=1)),
            with_indices,
            lambda torch, x, index: (x.take_along_dim(index, 1), x.max(1)[1]),
            outputs=2,
        ),
    ]
    assert "it runs in PyTorch" in str(harness(right).require())
    assert module.weight.grad is None and module.calls == 0


@pytest.mark.parametrize("harness", [gradcheck, oracle])
def test_a_callers_inference_mode_does_not_reach_the_subject(harness):
    with torch.inference_mode():
        assert harness(square(Square)).require()


@pytest.mark.parametrize("function", [OnlyOnce, InNumpy])
def test_a_backward_that_pytorch_will_not_differentiate_passes_with_a_note(function):
    report = gradcheck([square(function), square(Square)]).require()
    assert "no second derivative: " in report[function.__name__].line("")
    assert report["Square"].second_derivatives["x0"].compared == 12


def test_the_oracle_says_that_it_leaves_out_parameters():
    assert "no gradients for its parameters" in str(oracle(scale(Scale(Product))).require())
