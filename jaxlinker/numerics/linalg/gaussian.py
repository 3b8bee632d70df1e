"""The terms of a Gaussian log density, differentiated in closed form.

Differentiating a Cholesky factor takes two triangular solves and a product of full size. The
closed form takes one inverse, and on the CPU that comes out of the same pass as the value.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.linalg.positive import cholesky
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import diagonal, fold_weights, mirror
from jaxlinker.numerics.linalg.triangular import solve_triangular

_BLOCK = 32
# Each block passes over the whole matrix, so that must stay in cache.
_MAX_SWEPT_SIZE = 640
_Pair = tuple[Array, Array]


class Gaussian(NamedTuple):
    half_log_determinant: Array
    squared_distances: Array
    inverse: Array
    solved: Array


@jax.custom_jvp
def gaussian_terms(a: Array, b: Array) -> tuple[Array, Array]:
    """Half of ``log(det(a))``, and ``x @ inv(a) @ x`` for each column ``x`` of ``b``.

    ``a`` is one real matrix, read from its lower triangle; NaN unless it is positive definite.
    """
    factor = cholesky(a)
    return _terms(factor, solve_triangular(factor, b, lower=True))


@gaussian_terms.defjvp
def _jvp(primals: _Pair, tangents: _Pair) -> tuple[_Pair, _Pair]:
    half_log_determinant, distances, inverse, solved = with_inverse(*primals)
    da, db = tangents
    da = fold_weights(da) * da
    changes = (inverse * da).sum() / 2, (solved * (2 * db - matmul(da, solved))).sum(0)
    return (half_log_determinant, distances), changes


def _terms(factor: Array, white: Array) -> tuple[Array, Array]:
    return jnp.log(diagonal(factor)).sum(), jnp.square(white).sum(0)


def with_inverse(a: Array, b: Array) -> Gaussian:
    """``gaussian_terms``, then ``inv(a)`` and ``inv(a) @ b``."""
    fits = a.shape == (b.shape[0], b.shape[0])  # If not, the code below raises.
    if fits and tunable(a, b) and a.shape[0] > _BLOCK and sum(b.shape) <= _MAX_SWEPT_SIZE:
        return _sweep(a, b)
    factor = cholesky(a)
    white = solve_triangular(factor, b, lower=True)
    root = solve_triangular(factor, jnp.eye(a.shape[0], dtype=a.dtype), lower=True)
    return Gaussian(*_terms(factor, white), matmul(root.T, root), matmul(root.T, white))


def _sweep(a: Array, b: Array) -> Gaussian:
    """Symmetric Gauss-Jordan elimination of ``[a, b]`` by blocks, which leaves ``[-inv(a), x]``.

    The part not yet swept is the Schur complement of a blocked Cholesky factorisation, so the two
    terms are as accurate as from the factor. The work is in matrix products, and LAPACK's threads,
    which compete with XLA's, are never woken.
    """
    n = a.shape[0]
    count = -(-n // _BLOCK)
    size = -(-n // count)
    padded = count * size
    a = jnp.pad(mirror(a, lower=True), (0, padded - n))
    if padded > n:
        a += jnp.diag(jnp.arange(padded) >= n).astype(a.dtype)
    whole = jnp.hstack([a, jnp.pad(b, [(0, padded - n), (0, 0)])])
    block_starts = np.arange(whole.shape[1]) // size * size
    identity = jnp.eye(size, dtype=a.dtype)

    def step(whole: Array, start: Array) -> tuple[Array, tuple[Array, Array]]:
        panel = lax.dynamic_slice_in_dim(whole, start, size, 0)
        factor = cholesky(lax.dynamic_slice_in_dim(panel, start, size, 1))
        panel = lax.dynamic_update_slice_in_dim(panel, -identity, start, 1)
        panel = solve_triangular(factor, panel, lower=True)
        swept = (start == block_starts[:padded, None]) | (start == block_starts)
        whole = jnp.where(swept, 0, whole) - matmul(panel[:, :padded].T, panel)
        return whole, _terms(factor, panel[:, padded:])

    whole, terms = lax.scan(step, whole, jnp.arange(0, padded, size))
    logs, squares = terms
    return Gaussian(logs.sum(), squares.sum(0), -whole[:n, :n], whole[:n, padded:])
