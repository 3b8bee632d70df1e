"""Positive definite matrices: the Cholesky factor and systems with it."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad

from jaxlinker.numerics.cpu import small_matrices
from jaxlinker.numerics.cpu.deferred import deferred
from jaxlinker.numerics.cpu.device import has_plain_shape, tunable
from jaxlinker.numerics.linalg.panels import pull_back, suits_panels
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import (
    adjoint,
    check_square,
    fold_weights,
    mirror,
    promote,
    solve_stacks,
)
from jaxlinker.numerics.linalg.triangular import solve_triangular

# LAPACK is faster above the batched size. But a single matrix is likely to be inside a loop, which
# a LAPACK call would keep from being one kernel, so it has a higher limit.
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
    return _large_cholesky.bind(a) if has_plain_shape(a) else _by_lapack(a)


def _by_lapack(a: Array) -> Array:
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    return jnp.where(factor[..., -1:, -1:].real > 0, factor, np.nan)


_small_cholesky = deferred("cholesky", small_matrices.cholesky, _factor)
_large_cholesky = deferred("large_cholesky", _by_lapack, _factor)
_cholesky = jax.custom_jvp(_factor)


@_cholesky.defjvp
def _cholesky_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    factor, (change,) = _cholesky(*primals), tangents
    if not suits_panels(factor):
        return factor, _push_forward(factor, change)

    def product_rule(x: Array) -> Array:
        half = matmul(jnp.tril(x), factor.mT)
        return jnp.tril(half + half.mT)

    # The factor's change solves a linear system. Saying so gives reverse mode a solver of its own.
    return factor, lax.custom_linear_solve(
        product_rule,
        change,
        lambda _, x: _push_forward(factor, x),
        lambda _, y: fold_weights(y) * pull_back(factor, y) / 2,
    )


# In a loop's second derivative JAX 0.10 drops a custom rule, and its own rule reads both triangles.
ad.primitive_jvps[_small_cholesky] = ad.primitive_jvps[_large_cholesky] = _cholesky_jvp


def _push_forward(factor: Array, change: Array) -> Array:
    half = solve_triangular(factor, mirror(change, lower=True), lower=True)
    whitened = solve_triangular(factor, adjoint(half), lower=True)
    return matmul(factor, fold_weights(factor) * whitened / 2)


def cho_solve(factor: Array, b: Array, *, lower: bool = True) -> Array:
    """Solve ``a @ x = b``, given the Cholesky factor of ``a``."""

    def solver(factor: Array, b: Array) -> Array:
        left = factor if lower else adjoint(factor)
        return solve_triangular(adjoint(left), solve_triangular(left, b, lower=True), lower=False)

    return solve_stacks(solver, *promote(factor, b))
