"""Modified Bessel functions of real order. A final e marks scaling by exp(-|x|) or exp(x)."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics import subnormal, varying
from jaxlinker.numerics.special.bessel import (
    at_origin,
    extend_to_negative,
    fold_order,
    neighbours,
    power_series,
)
from jaxlinker.numerics.special.calculus import widened, with_partials
from jaxlinker.numerics.special.debye import SMALLEST_RADIUS, debye_sums
from jaxlinker.numerics.special.elementary import sincospi
from jaxlinker.numerics.special.loops import Arrays, cases


def _times_exp(factor: Array, exponent: Array, offset: Array | float = 0) -> Array:
    """factor exp(exponent + offset), where the exponential alone may be out of range."""
    # Adding a large offset would round the exponent, so it gets its own factor where that is safe.
    safe = jnp.maximum(abs(exponent), jnp.abs(offset)) < -math.log(jnp.finfo(factor.dtype).tiny)
    half = jnp.where(
        safe, jnp.exp(exponent / 2) * jnp.exp(offset / 2), jnp.exp((exponent + offset) / 2)
    )
    return factor * half * half


def _saddle(v: Array, x: Array) -> Arrays:
    """For v >= 0: hypot(v, x), the t that maximises v t - x (cosh t - 1), and that maximum."""
    r = jnp.hypot(v, x)
    rise = v * (v / (r + x))
    place = jnp.where(v > x * 1e30, jnp.log(2 * v) - subnormal.log(x), jnp.log1p((v + rise) / x))
    return r, place, v * place - rise


def _first_kind(v: Array, x: Array, scaled: bool, varied: frozenset[int]) -> Array:
    order, size = fold_order(v, varied), abs(x)
    r, _, peak = _saddle(abs(order), size)
    by_series = r < SMALLEST_RADIUS
    series = power_series(order, size, 1, by_series) * (jnp.exp(-size) if scaled else 1)

    even, odd = debye_sums((order / r) ** 2, r)
    amplitude = lax.rsqrt(r) / math.sqrt(2 * math.pi)
    growing = _times_exp(amplitude * (even + odd), -peak, 0 if scaled else size)
    # A negative order adds a multiple of K.
    weight = -2 * sincospi(order)[0] * amplitude * (even - odd)
    decaying = _times_exp(weight, peak, -2 * size if scaled else -size)
    value = cases(
        (jnp.isnan(v + size) | jnp.isinf(x), jnp.nan),
        (x == 0, at_origin(order)),
        (jnp.isinf(v), 0),
        (by_series, series),
        (order < 0, growing + decaying),
        otherwise=growing,
    )
    return extend_to_negative(value, v, x)


@widened
@with_partials(None, lambda y, v, x: iv(neighbours(v, x), x).mean(0), variants=True)
def iv(v: Array, x: Array, *, varied: frozenset[int]) -> Array:
    """The modified Bessel function of the first kind, of real order."""
    return _first_kind(v, x, False, varied)


@widened
@with_partials(
    None, lambda y, v, x: ive(neighbours(v, x), x).mean(0) - jnp.sign(x) * y, variants=True
)
def ive(v: Array, x: Array, *, varied: frozenset[int]) -> Array:
    """iv(v, x) exp(-|x|)."""
    return _first_kind(v, x, True, varied)


def _second_kind(v: Array, x: Array, scaled: bool) -> Array:
    """The integral of cosh(v t) exp(-x cosh t) over t > 0, by the trapezoidal rule."""
    v = jnp.where(v < 0, -v, v)
    # No gradient reaches the grid or the scale, so derivatives are integrals on the same grid.
    order = lax.stop_gradient(abs(v))
    r, place, peak = _saddle(order, lax.stop_gradient(x))
    drop = 42
    spacing = 0.66 * lax.rsqrt(r + 10)
    right = 2 * jnp.arcsinh(math.sqrt(drop / 2) * lax.rsqrt(r))
    left = jnp.minimum(drop / order + jnp.sqrt(2 * drop / order), jnp.sqrt(2 * drop / x))
    first = lax.stop_gradient(jnp.floor(jnp.maximum(place - left, 0) / spacing))
    # Beyond this the exponent's rounding error swamps the integrand, and K is 0 or infinite.
    resolved = peak < 0.01 / jnp.finfo(x.dtype).eps
    needed = (x > 0) & (r < jnp.inf) & resolved
    count = jnp.where(needed, jnp.ceil((place + right) / spacing) - first, 0)

    def add_node(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        k, total = carry
        t = (first + k) * spacing
        sinh = jnp.sinh(t / 2)
        height = jnp.exp(v * t - (2 * x * sinh) * sinh - peak) * (1 + jnp.exp(-2 * v * t))
        return k - 1, total + jnp.where(k <= count, jnp.where(t == 0, 0.5, 1) * height, 0)

    start = count.max(initial=0), jnp.zeros_like(r)
    total = varying.while_loop(lambda c: c[0] >= 0, add_node, start)[1]
    value = _times_exp(jnp.where(resolved, total * spacing / 2, 1), peak, 0 if scaled else -x)
    return cases(
        (jnp.isnan(v) | ~(x >= 0), jnp.nan),
        (x == 0, jnp.inf),
        (v == jnp.inf, jnp.nan),
        (x == jnp.inf, 0),
        otherwise=value,
    )


@widened
@with_partials(None, None)
def kv(v: Array, x: Array) -> Array:
    """The modified Bessel function of the second kind, of real order."""
    return _second_kind(v, x, scaled=False)


@widened
@with_partials(None, None)
def kve(v: Array, x: Array) -> Array:
    """kv(v, x) exp(x)."""
    return _second_kind(v, x, scaled=True)
