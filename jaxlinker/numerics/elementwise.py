"""Elementwise functions whose ``jax.numpy`` forms differ from NumPy's at the edges."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxlinker.numerics.linalg.deferred import is_long
from jaxlinker.numerics.special.calculus import with_partials


def _is_integral(*values: ArrayLike) -> bool:
    return not jnp.issubdtype(jnp.result_type(*values), jnp.inexact)


def divide(x: ArrayLike, y: ArrayLike) -> jax.Array:
    """The correctly rounded quotient.

    XLA would multiply by the reciprocal of a divisor that is constant or broadcast, so that 49 / 49
    fell short of one. Here the divisor seems to depend on each element.
    """
    x = jnp.true_divide(x, jnp.ones_like(y, shape=()))  # Only a float can seem to be NaN.
    return jnp.true_divide(x, jnp.where(jnp.isnan(x), jnp.ones_like(y, shape=()), y))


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
    lambda value, x, y: jnp.log(jnp.where(x == 0, 1, x)) * value,
)
def _real_power(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.power(x, y)
