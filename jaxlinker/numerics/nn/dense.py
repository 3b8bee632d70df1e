"""Products, softmax and normalisation."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.cpu.fusion import as_residual, pinned
from jaxlinker.numerics.linalg import matmul
from jaxlinker.numerics.nn.bilinear import Shapes, bilinear
from jaxlinker.numerics.subnormal import quick_exp

# Pairs of (least number of weights, most rows) for which ``(b.T @ a.T).T`` beats ``a @ b``.
_SWAPPED = ((1 << 19, 16), (1 << 21, 64))
_MAX_PADDING = 12


def working_dtype(x: Array) -> np.dtype:
    """Return the dtype to compute in, which is float32 for the narrower floats."""
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return np.dtype("float32") if narrow else x.dtype


def precision(tf32: bool) -> str:
    """Return JAX's name for the precision of a product."""
    return "tensorfloat32" if tf32 else "highest"


def product(a: Array, b: Array, tf32: bool) -> Array:
    """Return ``a @ b`` in the working dtype."""
    if not tf32 and working_dtype(a) == a.dtype:
        return matmul(a, b)
    return jnp.matmul(a, b, precision=precision(tf32), preferred_element_type=working_dtype(a))


def thin_product(a: Array, b: Array, tf32: bool) -> Array:
    """Like `product` for two matrices, but its gradient in `b` transposes the smaller factor."""
    if not tunable(a, b):
        return product(a, b, tf32)
    shapes = a.shape, b.shape, (len(a), b.shape[1])
    return _thin.bind(a, b, wanted=2, shapes=shapes, tf32=tf32)


def _transposed_product(a: Array, b: Array, shapes: Shapes, tf32: bool) -> Array:
    """Return ``a.T @ b``. The CPU is three times as fast if the left factor is stored by rows."""
    if a.size > b.size:
        return _transposed_product(b, a, shapes, tf32).T
    return product(pinned(a.T), b, tf32)


_thin = bilinear(
    "thin_product",
    (
        lambda b, c, shapes, tf32: product(c, b.T, tf32),
        _transposed_product,
        lambda a, b, shapes, tf32: product(a, b, tf32),
    ),
    stacks=(0, 2),
)


def _columns_for(a: Array, b: Array) -> int:
    """Return the padded width of ``a.T`` if ``(b.T @ a.T).T`` is faster than ``a @ b``, or else 0.

    The CPU kernel repacks the right factor in each call, and likes widths that are powers of two.
    """
    if not (b.ndim == 2 and a.dtype == "float32" and tunable(a, b)):
        return 0
    rows = math.prod(a.shape[:-1])
    columns = 1 << (rows - 1).bit_length()
    pays = any(b.size >= weights and columns <= most for weights, most in _SWAPPED)
    return columns if pays and columns - rows < _MAX_PADDING else 0


def linear(a: Array, b: Array, *bias: Array, transposed: bool, tf32: bool) -> Array:
    """Return ``a @ b``, or ``a @ b.mT``, plus the bias if there is one."""
    b = b.mT if transposed and b.ndim > 1 else b
    if transposed and (width := _columns_for(a, b)):
        rows = a.reshape(-1, len(b))
        columns = lax.optimization_barrier(jnp.pad(rows.T, ((0, 0), (0, width - len(rows)))))
        found = lax.optimization_barrier(product(b.T, columns, tf32)).T[: len(rows)]
        found = found.reshape(*a.shape[:-1], -1)
    else:
        found = product(a, b, tf32)
    return (found + bias[0] if bias else found).astype(a.dtype)


def exponentials(
    x: Array, axis: int | tuple[int, ...], safe: bool, exp: Callable[[Array], Array] = jnp.exp
) -> tuple[Array, Array, Array]:
    """Return the parts of a softmax: `x` less its maximum, the exponential of that, and its sum.

    With `safe`, a row of -inf sums to one half and so gives zeros; any other sums to one or more. A
    ``where`` for that case would keep XLA from making one CPU kernel of a whole attention.
    """
    floor = jnp.finfo(x.dtype).min if safe else -jnp.inf
    shifted = x - lax.stop_gradient(jnp.max(x, axis, keepdims=True, initial=floor))
    terms = exp(shifted)
    total = terms.sum(axis, keepdims=True)
    return shifted, terms, jnp.maximum(total, 0.5) if safe else total


def softmax(x: Array, *, axis: int, log: bool, safe: bool) -> Array:
    """Return the softmax along `axis`, or its logarithm."""
    lines = jnp.atleast_1d(x).astype(working_dtype(x))
    shifted, terms, total = exponentials(lines, axis, safe, jnp.exp if log else quick_exp)
    return (shifted - jnp.log(total) if log else terms / total).astype(x.dtype).reshape(x.shape)


def normalize(
    x: Array, *affine: Array, axes: tuple[int, ...], epsilon: float, centred: bool
) -> tuple[Array, Array, Array]:
    """Return `x` standardised over `axes`, its mean and its variance, in the working dtype.

    `affine` is a weight and a bias for the result, both constant along `axes`.
    """
    x = x.astype(working_dtype(x))
    weight, bias = affine or (1, 0)
    mean = x.mean(axes, keepdims=True) if centred else jnp.zeros((), x.dtype)
    # `drift` is zero, but has the mean's derivative. The backward pass then stores only
    # `deviation`, and takes two sums and one pass over it.
    deviation = as_residual(x - lax.stop_gradient(mean))
    drift = mean - lax.stop_gradient(mean)
    variance = (deviation * deviation).mean(axes, keepdims=True) - drift * drift
    scale = lax.rsqrt(variance + epsilon) * weight
    return deviation * scale + (bias - drift * scale), mean, variance
