"""The workloads in JAX: the whole step under one `jit`, with its buffers donated."""

from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from steps.workloads import BETAS, EPS, LR, WEIGHT_DECAY, Contender, Workload


def _layer_norm(x: Any, gain: Any, bias: Any) -> Any:
    return jax.nn.standardize(x, epsilon=1e-5) * gain + bias


def _causal_attention(qkv: Any, heads: int, width: int) -> Any:
    """Written out, since on a CPU `jax.nn.dot_product_attention` is not fused, and is slower."""
    batch, time, _ = qkv.shape
    q, k, v = (x.reshape(batch, time, heads, -1).swapaxes(1, 2) for x in jnp.split(qkv, 3, axis=2))
    scores = jnp.where(jnp.tri(time, dtype=bool), q @ k.mT * (width // heads) ** -0.5, -1e30)
    return (jax.nn.softmax(scores) @ v).swapaxes(1, 2).reshape(batch, time, width)


def _linear(x: Any, weight: Any, bias: Any) -> Any:
    return (x.reshape(-1, x.shape[-1]) @ weight + bias).reshape(*x.shape[:-1], -1)


def _conv2d(x: Any, kernel: Any, stride: int, padding: int) -> Any:
    layouts = "NHWC", "HWIO", "NHWC"
    strides, pads = (stride, stride), [(padding, padding)] * 2
    return jax.lax.conv_general_dilated(x, kernel, strides, pads, dimension_numbers=layouts)


def _batch_norm(x: Any, gain: Any, bias: Any) -> Any:
    return jax.nn.standardize(x, (0, 1, 2), epsilon=1e-5) * gain + bias


def _cross_entropy(logits: Any, y: Any) -> Any:
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1).mean()


def _lstm_cell(weight: Any, state: Any, from_input: Any) -> Any:
    i, f, g, o = jnp.split(from_input + state[0] @ weight, 4, axis=1)
    cell = jax.nn.sigmoid(f) * state[1] + jax.nn.sigmoid(i) * jnp.tanh(g)
    hidden = jax.nn.sigmoid(o) * jnp.tanh(cell)
    return (hidden, cell), hidden


def _lstm(x: Any, layers: list[list[Any]]) -> Any:
    """Each layer multiplies all of its inputs at once, before its loop. Unrolling is slower."""
    for weight_ih, weight_hh, bias_ih, bias_hh in layers:
        state = jnp.zeros_like(x[0])
        from_inputs = _linear(x, weight_ih, bias_ih + bias_hh)
        _, x = jax.lax.scan(partial(_lstm_cell, weight_hh), (state, state), from_inputs)
    return x


def _derivatives(solution: Callable[[Any], Any], points: Any) -> tuple[Any, ...]:
    """In forward mode, which is as fast here as reverse mode, and faster than `vmap` or `jet`."""
    along_x, along_t = (jnp.broadcast_to(it, points.shape) for it in jnp.eye(2))

    def with_slope(points: Any) -> Any:
        return jax.jvp(solution, (points,), (along_x,))

    (u, u_x), (_, u_xx) = jax.jvp(with_slope, (points,), (along_x,))
    return u, u_x, jax.jvp(solution, (points,), (along_t,))[1], u_xx


LAYERS = SimpleNamespace(
    linear=_linear,
    relu=jax.nn.relu,
    tanh_gelu=partial(jax.nn.gelu, approximate=True),
    layer_norm=_layer_norm,
    embedding=lambda ids, table: table[ids],
    causal_attention=_causal_attention,
    conv2d=_conv2d,
    batch_norm=_batch_norm,
    channel_means=lambda x: x.mean((1, 2)),
    cross_entropy=_cross_entropy,
    lstm=_lstm,
    tanh=jnp.tanh,
    derivatives=_derivatives,
)


def _put(array: np.ndarray) -> Any:
    """Images have their channels last, which is faster."""
    return jnp.asarray(array.transpose(0, 2, 3, 1) if array.ndim == 4 else array)


def _put_weight(name: str, array: np.ndarray) -> Any:
    """Weights end in (in, out), as they do in JAX's own libraries."""
    if name.endswith(("weight", "kernel")):
        array = np.moveaxis(array, (1, 0), (-2, -1))
    return jnp.array(array)


def _adamw(state: Any, grads: Any) -> Any:
    (w, m, v, count), (beta1, beta2) = state, BETAS
    count += 1
    m = jax.tree.map(lambda m, g: beta1 * m + (1 - beta1) * g, m, grads)
    v = jax.tree.map(lambda v, g: beta2 * v + (1 - beta2) * g * g, v, grads)
    size, unbias = LR / (1 - beta1**count), jax.lax.rsqrt(1 - beta2**count)

    def updated(w: Any, m: Any, v: Any) -> Any:
        return w * (1 - LR * WEIGHT_DECAY) - size * m / (jnp.sqrt(v) * unbias + EPS)

    return jax.tree.map(updated, w, m, v), m, v, count


def build(workload: Workload, weights: Mapping[str, np.ndarray], compiled: bool) -> Contender:
    w = {name: _put_weight(name, array) for name, array in weights.items()}
    forward = partial(workload.forward, LAYERS)
    if not workload.trains:
        logits = jax.jit(partial(forward, w, y=None))
        return Contender(lambda x, y: logits(x).block_until_ready(), _put, np.asarray)

    @partial(jax.jit, donate_argnums=0)
    def train(state: Any, x: Any, y: Any) -> Any:
        loss, grads = jax.value_and_grad(forward)(state[0], x, y)
        return _adamw(state, grads), loss

    m, v = ({name: jnp.array(np.zeros(x.shape, x.dtype)) for name, x in w.items()} for _ in "mv")
    state = w, m, v, jnp.array(np.float32(0))

    def step(x: Any, y: Any) -> Any:
        nonlocal state
        state, loss = train(state, x, y)
        return loss

    def read(loss: Any) -> np.ndarray:
        jax.block_until_ready(state)
        return np.asarray(loss)

    return Contender(step, _put, read)
