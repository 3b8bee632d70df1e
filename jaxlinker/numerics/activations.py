"""Activation functions. At a kink each has the slope that PyTorch's autograd gives it."""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics import special


def relu(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


def threshold(x: Array, limit: Array, value: Array) -> Array:
    return jnp.where(x <= limit, value, x)


def leaky_relu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, x * slope)


def hardtanh(x: Array, low: Array, high: Array) -> Array:
    x = jnp.where(x <= low, low, x)
    return jnp.where(x >= high, high, x)


def hardsigmoid(x: Array) -> Array:
    return jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, (x + 3) / 6))


def hardswish(x: Array) -> Array:
    return x * hardsigmoid(x)


def hardshrink(x: Array, limit: Array) -> Array:
    return jnp.where(abs(x) <= limit, 0, x)


def softshrink(x: Array, limit: Array) -> Array:
    return jnp.where(abs(x) <= limit, 0, x - jnp.sign(x) * limit)


def elu(x: Array, alpha: Array, scale: Array, input_scale: Array) -> Array:
    # The branch that is not taken must not overflow, or its slope would be NaN.
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


@jax.custom_jvp
def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@gelu.defjvp
def _gelu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The sign keeps XLA from storing the forward pass's erf, which is cheaper to repeat."""
    (x,) = primals
    below = 0.5 * (1 - lax.erf(x * -math.sqrt(0.5)))
    density = jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return gelu(x), tangents[0] * (below + x * density)


def gelu_tanh(x: Array) -> Array:
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def silu(x: Array) -> Array:
    return x * lax.logistic(x)


def mish(x: Array) -> Array:
    return x * jnp.tanh(special.softplus(x))


def softplus(x: Array, beta: Array, limit: Array) -> Array:
    return jnp.where(x * beta > limit, x, special.softplus(x * beta) / beta)


def log_sigmoid(x: Array) -> Array:
    return -special.softplus(-x)
