"""`ops.grad` as people use it: penalties, Hessians and meta-learning, beside PyTorch."""

import numpy as np
import pytest
from support.models import Cube, assert_clean, assert_same_bits, builder

from graph import GraphError, Node, Parameter, checkpoint, ops

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def torch_grad(torch, u, xs):
    return torch.autograd.grad(u.sum(), xs, create_graph=True, materialize_grads=True)


def losses_and_gradients(g, **inputs):
    """A walk, a replay and a compiled step, which must have the same bits."""
    runs = []
    for how in ("walked", "replayed", "compiled"):
        for p in g.parameters():
            p.grad = None
        if how == "compiled":
            loss = g.compile(backward=True)(**inputs)
        else:
            loss = g.forward(**inputs)
            g.arena.reset(retain=True)
            g.backward()
            assert_clean(g.arena)
        runs.append([loss, *[p.grad.copy() for p in g.parameters()]])
    assert_same_bits(runs[1], runs[0])
    assert_same_bits(runs[2], runs[0])
    return runs[0]


def check_beside_torch(torch, loss_of, weights, **inputs):
    """`loss_of(f, grad, weights, **inputs)` is written once, for both sets of layers."""
    b, parameters = builder(), [Parameter(w) for w in weights]
    g = b.build(loss_of(ops, ops.grad, parameters, **{name: b.input(name) for name in inputs}))
    assert g.parameters() == parameters
    found = losses_and_gradients(g, **inputs)
    theirs = [torch.tensor(w, requires_grad=True) for w in weights]
    given = {k: torch.tensor(x, requires_grad=x.dtype.kind == "f") for k, x in inputs.items()}
    loss = loss_of(torch.nn.functional, lambda *it: torch_grad(torch, *it), theirs, **given)
    for got, expected in zip(found, [loss, *torch_grad(torch, loss, theirs)], strict=True):
        np.testing.assert_allclose(got, expected.detach(), 1e-9, 1e-12)


def test_the_gradient_penalty_of_a_convolutional_critic(torch):
    def loss_of(f, grad, w, real, fake, share):
        def critic(x):
            x = f.leaky_relu(f.group_norm(f.conv2d(x, w[0], w[1], padding=1), 2), 0.2)
            return f.linear(f.max_pool2d(x, 2).reshape(x.shape[0], -1), w[2])

        between = share * real + (1 - share) * fake
        (slope,) = grad(critic(between), [between])
        penalty = ((slope**2).sum((1, 2, 3)) ** 0.5 - 1) ** 2
        return critic(fake).mean() - critic(real).mean() + 10 * penalty.mean()

    weights = normal(4, 2, 3, 3), normal(4), normal(1, 16)
    images = {"real": normal(3, 2, 4, 4), "fake": normal(3, 2, 4, 4)}
    check_beside_torch(torch, loss_of, weights, **images, share=RNG.random((3, 1, 1, 1)))


def test_two_inner_steps_of_maml(torch):
    def loss_of(f, grad, w, ids, labels):
        def loss(w, rows):
            hidden = f.gelu(f.linear(f.embedding(ids[rows], w[0]), w[1], w[2]))
            return f.cross_entropy(hidden, labels[rows])

        for _ in range(2):
            w = [p - 0.3 * g for p, g in zip(w, grad(loss(w, slice(4)), w))]
        return loss(w, slice(4, None))

    weights = normal(5, 4), normal(3, 4), normal(3)
    check_beside_torch(
        torch, loss_of, weights, ids=RNG.integers(5, size=7), labels=RNG.integers(3, size=7)
    )


def test_a_hessian_vector_product_of_parameters(torch):
    def loss_of(f, grad, w, x, v):
        slopes = grad(f.softmax(f.linear(f.silu(f.linear(x, w[0])), w[1]), -1) ** 2, w)
        first, second = grad((slopes[0] * v).sum(), w)
        return (first**2).sum() + second.sum()

    check_beside_torch(torch, loss_of, [normal(4, 3), normal(2, 4)], x=normal(5, 3), v=normal(4, 3))


def test_training_on_a_third_derivative(torch):
    def loss_of(f, grad, w, x, t):  # the Korteweg-de Vries equation
        u = f.linear(f.tanh(f.linear(f.tanh(x * w[0] + t * w[1]), w[2])), w[3])
        u_x, u_t = grad(u, [x, t])
        (u_xxx,) = grad(grad(u_x, [x])[0], [x])
        return ((u_t + 6 * u * u_x + u_xxx) ** 2).mean()

    weights = normal(4), normal(4), normal(3, 4), normal(1, 3)
    check_beside_torch(torch, loss_of, weights, x=normal(5, 1), t=normal(5, 1))


@pytest.mark.parametrize("requires_grad", [False, True])
def test_requires_grad_only_decides_what_backward_returns(requires_grad):
    b, w = builder(), Parameter(np.array(2.0), requires_grad=False)
    x = b.input("x", requires_grad=requires_grad)
    for_x, for_w = ops.grad(w * x**3, (x, w))
    g = b.build(for_x.sum(), for_w)
    assert g.forward(np.array([1.0, 2.0])) == (30, 9)
    expected = {"x": [12, 24]} if requires_grad else {}
    assert {name: grad.tolist() for name, grad in g.backward().items()} == expected
    assert w.grad is None


def test_dropout_keeps_its_mask_at_every_order_and_step():
    b = builder()
    x = b.input("x")
    y = checkpoint(lambda x: ops.dropout(x**3, 0.5), x)
    slope = ops.grad(y, x)
    g, masks = b.build(y, slope, ops.grad(slope, x)), set()
    for run in (g.forward, g.forward, g.compile(), g.compile()):
        kept, first, second = run(np.ones(64))
        assert_same_bits((first, second), (3 * kept, 6 * kept))
        masks.add(kept.tobytes())
    assert len(masks) == 4


def test_batch_norm_updates_its_statistics_once():
    def statistics(loss_of):
        b, running = builder(), [Parameter(np.ones(3), requires_grad=False) for _ in range(2)]
        x, w = b.input("x"), Parameter(np.full(3, 2.0))
        y = checkpoint(lambda x: ops.sin(ops.batch_norm(x, *running, w)), x)
        losses_and_gradients(b.build(loss_of(y, x).sum()), x=np.arange(12.0).reshape(4, 3) ** 2)
        return [p.data for p in running]

    nested = statistics(lambda y, x: ops.grad(ops.grad(y, x) ** 2, x) ** 2)
    assert_same_bits(nested, statistics(lambda y, x: y))


def test_a_checkpoint_around_a_gradient_saves_its_memory_and_changes_no_bit():
    def run(wrap):
        def slope(x):
            y = x
            for _ in range(4):
                y = ops.tanh(y @ w)
            return ops.grad(y, x)

        b, w = builder(), Parameter(np.eye(8) + 0.1)
        g = b.build(ops.square(wrap(slope, b.input("x"))).sum())
        g.forward(np.linspace(-1, 1, 256).reshape(32, 8))
        pinned = g.arena.stats().pinned_bytes
        g.backward()
        return pinned, w.grad

    (plain, expected), (less, found) = run(lambda f, x: f(x)), run(checkpoint)
    assert less < plain / 4
    assert_same_bits(found, expected)


def test_a_gradient_that_is_zero_by_its_form_takes_no_arithmetic():
    b, w = builder(), Parameter(np.full((3, 3), np.inf))
    x = b.input("x")
    step = b.build(ops.grad(ops.grad(x @ w @ w, x), x)).compile()
    assert_same_bits(step(np.ones((2, 3))), np.zeros((2, 3)))
    assert {row.kernel for row in step.profile(np.ones((2, 3))).rows} == {"map"}


def test_a_seed_broadcasts_and_has_a_gradient_of_its_own():
    b = builder()
    x, seed = b.input("x"), b.input("seed")
    slope = ops.grad(x * x, x, seed)
    found = b.build(slope, ops.grad(slope, seed)).forward(np.float32([[1, 2], [3, 4]]), [1.0, -1.0])
    assert [it.tolist() for it in found] == [[[2, -4], [6, -8]], [8, 12]]
    assert found[0].dtype == np.float32


def test_the_forms_of_x():
    b = builder()
    x, unused = b.input("x"), b.input("unused")
    assert ops.grad(x, []) == []
    twice, again, none = ops.grad(2 * x, (it for it in (x, x, unused)))
    found = b.build(twice, again, none, ops.grad(x, x)).forward(np.ones(1), np.ones(2))
    assert [it.tolist() for it in found] == [[2], [2], [0, 0], [1]]


class Scaled(Node):
    """(scale * x^3, x + scale, x > 0), with a custom node and an array in its gradient."""

    def __init__(self, b):
        self.b = b

    def forward(self, x, scale):
        return scale * x**3, x + scale, x > 0

    def vjp(self, grads, x, scale):
        cubed = self.b.add(Cube(), x)
        return grads[0] * scale * x * x * np.array(3.0) + grads[1], (grads[0] * cubed).sum()


def test_a_custom_node_with_a_vjp_nests():
    b = builder()
    x, scale = b.input("x"), b.input("scale")
    y, _, _ = b.add(Scaled(b), x, scale, outputs=3)
    for_x, for_scale = ops.grad(y, [x, scale])
    g = b.build(for_x, for_scale, ops.grad(for_x, x), ops.grad(for_x, scale))
    found = g.forward(np.array([1.0, 2.0]), np.array(2.0))
    assert [it.tolist() for it in found] == [[6, 24], 9, [12, 24], 15]
    with pytest.raises(
        GraphError, match=r"Cube: .* give Cube a method vjp\(self, grad, \*inputs\)"
    ):
        ops.grad(for_scale, x)


def test_a_custom_node_off_the_path_needs_no_vjp():
    b = builder()
    cubed = b.add(Cube(), b.input("x"))
    assert b.build(ops.grad(cubed * cubed, cubed)).forward(x=np.array(2.0)) == 16


@pytest.mark.parametrize(
    ("vjp", "words"),
    [
        (lambda grad, x: (grad, grad), "Cube: vjp returned 2 gradients for 1 inputs"),
        (lambda grad, x: grad.sum(), r"Cube's vjp gave for input 0 has shape \(\), and must have"),
    ],
)
def test_a_wrong_vjp_is_named(vjp, words):
    b, node = builder(), Cube()
    node.vjp, x = vjp, b.input("x")
    with pytest.raises(GraphError, match=words):
        b.build(ops.grad(b.add(node, x), x)).forward(np.ones(2))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x, ids: ops.grad([x], x), "u must be an input, .* not list"),
        (lambda x, ids: ops.grad(x, np.ones(2)), "x must be an input, .* not ndarray"),
        (lambda x, ids: ops.grad(x, [x.shape[0]]), "x must be an input, .* not <Size"),
        (lambda x, ids: ops.grad(ops.sin(x), x[0]), "sin was not computed from this slice"),
        (lambda x, ids: ops.grad(x * ids, ids), "ids is int64, and only floats have gradients"),
        (lambda x, ids: ops.grad(x > 0, x), "u is bool, and only floats have gradients"),
        (lambda x, ids: ops.grad(x, x, np.ones((3, 2))), r"seed has shape \(3, 2\), but u has"),
        (lambda x, ids: ops.grad(x, x, np.ones(3)), "do not broadcast"),
    ],
)
def test_bad_use_is_named(call, words):
    b = builder()
    x, ids = b.input("x"), b.input("ids")
    with pytest.raises(GraphError, match=words):
        b.build(call(x, ids), x, ids).forward(np.ones(2), np.arange(2))
