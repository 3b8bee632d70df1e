"""Quotients, powers and logarithms, whose ``jax.numpy`` forms differ from NumPy's at the edges."""

import math
import operator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxlinker.numerics import subnormal
from jaxlinker.numerics.cpu.device import is_long, tunable
from jaxlinker.numerics.cpu.totals import stretched
from jaxlinker.numerics.special.calculus import with_partials
from jaxlinker.numerics.special.loops import rarely

_FRACTION_BITS = 52
_ROOT_OF_HALF = np.float64(0.5**0.5).view("int64")
# The error of a power in vectors grows with the exponent, to some three units in the last place.
_MAX_EXPONENT = 8
# A float64 with only this many leading bits is hardly ever the result of rounding.
_SHORT_BITS = 44


def _is_integral(*values: ArrayLike) -> bool:
    return not jnp.issubdtype(jnp.result_type(*values), jnp.inexact)


def divide(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """The correctly rounded quotient.

    XLA would multiply by the reciprocal of a divisor that is constant or broadcast, so that 49 / 49
    fell short of one. Here the divisor seems to depend on each element.
    """
    x = jnp.true_divide(x, jnp.ones_like(y, shape=()))  # Only a float can seem to be NaN.
    return jnp.true_divide(x, jnp.where(jnp.isnan(x), jnp.ones_like(y, shape=()), y))


def quotient(x: Any, y: jax.Array) -> jax.Array:
    """``x / y``. If a long `x` has few divisors, its derivatives multiply by their reciprocals."""
    few = isinstance(x, jax.Array) and is_long(x) and tunable(y) and y.size < x.size
    return _by_few(x, y) if few else x / y


@jax.custom_jvp
def _by_few(x: jax.Array, y: jax.Array) -> jax.Array:
    return x / y


@partial(_by_few.defjvp, symbolic_zeros=True)
def _by_few_jvp(primals: Any, tangents: Any) -> Any:
    (x, y), (dx, dy) = primals, tangents
    value = _by_few(x, y)
    terms = [] if isinstance(dx, SymbolicZero) else [dx * (1 / y)]
    if not isinstance(dy, SymbolicZero):
        terms.append(value * stretched(-dy / y, value.shape))
    return value, reduce(operator.add, terms)


def floor_divide(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """``x // y``: zero for an integer divided by zero, and ``x / 0`` for a float."""
    zero = jnp.equal(y, 0)
    quotient = jnp.floor_divide(x, jnp.where(zero, jnp.ones_like(y), y))
    if _is_integral(x, y):
        return jnp.where(zero, 0, quotient)
    return jnp.where(zero, jax.lax.stop_gradient(jnp.true_divide(x, y)), quotient)


def power(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """``x ** y``. Integers wrap around for any exponent; JAX reads only six bits of it."""
    dtype = jnp.result_type(x, y)
    if dtype.kind == "f" and not _is_integral(y) and isinstance(x, jax.Array) and is_long(x):
        return _real_power(*jnp.broadcast_arrays(x.astype(dtype), jnp.asarray(y, dtype)))
    if not _is_integral(x, y) or (isinstance(y, int) and y >= 0):
        return jnp.power(x, y)
    dtype = jnp.dtype("int8") if dtype.kind == "b" else dtype
    base, exponent = jnp.broadcast_arrays(
        jnp.asarray(x).astype(dtype), jnp.asarray(y).astype(dtype)
    )

    def one_bit(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        result, square, rest = state
        return jnp.where(rest & 1, result * square, result), square * square, rest >> 1

    start = jnp.ones_like(base), base, exponent
    return jax.lax.fori_loop(0, 8 * dtype.itemsize, one_bit, start)[0]


def _plain_slope(x: jax.Array, y: jax.Array) -> jax.Array:
    return y * jnp.power(x, y - 1)


@jax.custom_jvp
def _slope(x: jax.Array, y: jax.Array, value: jax.Array) -> jax.Array:
    """Take a second power only where the first will not do, since one costs ten logarithms."""
    usual = (x != 0) & (abs(value) >= jnp.finfo(x.dtype).tiny) & jnp.isfinite(value)
    return jax.lax.cond(usual.all(), lambda: y * (value / x), lambda: _plain_slope(x, y))


@partial(_slope.defjvp, symbolic_zeros=True)
def _slope_jvp(primals: Any, tangents: Any) -> Any:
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
def _real_power(x: jax.Array, y: jax.Array) -> jax.Array:
    if x.dtype != "float64":
        return jnp.power(x, y)
    value, holds = _power_in_vectors(x, y)
    return rarely(~holds, lambda: jnp.power(x, y), value)


def _power_in_vectors(x: jax.Array, y: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return ``x ** y`` in float64 without a call to the C library, and where that holds.

    With x = 2^k m, the product of y and k is taken exactly. In ``exp(y * log(x))`` its rounding
    would cost up to three digits.
    """
    bits = jax.lax.bitcast_convert_type(x, "int64")
    exponent = (bits - _ROOT_OF_HALF) >> _FRACTION_BITS
    m = jax.lax.bitcast_convert_type(bits - (exponent << _FRACTION_BITS), "float64")
    # Before AVX-512, only 32-bit integers convert in vectors.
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
    holds = (normal & (abs(y) <= _MAX_EXPONENT) & ~may_be_exact) | vanishes
    return jnp.where(vanishes, 0, jnp.where(y == 1, x, value)), holds


@partial(jax.custom_jvp, nondiff_argnums=[0])
def logarithm(base: int, x: jax.Array) -> jax.Array:
    """The logarithm to a base. It is exact at the powers of the base, where JAX's falls short."""
    y = subnormal.log(x) / math.log(base)
    if jnp.iscomplexobj(x):
        return y
    whole = jnp.round(y)
    return jnp.where(float(base) ** whole == x, whole, y)


@logarithm.defjvp
def _logarithm_jvp(
    base: int, primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return logarithm(base, *primals), tangents[0] / (primals[0] * math.log(base))
