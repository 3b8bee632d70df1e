"""The derivative of a large Cholesky factor in reverse mode, by a few panels of columns.

With whole matrices it takes six times the arithmetic, since JAX has no product of triangles.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics.cpu.device import has_plain_shape, on_cpu
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import mirror

_MIN_CPU_SIZE = 100
# An accelerator takes longer to launch a kernel than to multiply smaller matrices.
_MIN_SIZE = 1024
# Each panel has kernels of its own to compile.
_MAX_PANELS = 8


def suits_panels(a: Array) -> bool:
    if a.dtype not in ("float32", "float64") or not has_plain_shape(a):
        return False
    return a.shape[-1] >= (_MIN_CPU_SIZE if on_cpu() else _MIN_SIZE)


def _divide(b: Array, triangle: Array) -> Array:
    """``b @ inv(triangle)``. The inverse itself would lose all digits for a smooth kernel."""
    return lax.linalg.triangular_solve(triangle, b, left_side=False, lower=True) if b.size else b


def pull_back(factor: Array, cotangent: Array) -> Array:
    """Return the symmetric ``s`` for which ``s @ factor`` has the lower triangle of `cotangent`.

    That is twice the gradient for ``factor @ factor.T``, given the gradient for the lower `factor`.
    It is built up from its last corner.
    """
    n = factor.shape[-1]
    width = -(-n // min(round(math.sqrt(n) / 4), _MAX_PANELS))
    corner = factor[..., :0, :0]
    for start in reversed(range(0, n, width)):
        span, later = slice(start, start + width), slice(start + width, None)
        top, rest = factor[..., span, span], factor[..., later, span].mT
        right = _divide(cotangent[..., later, span] - matmul(rest, corner).mT, top).mT
        below = lax.optimization_barrier(right.mT)
        own = jnp.tril(cotangent[..., span, span] - matmul(rest, below).mT)
        square = _divide(_divide(mirror(matmul(top.mT, own), lower=True), top).mT, top)
        square = lax.optimization_barrier((square + square.mT) / 2)
        corner = jnp.block([[square, right], [below, corner]])
    return corner
