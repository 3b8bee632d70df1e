"""Lowerings of elementwise Ops."""

from collections.abc import Callable, Collection
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.lowering import masked
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array, Value, cast, is_known
from jaxlinker.numerics import arithmetic, elementwise
from jaxlinker.ops.elementwise import Cast, Conform, Elementwise

# Exponents for which repeated multiplication is as exact as ``pow``, and much faster.
_SMALL_EXPONENTS = range(-4, 9)


def power(x: jax.Array, y: Array) -> jax.Array:
    """``numpy.power``, whose exponent may be known."""
    dtype = jnp.result_type(x, y)
    if not jnp.issubdtype(dtype, jnp.inexact):
        if 0 in np.shape(x):  # NumPy checks each element, and there is none.
            return jnp.multiply(x, y)
        require(y >= 0, ValueError, "Integers to negative integer powers are not allowed.")
    if is_known(y) and np.size(y) == 1 and dtype.kind not in "bc":
        exponent = np.asarray(y).item()
        if exponent in _SMALL_EXPONENTS:
            base = x if x.dtype == dtype else cast(x, dtype)
            shape = jnp.broadcast_shapes(x.shape, np.shape(y))
            return jax.lax.integer_pow(base, int(exponent)).reshape(shape)
    return arithmetic.power(x, y)


def _multiply(x: jax.Array, y: jax.Array) -> jax.Array:
    """Multiply, converting a boolean factor by `cast` so that ``False * nan`` stays NaN."""
    if any(jnp.issubdtype(v.dtype, jnp.inexact) and not v.weak_type for v in (x, y)):
        x, y = (cast(v, jnp.result_type(x, y)) if v.dtype == bool else v for v in (x, y))
    return jnp.multiply(x, y)


def _keeping_weak_type(function: Callable[..., jax.Array], *inputs: jax.Array) -> jax.Array:
    """Call `function`. A float result of weakly typed inputs stays weak, as in ``jax.numpy``."""
    result = function(*inputs)
    if result.dtype.kind != "f" or result.weak_type or not all(x.weak_type for x in inputs):
        return result
    return jnp.vectorize(partial(jax.lax.full_like, 0.0))(result)


def broadcasting(fn: Callable[..., Value], peek: Collection[int] = ()) -> Lowering:
    """Return the lowering of a function that works on each element."""

    def apply(*inputs: Array) -> Value:
        if len(inputs) > 1:
            jnp.broadcast_shapes(*map(np.shape, inputs))  # A ValueError, as NumPy raises.
        return fn(*inputs)

    return Lowering(apply, masked=masked.elementwise(apply), peek=peek)


@jax_funcify.register(Elementwise)
def lower_elementwise(op: Elementwise) -> Lowering:
    if op.name == "power":
        return broadcasting(power, peek=[1])
    function = _multiply if op.name == "multiply" else elementwise.FUNCTIONS[op.name]
    return broadcasting(partial(_keeping_weak_type, function))


@jax_funcify.register(Cast)
def lower_cast(op: Cast) -> Lowering:
    return broadcasting(lambda x: cast(x, op.dtype))


@jax_funcify.register(Conform)
def lower_conform(op: Conform) -> Lowering:
    def conform(x: jax.Array) -> jax.Array:
        dtype = jax.dtypes.canonicalize_dtype(op.dtype)
        fits = jnp.result_type(x, dtype) == dtype if x.weak_type else np.can_cast(x.dtype, dtype)
        if x.ndim != op.ndim or not fits:
            raise TypeError(
                f"an update has dtype {x.dtype} and rank {x.ndim}, but its shared variable has "
                f"dtype {op.dtype} and rank {op.ndim}"
            )
        if any(n is not None and n != m for n, m in zip(op.shape, x.shape)):
            raise ValueError(f"an update has shape {x.shape}, but its variable has {op.shape}")
        return cast(x, dtype)

    return Lowering(conform)
