"""``x ** y`` for long arrays. XLA's CPU backend calls C's ``pow`` for one element at a time."""

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxlinker.numerics import subnormal
from jaxlinker.numerics.cpu.fusion import rarely
from jaxlinker.numerics.special.calculus import with_partials

_FRACTION_BITS = 52
_ROOT_OF_HALF = np.float64(0.5**0.5).view("int64")
# The error of `_vectorised_power` grows with the exponent, to some 3 ulp at this one.
_MAX_EXPONENT = 8
# A float64 with only this many leading bits is hardly ever the result of rounding.
_SHORT_BITS = 44


def _plain_slope(x: Array, y: Array) -> Array:
    return y * jnp.power(x, y - 1)


@jax.custom_jvp
def _slope(x: Array, y: Array, value: Array) -> Array:
    """The derivative in `x`, from `value` where that is safe: a power costs ten logarithms."""
    usual = (x != 0) & (abs(value) >= jnp.finfo(x.dtype).tiny) & jnp.isfinite(value)
    return jax.lax.cond(usual.all(), lambda: y * (value / x), lambda: _plain_slope(x, y))


@partial(_slope.defjvp, symbolic_zeros=True)
def _slope_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (x, y, _), (dx, dy, _) = primals, tangents
    if isinstance(dy, SymbolicZero):  # Its term has a logarithm, which is NaN for a negative x.
        return jax.jvp(lambda x: _plain_slope(x, y), (x,), (dx,))
    if isinstance(dx, SymbolicZero):
        return jax.jvp(lambda y: _plain_slope(x, y), (y,), (dy,))
    return jax.jvp(_plain_slope, (x, y), (dx, dy))


@with_partials(
    lambda value, x, y: _slope(x, y, jax.lax.stop_gradient(value)),
    lambda value, x, y: subnormal.log(jnp.where(x == 0, 1, x)) * value,
)
def real_power(x: Array, y: Array) -> Array:
    """``x ** y`` for floats of one shape and dtype. Its derivatives reuse its value."""
    if x.dtype != "float64":
        return jnp.power(x, y)
    value, is_accurate = _vectorised_power(x, y)
    return rarely(~is_accurate, lambda: jnp.power(x, y), value)


def _vectorised_power(x: Array, y: Array) -> tuple[Array, Array]:
    """Return ``x ** y`` in float64 from operations that vectorise, and where that is accurate.

    With x = 2^k m, the product of y and k is taken exactly. In ``exp(y * log(x))`` its rounding
    would cost up to three digits.
    """
    bits = jax.lax.bitcast_convert_type(x, "int64")
    exponent = (bits - _ROOT_OF_HALF) >> _FRACTION_BITS
    m = jax.lax.bitcast_convert_type(bits - (exponent << _FRACTION_BITS), "float64")
    # Before AVX-512, only the conversion of 32-bit integers is vectorised.
    k = exponent.astype("int32").astype("float64")
    head = jnp.floor(y * 2.0**32) * 2.0**-32
    whole = jnp.floor(head * k + 0.5)
    rest = (head * k - whole) + (y - head) * k
    scale = (whole.astype("int32") + 1023).astype("int64") << _FRACTION_BITS
    value = jnp.exp(rest * math.log(2) + y * jnp.log(m))
    value *= jax.lax.bitcast_convert_type(scale, "float64")
    normal = (x >= np.finfo("float64").tiny) & (x < np.inf) & (abs(whole) < 1000)
    vanishes = (bits == 0) & (y > 0)
    # A power such as 10 ** 3 or 49 ** 0.5 must be exact, which this is not.
    may_be_exact = (8 * y == jnp.floor(8 * y)) & (bits << _SHORT_BITS == 0) & (m != 1) & (y != 0)
    is_accurate = (normal & (abs(y) <= _MAX_EXPONENT) & ~may_be_exact) | vanishes
    return jnp.where(vanishes, 0, jnp.where(y == 1, x, value)), is_accurate
