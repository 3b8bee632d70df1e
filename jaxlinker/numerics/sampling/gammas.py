"""Gamma draws, and the beta and Dirichlet draws that are ratios of them."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics.sampling.bits import Shape, exponentials, to_normal
from jaxlinker.numerics.sampling.interface import sampler
from jaxlinker.numerics.sampling.rejection import SPARE_STREAM, Uniform, sample_by_rejection


def _propose(uniform: Uniform, alpha: Array) -> tuple[Array, Array]:
    """Marsaglia and Tsang (2000), for alpha of at least 1."""
    d = alpha - 1 / 3
    x = to_normal(uniform())
    t = x * lax.rsqrt(9 * d)
    # Written in t, not in (1 + t)**3, so that nothing cancels when alpha is huge.
    log_ratio = x * x / 2 + d * (3 * jnp.log1p(t) - t * (3 + t * (3 + t)))
    return d * (1 + t) ** 3, (t <= -1) | (uniform() > jnp.exp(log_ratio))


@jax.custom_jvp
def _implicit(alpha: Array, draw: Array) -> Array:
    """`draw`, with the derivative in `alpha` that keeps its quantile fixed."""
    return draw


_implicit.defjvps(
    lambda tangent, _, alpha, draw: tangent * lax.random_gamma_grad(alpha, draw), None
)


def gamma_factors(key: Array, alpha: Array, shape: Shape) -> tuple[Array, Array]:
    """Gamma draws as (m, e), meaning m * exp(e): with a tiny alpha the product underflows."""
    # Gamma(a) is Gamma(a + 1) * U**(1/a), and Gamma(1) is exponential.
    small, unit = alpha < 1, alpha == 1
    raised = jnp.where(small, alpha + 1, alpha)
    draw = sample_by_rejection(key, _propose, [lax.stop_gradient(raised)], shape, ~unit)
    exponential = exponentials(key, shape, SPARE_STREAM)
    draw = _implicit(jnp.broadcast_to(raised, shape), jnp.where(unit, exponential, draw))
    return jnp.where(alpha < 0, jnp.nan, draw), jnp.where(small, -exponential / abs(alpha), 0)


@sampler()
def gamma(key: Array, alpha: Array, shape: Shape) -> Array:
    """Gamma draws of unit scale, differentiable in `alpha`."""
    mantissa, exponent = gamma_factors(key, alpha, shape)
    return mantissa * jnp.exp(exponent)


@sampler()
def log_gamma(key: Array, alpha: Array, shape: Shape) -> Array:
    """Logarithms of gamma draws, finite where the draws themselves would underflow."""
    mantissa, exponent = gamma_factors(key, alpha, shape)
    return jnp.log(mantissa) + exponent


@sampler()
def beta(key: Array, a: Array, b: Array, shape: Shape) -> Array:
    """Beta draws."""
    both = jnp.stack([lax.broadcast_to_rank(p, len(shape)) for p in jnp.broadcast_arrays(a, b)])
    (x, y), (x_exponent, y_exponent) = gamma_factors(key, both, (2, *shape))
    return 1 / (1 + y / x * jnp.exp(y_exponent - x_exponent))


@sampler(core_ndims=[1])
def dirichlet(key: Array, alpha: Array, shape: Shape) -> Array:
    """Dirichlet draws along the last axis of `alpha`. A zero alpha gives a zero weight."""
    mantissa, exponent = gamma_factors(key, alpha, (*shape, alpha.shape[-1]))
    largest = exponent.max(axis=-1, keepdims=True, initial=jnp.finfo(alpha.dtype).min)
    # The difference alone would not do: as a fused multiply-add it is not zero at the largest.
    weights = mantissa * jnp.exp(jnp.where(exponent == largest, 0, exponent - largest))
    total = weights.sum(axis=-1, keepdims=True)
    return weights / jnp.where(total == 0, 1, total)
