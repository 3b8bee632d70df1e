"""Matrix products.

On the CPU a product of two matrices is a library call, which also keeps XLA from compiling the
loop around it into one kernel. Small products are therefore written as multiplications and sums.
"""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jaxlinker.numerics.cpu.deferred import deferred
from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.linalg.stacks import broadcast_batches

T = TypeVar("T")
# XLA hands a sum over this many terms to a library, which is slower than its matrix product.
_MAX_TERMS = 4096
# A longer sum is faster in XLA's own matrix-vector kernel, which is not a library call.
_MAX_VECTOR_LENGTH = 16
_MAX_UNROLLED_LENGTH = 8


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """``numpy.matmul`` for every dtype, in the dtype's full precision on every platform."""
    dtype = jnp.result_type(a, b)
    a, b = jnp.asarray(a, dtype), jnp.asarray(b, dtype)
    if not (a.ndim and b.ndim and tunable(a, b)):
        return _plain(a, b)
    m, k = (1, *a.shape)[-2:]
    rows, n = b.shape[-2:] if b.ndim > 1 else (*b.shape, 1)
    is_one_vector = dtype == "float32" and 1 in (m, n) and a.size * b.size == m * k * k * n
    if k != rows or (m * k * n >= _MAX_TERMS and not is_one_vector):
        return _plain(a, b)
    left = a if a.ndim > 1 else lax.expand_dims(a, [0])
    right = b if b.ndim > 1 else lax.expand_dims(b, [1])
    if right.size == k * n and left.size > m * k:
        batch = jnp.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        product = matmul(left.reshape(-1, k), right.reshape(k, n)).reshape(*batch, m, n)
    else:
        product = _small_matmul.bind(*broadcast_batches(left, right))
    return lax.squeeze(product, [axis for axis, x in ((-2, a), (-1, b)) if x.ndim == 1])


def _plain(a: Array, b: Array) -> Array:
    # No platform rounds float64 operands, and with the highest precision the CPU multiplies a
    # matrix by a vector one term at a time.
    return jnp.matmul(a, b, precision="default" if a.dtype == "float64" else "highest")


def _kernel(a: Array, b: Array) -> Array:
    (*batch, m, k), n = a.shape, b.shape[-1]
    if k == 1:
        return a * b
    if min(m, n) == 1 and (k > _MAX_VECTOR_LENGTH or m * k * n >= _MAX_TERMS):
        if a.dtype != "float32":
            return _plain(a, b)
        # The CPU rounds no operand at either precision, and a file may be lowered for a GPU too.
        quick = partial(jnp.matmul, precision="default")
        return lax.platform_dependent(a, b, cpu=quick, default=_plain)
    if math.prod(batch) * m * k * n < _MAX_TERMS:
        return (a[..., :, :, None] * b[..., None, :, :]).sum(-2)
    if k <= _MAX_UNROLLED_LENGTH:
        return reduce(operator.add, (a[..., i : i + 1] * b[..., i : i + 1, :] for i in range(k)))
    return _plain(a, b)


_small_matmul = deferred("matmul", _kernel, matmul)
ad.defbilinear(
    _small_matmul,
    lambda cotangent, _, b: _small_matmul.bind(cotangent, jnp.matrix_transpose(b)),
    lambda cotangent, a, _: _small_matmul.bind(jnp.matrix_transpose(a), cotangent),
)


def in_full_precision(function: Callable[[Array], T], a: Array) -> T:
    """Apply a JAX function, with the highest matmul precision in its derivative too."""
    if a.dtype == "float64":
        return function(a)
    precise = jax.custom_jvp(function)

    @precise.defjvp
    def derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[T, T]:
        with jax.default_matmul_precision("highest"):
            return jax.jvp(function, primals, tangents)

    return precise(a)
