"""Quotients, powers and logarithms, whose ``jax.numpy`` forms differ from NumPy's at the edges."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike

from jaxlinker.numerics import subnormal, varying
from jaxlinker.numerics.cpu.device import is_long, tunable
from jaxlinker.numerics.cpu.power import real_power
from jaxlinker.numerics.cpu.totals import broadcast_for_sum

# Before 0.12, JAX squares the divisor in a derivative, and XLA turns x / y / z into x / (y * z).
# Both overflow where the quotient does not: in float32, from divisors of 1e19 on.
_MULTIPLIES_DIVISORS = jax.__version_info__ < (0, 12)


def is_integral(*values: ArrayLike) -> bool:
    return not jnp.issubdtype(jnp.result_type(*values), jnp.inexact)


def divide(x: ArrayLike, y: ArrayLike) -> Array:
    """The correctly rounded quotient.

    XLA would multiply by the reciprocal of a constant or broadcast divisor, so that 49 / 49 fell
    short of one. A ``where`` on `x` makes the divisor look different for each element.
    """
    # Make `x` a float, or ``isnan`` would be constant.
    x = jnp.true_divide(x, jnp.ones_like(y, shape=()))
    y = jnp.where(jnp.isnan(x), jnp.ones_like(y, shape=()), y)
    return _quotient(x, y) if _MULTIPLIES_DIVISORS else x / y


def quotient(x: Array | np.ndarray, y: Array) -> Array:
    """``x / y``. If `y` is broadcast over a long `x`, the derivatives multiply by ``1 / y``."""
    if isinstance(x, Array) and is_long(x) and tunable(y) and y.size < x.size:
        return _quotient(x, y)
    return x / y


@jax.custom_jvp
def _quotient(x: Array, y: Array) -> Array:
    value = x / y
    # The ``where`` changes nothing, but hides this division from the next.
    return jnp.where(jnp.isnan(value), value + value, value) if _MULTIPLIES_DIVISORS else value


@partial(_quotient.defjvp, symbolic_zeros=True)
def _quotient_jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (x, y), (dx, dy) = primals, tangents
    value = _quotient(x, y)
    terms = [] if isinstance(dx, SymbolicZero) else [dx * (1 / y)]
    if not isinstance(dy, SymbolicZero):
        terms.append(value * broadcast_for_sum(-dy / y, value.shape))
    return value, reduce(operator.add, terms)


def floor_divide(x: ArrayLike, y: ArrayLike) -> Array:
    """``x // y``: zero for an integer divided by zero, and ``x / 0`` for a float."""
    zero = jnp.equal(y, 0)
    quotient = jnp.floor_divide(x, jnp.where(zero, jnp.ones_like(y), y))
    if is_integral(x, y):
        return jnp.where(zero, 0, quotient)
    return jnp.where(zero, jax.lax.stop_gradient(jnp.true_divide(x, y)), quotient)


def power(x: ArrayLike, y: ArrayLike) -> Array:
    """``x ** y``. Integers wrap around for any exponent; JAX reads only six bits of it."""
    dtype = jnp.result_type(x, y)
    if dtype.kind == "f" and not is_integral(y) and isinstance(x, Array) and is_long(x):
        return real_power(*jnp.broadcast_arrays(x.astype(dtype), jnp.asarray(y, dtype)))
    if not is_integral(x, y) or (isinstance(y, int) and y >= 0):
        return jnp.power(x, y)
    dtype = jnp.dtype("int8") if dtype.kind == "b" else dtype
    base, exponent = jnp.broadcast_arrays(
        jnp.asarray(x).astype(dtype), jnp.asarray(y).astype(dtype)
    )

    def one_bit(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
        result, square, rest = state
        return jnp.where(rest & 1, result * square, result), square * square, rest >> 1

    start: tuple[Array, ...] = jnp.ones_like(base), base, exponent
    return varying.fori_loop(0, 8 * dtype.itemsize, one_bit, start)[0]


@partial(jax.custom_jvp, nondiff_argnums=[0])
def logarithm(base: int, x: Array) -> Array:
    """The logarithm to a base. It is exact at the powers of the base, where JAX's falls short."""
    y = subnormal.log(x) / math.log(base)
    if jnp.iscomplexobj(x):
        return y
    whole = jnp.round(y)
    return jnp.where(float(base) ** whole == x, whole, y)


@logarithm.defjvp
def _logarithm_jvp(base: int, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return logarithm(base, *primals), tangents[0] / (primals[0] * math.log(base))
