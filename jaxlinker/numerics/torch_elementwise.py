"""Elementwise functions by PyTorch's rules, beside NumPy's rules in elementwise.py.

These differ from NumPy or JAX in edge cases or in the choice of subgradient, or exist only in
PyTorch. The arguments of each function have one dtype.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics import arithmetic, special, subnormal
from jaxlinker.numerics.arithmetic import divide, is_integral


@jax.custom_jvp
def _real_magnitude(x: Array) -> Array:
    return abs(x)


_real_magnitude.defjvps(lambda dx, _, x: dx * sign(x))


def magnitude(x: Array) -> Array:
    """``abs``, whose slope at zero is zero."""
    return _real_magnitude(x) if jnp.issubdtype(x.dtype, jnp.floating) else abs(x)


def sign(x: Array) -> Array:
    """``x / abs(x)``, and zero for zero or a real NaN."""
    if jnp.iscomplexobj(x):
        x_or_one = jnp.where(x == 0, 1, x)
        return jnp.where(x == 0, 0, x_or_one / abs(x_or_one))
    return x if x.dtype == bool else jnp.where(jnp.isnan(x), 0, jnp.sign(x))


def copysign(x: Array, y: Array) -> Array:
    return jnp.where(jnp.signbit(y), -magnitude(x), magnitude(x))


def atan2(y: Array, x: Array) -> Array:
    """The angle of the point (x, y), whose slopes at the origin are zero."""
    origin = (x == 0) & (y == 0)
    at_origin = jnp.copysign(jnp.where(jnp.signbit(x), math.pi, jnp.zeros_like(y)), y)
    return jnp.where(origin, at_origin, subnormal.arctan2(y, jnp.where(origin, 1, x)))


def angle(x: Array) -> Array:
    if jnp.iscomplexobj(x):
        return atan2(x.imag, x.real)
    return lax.stop_gradient(jnp.where(jnp.isnan(x), x, (x < 0).astype(x.dtype) * math.pi))


def at_least(x: Array, low: Array) -> Array:
    """``maximum``, but a tie gives the whole gradient to `x`."""
    return jnp.where((x < low) | jnp.isnan(low), low, x)


def at_most(x: Array, high: Array) -> Array:
    """``minimum``, but a tie gives the whole gradient to `x`."""
    return jnp.where((x > high) | jnp.isnan(high), high, x)


def fmax(x: Array, y: Array) -> Array:
    return jnp.where((x >= y) | jnp.isnan(y), x, y)


def fmin(x: Array, y: Array) -> Array:
    return jnp.where((x <= y) | jnp.isnan(y), x, y)


@jax.custom_jvp
def share_tie(chosen: Array, x: Array, y: Array, share: Array) -> Array:
    """`chosen`, one of `x` and `y`. At a tie `x` gets `share` of the gradient and `y` the rest."""
    return chosen


@share_tie.defjvp
def _share_tie_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (_, x, y, share), (elsewhere, dx, dy, _) = primals, tangents
    # Mask `dx` before scaling it, or an infinite slope times a zero share would be NaN.
    shared = share * jnp.where(share > 0, dx, 0) + (1 - share) * dy
    return share_tie(*primals), jnp.where(x == y, shared, elsewhere)


def trunc_divide(x: Array, y: Array) -> Array:
    """The quotient, rounded towards zero."""
    return lax.div(*jnp.broadcast_arrays(x, y)) if is_integral(x) else jnp.trunc(divide(x, y))


def power(x: Array, y: Array) -> Array:
    """``x ** y``. An integer to a negative power is rounded towards zero."""
    if not jnp.issubdtype(x.dtype, jnp.signedinteger):
        return arithmetic.power(x, y)
    return jnp.where((y < 0) & (abs(x) != 1), 0, arithmetic.power(x, abs(y)))


def norm_power(x: Array, p: Array) -> Array:
    """``x ** p`` for the terms and the root of a norm: the slope at zero is zero."""
    x_or_one = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, jnp.where(p < 0, jnp.inf, 0).astype(x.dtype), x_or_one**p)


def norm_sqrt(x: Array) -> Array:
    """The square root in a norm: the slope at zero is zero."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


def _times_logarithm(x: Array, logarithm: Array) -> Array:
    return x * jnp.where((x == 0) & ~jnp.isfinite(logarithm), 0, logarithm)


def xlogy(x: Array, y: Array) -> Array:
    return jnp.where(jnp.isnan(y), y, _times_logarithm(x, subnormal.log(y)))


def xlog1py(x: Array, y: Array) -> Array:
    return jnp.where(jnp.isnan(y), y, _times_logarithm(x, jnp.log1p(y)))


def logaddexp(x: Array, y: Array) -> Array:
    """A complex result stays on the branch of the larger term; JAX's takes the principal one."""
    if not jnp.iscomplexobj(x):
        return subnormal.logaddexp(x, y)
    low, high = jnp.where(x.real < y.real, x, y), jnp.where(x.real < y.real, y, x)
    return jnp.where(low.real == -jnp.inf, high, high + jnp.log1p(jnp.exp(low - high)))


def ldexp(x: Array, n: Array) -> Array:
    return x * 2**n


def ndtr(x: Array) -> Array:
    return special.erfc(x * -math.sqrt(0.5)) / 2


def spherical_j0(x: Array) -> Array:
    return jnp.where(x == 0, 1, jnp.where(jnp.isinf(x), 0, jnp.sin(x) / x))


def gammaln(x: Array) -> Array:
    """SciPy's function, but positive at both infinities."""
    return jnp.where(jnp.isinf(x), jnp.inf, special.gammaln(x))


def lcm(x: Array, y: Array) -> Array:
    """The least common multiple, made positive after any overflow."""
    return abs(jnp.lcm(x, y))


def digamma(x: Array) -> Array:
    """SciPy's function, but NaN at the negative poles and infinite at zero."""
    return jnp.where(x == 0, jnp.copysign(jnp.inf, -x), special.digamma(x))


def lerp(start: Array, end: Array, weight: Array) -> Array:
    """Linear interpolation, from the nearer end so that both ends are exact."""
    near = abs(weight) < 0.5
    return jnp.where(near, start, end) + jnp.where(near, weight, weight - 1) * (end - start)


def round_to(x: Array, power_of_ten: Array, divides: Array) -> Array:
    """Round to a multiple of `power_of_ten` if `divides`, or else of its reciprocal."""
    coarse = jnp.round(divide(x, power_of_ten)) * power_of_ten
    return jnp.where(divides != 0, coarse, divide(jnp.round(x * power_of_ten), power_of_ten))


def _clamp(logarithm: Array) -> Array:
    return jnp.maximum(logarithm, -100)


@jax.custom_jvp
def binary_cross_entropy(p: Array, target: Array) -> Array:
    """As in PyTorch, the logarithms are clamped at -100 and the slope in `p` stays finite."""
    return (target - 1) * _clamp(jnp.log1p(-p)) - target * _clamp(subnormal.log(p))


binary_cross_entropy.defjvps(
    lambda dp, _, p, target: dp * (p - target) / jnp.maximum(p * (1 - p), np.float32(1e-12)),
    lambda dt, _, p, target: dt * (_clamp(jnp.log1p(-p)) - _clamp(subnormal.log(p))),
)


@jax.custom_jvp
def nextafter(x: Array, y: Array) -> Array:
    return jnp.nextafter(x, y)


nextafter.defjvps(lambda dx, _, x, y: jnp.where(x == y, 0, dx), None)
