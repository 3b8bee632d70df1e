"""Positive definite matrices: the Cholesky factor, and the terms of a Gaussian log density."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics.linalg import kernels
from jaxlinker.numerics.linalg.deferred import deferred, tunable
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import (
    adjoint,
    band_offsets,
    check_square,
    diagonal,
    mirror,
    promote,
    solve_stacks,
)
from jaxlinker.numerics.linalg.triangular import invert_lower, solve_triangular

# LAPACK is faster beyond the batched size; a single matrix up to the larger one is likely to be
# in a loop, which a LAPACK call would split.
_MAX_SIZE = 15
_MAX_BATCHED_SIZE = 8


def cholesky(a: Array, *, lower: bool = True) -> Array:
    """Factor ``a``, reading only the triangle that is returned. NaN unless positive definite."""
    [a] = promote(a)
    check_square(a)
    if a.size == 0:
        return a
    return _cholesky(a) if lower else _cholesky(a.mT).mT


def _factor(a: Array) -> Array:
    n = a.shape[-1]
    if tunable(a) and n <= (_MAX_SIZE if a.size == n * n else _MAX_BATCHED_SIZE):
        return _small_cholesky.bind(a)
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    return jnp.where(factor[..., -1:, -1:].real > 0, factor, np.nan)


_small_cholesky = deferred("cholesky", kernels.cholesky, _factor)
_cholesky = jax.custom_jvp(_factor)


@_cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor = _cholesky(*primals)
    change = mirror(*tangents, lower=True)
    if tunable(factor):
        inverse = invert_lower(factor)
        whitened = matmul(matmul(inverse, change), adjoint(inverse))
    else:
        whitened = solve_triangular(factor, change, lower=True)
        whitened = solve_triangular(factor, adjoint(whitened), lower=True)
    return factor, matmul(factor, _fold_weights(factor) * whitened / 2)


def _fold_weights(a: Array) -> Array:
    """How often each entry of a lower triangle occurs in the symmetric matrix: 2, 1 or 0."""
    return (
        (1 - jnp.sign(band_offsets(a))).astype(a.dtype).reshape((1,) * (a.ndim - 2) + a.shape[-2:])
    )


def cho_solve(factor: Array, b: Array, *, lower: bool = True) -> Array:
    """Solve ``a @ x = b``, given the Cholesky factor of ``a``."""

    def solver(factor: Array, b: Array) -> Array:
        left = factor if lower else adjoint(factor)
        return solve_triangular(adjoint(left), solve_triangular(left, b, lower=True), lower=False)

    return solve_stacks(solver, *promote(factor, b))


@jax.custom_jvp
def cholesky_diagonal(a: Array, factor: Array) -> Array:
    """The diagonal of ``factor``, which must be ``cholesky(a)`` for a real ``a``.

    Like ``mahalanobis`` it is differentiated straight to ``a``, at a third of the cost of going
    through the factor.
    """
    return diagonal(factor)


@cholesky_diagonal.defjvp
def _cholesky_diagonal_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (a, factor), (da, _) = primals, tangents
    inverse = invert_lower(factor)
    result = cholesky_diagonal(a, factor)
    return result, result / 2 * (matmul(inverse, _fold_weights(a) * da) * inverse).sum(-1)


@jax.custom_jvp
def mahalanobis(a: Array, factor: Array, b: Array) -> Array:
    """``x @ inv(a) @ x`` for each column ``x`` of ``b``, given the real ``cholesky(a)``."""
    return jnp.square(solve_triangular(factor, b, lower=True)).sum(-2)


@mahalanobis.defjvp
def _mahalanobis_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (a, factor, b), (da, _, db) = primals, tangents
    white = solve_triangular(factor, b, lower=True)
    solved = solve_triangular(factor.mT, white, lower=False)
    change = 2 * db - matmul(_fold_weights(a) * da, solved)
    return jnp.square(white).sum(-2), (solved * change).sum(-2)
