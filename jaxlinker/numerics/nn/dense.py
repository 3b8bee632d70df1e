"""Products, softmax, attention and normalisation."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics.linalg import matmul
from jaxlinker.numerics.linalg.deferred import tunable

# The rows become columns, of which a vector register holds sixteen.
_FEW_ROWS = (16, 32, 64)
_MANY_WEIGHTS = 1 << 19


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


def _has_few_rows(a: Array, b: Array) -> bool:
    """Whether to swap the factors: the CPU kernel repacks the right one in each call."""
    if not (b.ndim == 2 and a.dtype == "float32" and tunable(a, b)):
        return False
    return math.prod(a.shape[:-1]) in _FEW_ROWS and b.size >= _MANY_WEIGHTS


def linear(a: Array, b: Array, *bias: Array, transposed: bool, tf32: bool) -> Array:
    """Return ``a @ b``, or ``a @ b.mT``, plus the bias if there is one."""
    b = b.mT if transposed and b.ndim > 1 else b
    if transposed and _has_few_rows(a, b):
        columns = lax.optimization_barrier(a.reshape(-1, len(b)).T)
        product = lax.optimization_barrier(_product(b.T, columns, tf32)).T
        product = product.reshape(*a.shape[:-1], -1)
    else:
        product = _product(a, b, tf32)
    return (product + bias[0] if bias else product).astype(a.dtype)


def _exponentials(x: Array, axis: int, safe: bool) -> tuple[Array, Array, Array]:
    """Return `x` less its maximum, the exponential of that, and the sum of those."""
    top = lax.stop_gradient(jnp.max(x, axis, keepdims=True, initial=-jnp.inf))
    hidden = (top == -jnp.inf) & safe
    shifted = x - jnp.where(hidden, 0, top)
    terms = jnp.exp(shifted)
    return shifted, terms, jnp.where(hidden, 1, terms.sum(axis, keepdims=True))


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
    scores = _product(query, key.mT, tf32)
    scores *= 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else scale
    if causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    if mask is not None:
        scores += (jnp.where(mask, 0.0, -jnp.inf) if mask.dtype == bool else mask).astype(
            scores.dtype
        )
    # There are fewer results than weights to divide by the total.
    _, weights, total = _exponentials(scores, -1, safe=True)
    if dropout is not None:
        rate, words = dropout
        random = jax.random.wrap_key_data(words, impl="threefry2x32")
        kept = jax.random.uniform(random, weights.shape, "float32") >= rate
        weights = jnp.where(kept, weights * (1 / (1 - rate) if rate < 1 else 0), 0)
    return (_product(weights.astype(value.dtype), value, tf32) / total).astype(query.dtype)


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
