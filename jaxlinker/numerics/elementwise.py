"""Elementwise functions whose ``jax.numpy`` forms differ from NumPy's at the edges."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike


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
    if not _is_integral(x, y) or (isinstance(y, int) and y >= 0):
        return jnp.power(x, y)
    dtype = jnp.result_type(x, y)
    dtype = jnp.dtype("int8") if dtype.kind == "b" else dtype
    base, exponent = jnp.broadcast_arrays(
        jnp.asarray(x).astype(dtype), jnp.asarray(y).astype(dtype)
    )

    def one_bit(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        result, square, rest = state
        return jnp.where(rest & 1, result * square, result), square * square, rest >> 1

    start = jnp.ones_like(base), base, exponent
    return jax.lax.fori_loop(0, 8 * dtype.itemsize, one_bit, start)[0]
