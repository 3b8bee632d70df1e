"""Gamma draws, and the beta and Dirichlet draws that are ratios of them."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics import subnormal, varying
from jaxlinker.numerics.random.bits import Shape, exponentials, to_normal
from jaxlinker.numerics.random.interface import sampler
from jaxlinker.numerics.random.rejection import SPARE_STREAM, sample_by_rejection


def _propose(u: Array, v: Array, alpha: Array) -> tuple[Array, Array]:
    """Marsaglia and Tsang (2000), for alpha of at least 1."""
    d = alpha - 1 / 3
    x = to_normal(u)
    t = x * lax.rsqrt(9 * d)
    # Written in t, not in (1 + t)**3, so that nothing cancels when alpha is huge.
    log_ratio = x * x / 2 + d * (3 * jnp.log1p(t) - t * (3 + t * (3 + t)))
    return d * (1 + t) ** 3, (t <= -1) | (v > jnp.exp(log_ratio))


@jax.custom_jvp
def _implicit(alpha: Array, draw: Array) -> Array:
    """`draw`, with its implicit reparameterisation gradient in `alpha`."""
    return draw


_implicit.defjvps(
    lambda tangent, _, alpha, draw: tangent * lax.random_gamma_grad(alpha, draw), None
)


def _factors(key: Array, alpha: Array, shape: Shape) -> tuple[Array, Callable[[], Array]]:
    """Gamma draws as (m, e), meaning m * exp(e()): with a tiny alpha the product underflows.

    Gamma(a) is Gamma(a + 1) * U**(1/a). The exponent is zero unless alpha is below 1.
    """
    small = alpha < 1
    raised = jnp.where(small, alpha + 1, alpha)
    fixed = lax.stop_gradient(raised)
    draw = varying.cond(
        jnp.all(alpha == 1),
        lambda: exponentials(key, shape),
        lambda: sample_by_rejection(key, _propose, [fixed], shape),
    )

    def exponent() -> Array:
        # As a product it never becomes a constant, which XLA would reduce at compile time.
        rate = jnp.where(alpha < 0, jnp.nan, jnp.where(small, -1 / abs(alpha), 0))
        return exponentials(key, shape, SPARE_STREAM) * rate

    return _implicit(jnp.broadcast_to(raised, shape), draw), exponent


@sampler()
def gamma(key: Array, alpha: Array, shape: Shape) -> Array:
    """Gamma draws of unit scale, differentiable in `alpha`."""
    mantissa, exponent = _factors(key, alpha, shape)
    return mantissa * subnormal.exp(exponent())


@sampler()
def log_gamma(key: Array, alpha: Array, shape: Shape) -> Array:
    """Logarithms of gamma draws, finite where the draws themselves would underflow."""
    mantissa, exponent = _factors(key, alpha, shape)
    return jnp.log(mantissa) + exponent()


@sampler()
def beta(key: Array, a: Array, b: Array, shape: Shape) -> Array:
    """Beta draws."""
    both = jnp.stack([lax.broadcast_to_rank(p, len(shape)) for p in jnp.broadcast_arrays(a, b)])
    (x, y), exponent = _factors(key, both, (2, *shape))
    x_exponent, y_exponent = exponent()
    return 1 / (1 + y / x * subnormal.exp(y_exponent - x_exponent))


@sampler(core_ndims=[1])
def dirichlet(key: Array, alpha: Array, shape: Shape) -> Array:
    """Dirichlet draws along the last axis of `alpha`. A zero alpha gives a zero weight."""
    mantissa, exponent = _factors(key, alpha, (*shape, alpha.shape[-1]))

    def normalised(weights: Array) -> Array:
        total = weights.sum(axis=-1, keepdims=True)
        return weights * (1 / jnp.where(total == 0, 1, total))

    def with_small_alphas() -> Array:
        logs = exponent()
        largest = logs.max(axis=-1, keepdims=True, initial=jnp.finfo(alpha.dtype).min)
        # The difference alone would not do: as a fused multiply-add it is not zero at the largest.
        return normalised(mantissa * subnormal.exp(jnp.where(logs == largest, 0, logs - largest)))

    return varying.cond(jnp.any(alpha < 1), with_small_alphas, lambda: normalised(mantissa))
