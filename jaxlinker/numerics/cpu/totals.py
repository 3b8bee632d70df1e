"""Sums of long arrays and the broadcasts that they are the gradients of, as two primitives.

On the CPU, XLA hands a sum of 4,096 terms or more to a library, which is slow along short axes,
wakes the thread pool, and keeps a loop from being one kernel. A product with ones avoids all that.
"""

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxlinker.numerics import primitives
from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.linalg.products import matmul

_MIN_SIZE = 4096
# Beyond this size the library's threads make it the faster.
_MAX_SIZE = 1 << 21
_MAX_UNROLLED = 6
_LANES = 16

Axes = tuple[int, ...]
T = TypeVar("T")


def _applies(x: Array, shape: tuple[int, ...]) -> bool:
    known = x.dtype == "float64" and tunable(x) and all(isinstance(n, int) for n in shape)
    return known and _MIN_SIZE <= math.prod(shape) <= _MAX_SIZE


def total(x: Array, axes: Axes) -> Array:
    """``x.sum(axes)``, in the dtype of `x`."""
    if not (axes and _applies(x, x.shape)):
        return x.sum(axes, x.dtype)
    return _total.bind(x, axes=tuple(sorted(axis % x.ndim for axis in axes)))


def broadcast_for_sum(x: T, shape: tuple[int, ...]) -> T | Array:
    """Broadcast an elementwise operand to `shape`, if `total` then sums its gradient faster."""
    if not (isinstance(x, jax.core.Tracer) and x.shape != shape and _applies(x, shape)):
        return x
    own = (1,) * (len(shape) - x.ndim) + x.shape
    axes = tuple(axis for axis, n in enumerate(own) if n == 1)
    return _broadcast.bind(x.reshape(_without(own, axes)), axes=axes, shape=shape)


def _without(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def _sum_matrix(matrix: Array, axis: int) -> Array:
    n = matrix.shape[axis]
    if n <= _MAX_UNROLLED:
        return reduce(operator.add, jnp.unstack(matrix, axis=axis))
    # The barriers keep the product from fusing into a loop over single terms.
    matrix, ones = lax.optimization_barrier(matrix), jnp.ones(n, matrix.dtype)
    return lax.optimization_barrier(matmul(matrix, ones) if axis else matmul(ones, matrix))


def _sum_vector(x: Array) -> Array:
    # Partial sums keep the rounding error small. A width that divides the length spares a copy.
    n, least = len(x), max(_LANES, math.isqrt(len(x)) // 4)
    width = next((width for width in range(least, 8 * least) if n % width == 0), least)
    x, whole = lax.optimization_barrier(x), n // width * width
    return _sum_matrix(x[:whole].reshape(-1, width), 0).sum() + x[whole:].sum()


def _total_kernel(x: Array, axes: Axes) -> Array:
    shape = _without(x.shape, axes)
    kept = math.prod(shape)
    summed = [axis in axes for axis, n in enumerate(x.shape) if n > 1]
    if kept == 1:
        return _sum_vector(x.ravel()).reshape(shape)
    if summed == sorted(summed):
        return _sum_matrix(x.reshape(kept, -1), 1).reshape(shape)
    if summed == sorted(summed, reverse=True):
        return _sum_matrix(x.reshape(-1, kept), 0).reshape(shape)
    return x.sum(axes)


def _broadcast_kernel(x: Array, axes: Axes, shape: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(x, shape, _without(tuple(range(len(shape))), axes))


def _batched_total(operands: Sequence[Array], dims: Sequence[int], axes: Axes) -> tuple[Array, int]:
    return total(jnp.moveaxis(operands[0], dims[0], 0), tuple(axis + 1 for axis in axes)), 0


def _batched_broadcast(
    operands: Sequence[Array], dims: Sequence[int], axes: Axes, shape: tuple[int, ...]
) -> tuple[Array, int]:
    x = jnp.moveaxis(operands[0], dims[0], 0)
    return _broadcast_kernel(x, tuple(axis + 1 for axis in axes), (x.shape[0], *shape)), 0


_total = primitives.define(
    "total", _total_kernel, lambda x, axes: _without(x.shape, axes), _batched_total
)
_total.def_impl(lambda x, axes: x.sum(axes))
ad.deflinear2(_total, lambda dy, x, axes: [_broadcast_kernel(dy, axes, x.aval.shape)])

_broadcast = primitives.define(
    "spread", _broadcast_kernel, lambda x, axes, shape: shape, _batched_broadcast
)
ad.deflinear2(_broadcast, lambda dy, x, axes, shape: [total(dy, axes)])
