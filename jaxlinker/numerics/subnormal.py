"""Elementary functions that are right for subnormal numbers, which XLA's own flush to zero.

A likelihood of exp(-720) is such a number, and its logarithm must not be infinite.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics.cpu.fusion import unfused

_SHIFT = 64


def _stored(value: Array) -> Array:
    """Keep XLA from fusing a float64 result, which it would compute again for each consumer.

    That slows the many kernels of a log density. A network's large arrays are better left fused.
    """
    return unfused(value) if value.dtype == "float64" else value


def _widened(ours: Callable[[Array], Array], plain: Callable[[Array], Array], x: Array) -> Array:
    """Apply `ours` in float32 or float64. XLA computes float16 in float32, so `plain` serves."""
    if x.dtype.name in ("float64", "float32"):
        return ours(x)
    if x.dtype.name == "bfloat16":
        return ours(x.astype("float32")).astype(x.dtype)
    if x.dtype.kind in "biu":
        return ours(x.astype(plain(x).dtype))
    return plain(x)


@jax.custom_jvp
def _exp(x: Array) -> Array:
    small = x < math.ceil(math.log(jnp.finfo(x.dtype).tiny))
    zero = jnp.zeros_like(x)
    raised = jnp.exp(x + jnp.where(small, _SHIFT, zero))
    return _stored(raised * jnp.where(small, math.exp(-_SHIFT), zero + 1))


_exp.defjvps(lambda dx, value, x: dx * value)


@jax.jit
def exp(x: Array) -> Array:
    """``jnp.exp``, with the same bits wherever that is far from underflow."""
    return _widened(_exp, jnp.exp, x)


@jax.custom_jvp
def quick_exp(x: Array) -> Array:
    """Like `exp` for float32 and float64, at no more cost than XLA's but with twice its error."""
    root = jnp.exp(0.5 * x)
    return root * jnp.maximum(root, 0)  # XLA would make one exponential of a plain square.


quick_exp.defjvps(lambda dx, value, x: dx * value)


@jax.custom_jvp
def _log(x: Array) -> Array:
    small, zero = x < jnp.finfo(x.dtype).tiny, jnp.zeros_like(x)
    raised = jnp.log(x * jnp.where(small, 2.0**_SHIFT, zero + 1))
    return _stored(raised - jnp.where(small, _SHIFT * math.log(2), zero))


_log.defjvps(lambda dx, value, x: dx / x)


@jax.jit
def log(x: Array) -> Array:
    """``jnp.log``, with the same bits for all normal numbers."""
    return _widened(_log, jnp.log, x)


@jax.jit
def arcsin(x: Array) -> Array:
    """``jnp.arcsin``, which is x itself for a subnormal x."""
    y = jnp.arcsin(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return y
    return jnp.where(abs(x) < 2 * jnp.finfo(x.dtype).tiny, x, y)


@jax.jit
def arctan2(y: Array, x: Array) -> Array:
    """``jnp.arctan2``, with a point near the origin scaled up so that it is not subnormal."""
    dtype = jnp.result_type(y, x)
    if dtype.name not in ("float64", "float32", "bfloat16"):
        return jnp.arctan2(y, x)
    y, x = (v if v.dtype == dtype else v.astype(dtype) for v in (y, x))
    near, scale = (abs(y) < 1) & (abs(x) < 1), 2.0 ** jnp.finfo(dtype).nmant
    return jnp.arctan2(jnp.where(near, y * scale, y), jnp.where(near, x * scale, x))


@jax.custom_jvp
def _logaddexp(x: Array, y: Array) -> Array:
    gap = abs(x - y)
    return jnp.where(jnp.isnan(gap), x + y, jnp.maximum(x, y) + jnp.log1p(exp(-gap)))


@_logaddexp.defjvp
def _logaddexp_jvp(
    terms: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    total = _logaddexp(*terms)
    x, y, base = (jnp.where(v == jnp.inf, 0, v) for v in (*terms, total))
    return total, tangents[0] * exp(x - base) + tangents[1] * exp(y - base)


@jax.jit
def logaddexp(x: Array, y: Array) -> Array:
    """``jnp.logaddexp``, in which the smaller term counts even if it is subnormal."""
    dtype = jnp.result_type(x, y)
    if dtype.name not in ("float64", "float32"):
        return jnp.logaddexp(x, y)
    return _logaddexp(*jnp.broadcast_arrays(x.astype(dtype), y.astype(dtype)))
