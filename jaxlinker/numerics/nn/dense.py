"""Products, softmax, attention and normalisation."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics.linalg import matmul
from jaxlinker.numerics.linalg.deferred import tunable

# From so many weights on, swapping the factors pays for up to so many rows.
_SWAPPED = ((1 << 19, 16), (1 << 21, 64))
_MAX_PADDING = 12


def working_dtype(x: Array) -> np.dtype:
    """Return the dtype to compute in, which is float32 for the narrower floats."""
    narrow = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < 4
    return np.dtype("float32") if narrow else x.dtype


def precision(tf32: bool) -> str:
    """Return JAX's name for the precision of a product."""
    return "tensorfloat32" if tf32 else "highest"


def _product(a: Array, b: Array, tf32: bool) -> Array:
    """Return ``a @ b`` in the working dtype."""
    if not tf32 and working_dtype(a) == a.dtype:
        return matmul(a, b)
    return jnp.matmul(a, b, precision=precision(tf32), preferred_element_type=working_dtype(a))


def _columns_for(a: Array, b: Array) -> int:
    """Return how many columns to make of the rows of `a`, or 0 to leave the factors unswapped.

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
        product = lax.optimization_barrier(_product(b.T, columns, tf32)).T[: len(rows)]
        product = product.reshape(*a.shape[:-1], -1)
    else:
        product = _product(a, b, tf32)
    return (product + bias[0] if bias else product).astype(a.dtype)


def _exponentials(x: Array, axis: int, safe: bool) -> tuple[Array, Array, Array]:
    """Return `x` less its maximum, the exponential of that, and the sum of those.

    With `safe` a line of -inf sums to a half, where any other sums to one or more. A selection in
    place of these two floors would keep XLA from making one CPU kernel of a whole attention.
    """
    floor = jnp.finfo(x.dtype).min if safe else -jnp.inf
    shifted = x - lax.stop_gradient(jnp.max(x, axis, keepdims=True, initial=floor))
    terms = jnp.exp(shifted)
    total = terms.sum(axis, keepdims=True)
    return shifted, terms, jnp.maximum(total, 0.5) if safe else total


def softmax(x: Array, *, axis: int, log: bool, safe: bool) -> Array:
    """Return the softmax along `axis`, or its logarithm."""
    lines = jnp.atleast_1d(x).astype(working_dtype(x))
    shifted, terms, total = _exponentials(lines, axis, safe)
    return (shifted - jnp.log(total) if log else terms / total).astype(x.dtype).reshape(x.shape)


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    causal: bool,
    scale: float | None,
    dropout: tuple[float, Array] | None,
    tf32: bool,
) -> Array:
    """Return scaled dot-product attention. A query that sees no key gets zeros."""
    key, value = _for_each_head(key, query), _for_each_head(value, query)
    if _splits_heads(query, key, value, mask):
        query, key, value = (x.reshape(2, -1, *x.shape[2:]) for x in (query, key, value))
        result = attention(query, key, value, mask, causal, scale, dropout, tf32)
        return result.reshape(1, -1, *result.shape[2:])
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    # There are fewer queries than scores to scale, but they must not overflow or be rounded.
    if working_dtype(query) == query.dtype and abs(scale) <= 1:
        scores = _product(query * scale, key.mT, tf32)
    else:
        scores = _product(query, key.mT, tf32) * scale
    if causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    if mask is not None:
        mask = jnp.where(mask, np.float32(0), -np.inf) if mask.dtype == bool else mask
        scores += mask.astype(scores.dtype)
    # There are fewer results than weights to divide by the total.
    _, weights, total = _exponentials(scores, -1, safe=True)
    if dropout is not None:
        rate, words = dropout
        random = jax.random.wrap_key_data(words, impl="threefry2x32")
        kept = jax.random.uniform(random, weights.shape, "float32") >= rate
        weights = jnp.where(kept, weights * (1 / (1 - rate) if rate < 1 else 0), 0)
    return (_product(weights.astype(value.dtype), value, tf32) / total).astype(query.dtype)


def _splits_heads(query: Array, key: Array, value: Array, mask: Array | None) -> bool:
    """Whether to make a batch of two from a batch of one, which XLA would not fuse."""
    if not (query.ndim == key.ndim == value.ndim == 4 and tunable(query, key, value)):
        return False
    batch, heads = query.shape[:2]
    alike = query.shape[:2] == key.shape[:2] == value.shape[:2]
    shared = mask is None or all(n == 1 for n in mask.shape[:-2])
    return alike and shared and batch == 1 and heads % 2 == 0


def _for_each_head(x: Array, query: Array) -> Array:
    """Repeat keys or values that groups of query heads share."""
    if min(x.ndim, query.ndim) < 3 or not 1 < x.shape[-3] < query.shape[-3]:
        return x
    return jnp.repeat(x, query.shape[-3] // x.shape[-3], axis=-3)


def normalize(
    x: Array, *, axes: tuple[int, ...], epsilon: float, centred: bool
) -> tuple[Array, Array, Array]:
    """Return `x` standardised over `axes`, its mean and its variance, in the working dtype."""
    x = x.astype(working_dtype(x))
    mean = x.mean(axes, keepdims=True) if centred else jnp.zeros((), x.dtype)
    deviation = x - mean
    variance = (deviation * deviation).mean(axes, keepdims=True)
    return deviation * lax.rsqrt(variance + epsilon), mean, variance
