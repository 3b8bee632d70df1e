"""Sums of long arrays and the broadcasts that they are the gradients of, as two primitives.

On the CPU, XLA hands a sum of 4,096 terms or more to a library, which is slow along short axes,
wakes the thread pool, and keeps a loop from being one kernel. A product with ones does neither.
"""

import math
import operator
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.linalg.products import matmul

_MIN_SIZE = 4096
# Beyond this the library's threads pay.
_MAX_SIZE = 1 << 21
_MAX_UNROLLED = 6
_LANES = 16

Axes = tuple[int, ...]


def _suits(x: Array, shape: tuple[int, ...]) -> bool:
    known = x.dtype == "float64" and tunable(x) and all(isinstance(n, int) for n in shape)
    return known and _MIN_SIZE <= math.prod(shape) <= _MAX_SIZE


def total(x: Array, axes: Axes) -> Array:
    """``x.sum(axes)``, in the dtype of `x`."""
    if not (axes and _suits(x, x.shape)):
        return x.sum(axes, x.dtype)
    return _total.bind(x, axes=tuple(sorted(axis % x.ndim for axis in axes)))


def stretched(x: Any, shape: tuple[int, ...]) -> Any:
    """Return an operand of elementwise work, broadcast now if its gradient then sums faster."""
    if not (isinstance(x, jax.core.Tracer) and x.shape != shape and _suits(x, shape)):
        return x
    own = (1,) * (len(shape) - x.ndim) + x.shape
    axes = tuple(axis for axis, n in enumerate(own) if n == 1)
    return _spread.bind(x.reshape(_without(own, axes)), axes=axes, shape=shape)


def _without(shape: tuple[int, ...], axes: Axes) -> tuple[int, ...]:
    return tuple(n for axis, n in enumerate(shape) if axis not in axes)


def _along(matrix: Array, axis: int) -> Array:
    n = matrix.shape[axis]
    if n <= _MAX_UNROLLED:
        return reduce(operator.add, jnp.unstack(matrix, axis=axis))
    # The barriers keep the product from fusing into a loop over single terms.
    matrix, ones = lax.optimization_barrier(matrix), jnp.ones(n, matrix.dtype)
    return lax.optimization_barrier(matmul(matrix, ones) if axis else matmul(ones, matrix))


def _of_vector(x: Array) -> Array:
    # Partial sums keep the rounding error small. A width that divides the length spares a copy.
    n, least = len(x), max(_LANES, math.isqrt(len(x)) // 4)
    width = next((width for width in range(least, 8 * least) if n % width == 0), least)
    x, whole = lax.optimization_barrier(x), n // width * width
    return _along(x[:whole].reshape(-1, width), 0).sum() + x[whole:].sum()


def _total_kernel(x: Array, axes: Axes) -> Array:
    shape = _without(x.shape, axes)
    kept, summed = math.prod(shape), [axis in axes for axis, n in enumerate(x.shape) if n > 1]
    if kept == 1:
        return _of_vector(x.ravel()).reshape(shape)
    if summed == sorted(summed):
        return _along(x.reshape(kept, -1), 1).reshape(shape)
    if summed == sorted(summed, reverse=True):
        return _along(x.reshape(-1, kept), 0).reshape(shape)
    return x.sum(axes)


def _spread_kernel(x: Array, axes: Axes, shape: tuple[int, ...]) -> Array:
    return lax.broadcast_in_dim(x, shape, _without(tuple(range(len(shape))), axes))


def _batched_total(operands: Any, dims: Any, axes: Axes) -> tuple[Array, int]:
    return total(jnp.moveaxis(operands[0], dims[0], 0), tuple(axis + 1 for axis in axes)), 0


def _batched_spread(operands: Any, dims: Any, axes: Axes, shape: Any) -> tuple[Array, int]:
    x = jnp.moveaxis(operands[0], dims[0], 0)
    return _spread_kernel(x, tuple(axis + 1 for axis in axes), (x.shape[0], *shape)), 0


_total = Primitive("jaxlinker_total")
_total.def_impl(lambda x, axes: x.sum(axes))
_total.def_abstract_eval(lambda x, axes: jax.core.ShapedArray(_without(x.shape, axes), x.dtype))
mlir.register_lowering(_total, mlir.lower_fun(_total_kernel, multiple_results=False))
ad.deflinear2(_total, lambda dy, x, axes: [_spread_kernel(dy, axes, x.aval.shape)])
batching.primitive_batchers[_total] = _batched_total

_spread = Primitive("jaxlinker_spread")
_spread.def_impl(_spread_kernel)
_spread.def_abstract_eval(lambda x, axes, shape: jax.core.ShapedArray(shape, x.dtype))
mlir.register_lowering(_spread, mlir.lower_fun(_spread_kernel, multiple_results=False))
ad.deflinear2(_spread, lambda dy, x, axes, shape: [total(dy, axes)])
batching.primitive_batchers[_spread] = _batched_spread
