"""Factorisations of stacks of matrices, in the forms and with the gradients that PyTorch gives.

As in LAPACK, pivots count from one, and a status is zero or the index of the first bad pivot.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics import varying
from jaxlinker.numerics.linalg import positive
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import (
    adjoint,
    broadcast_batches,
    check_square,
    diagonal,
    mirror,
)
from jaxlinker.numerics.linalg.triangular import solve_triangular


@partial(jax.custom_jvp, nondiff_argnums=[1])
def hermitian(a: Array, lower: bool) -> Array:
    """The Hermitian matrix of one triangle. As in PyTorch, both triangles share its gradient."""
    check_square(a)
    return mirror(a, lower=lower)


hermitian.defjvp(lambda lower, a, da: (hermitian(*a, lower), (da[0] + adjoint(da[0])) / 2))


def _first_true(flags: Array) -> Array:
    """The index, from one, of the first true flag along the last axis; zero if there is none."""
    n = flags.shape[-1]
    first = jnp.where(flags, np.arange(1, n + 1, dtype=np.int32), n + 1).min(-1, initial=n + 1)
    return first % (n + 1)


def _pivots_without_swaps(a: Array) -> Array:
    def eliminate(k: Array, a: Array) -> Array:
        column = jnp.take(a, k, -1)
        below = jnp.where(jnp.arange(a.shape[-1]) > k, column, 0)
        return a - (below / column[..., k, None])[..., :, None] * below[..., None, :].conj()

    return diagonal(varying.fori_loop(0, a.shape[-1], eliminate, a)).real


def cholesky(a: Array, upper: bool) -> tuple[Array, Array]:
    """The factor and the status. The factor of a matrix that is not positive definite is NaN."""
    a = hermitian(a, not upper)
    factor = positive.cholesky(a, lower=not upper)
    if not a.size:
        return factor, jnp.zeros(a.shape[:-2], np.int32)
    failed = jnp.isnan(diagonal(factor)).any(-1)

    def diagnose(a: Array) -> Array:
        found = _first_true(~(_pivots_without_swaps(a) > 0))
        return jnp.where(failed, jnp.where(found == 0, a.shape[-1], found), 0)

    # JAX drops LAPACK's status, so after a failure find the bad pivot again.
    status = varying.cond(
        failed.any(), diagnose, lambda _: jnp.zeros_like(failed, np.int32), lax.stop_gradient(a)
    )
    return factor, status


@partial(jax.custom_jvp, nondiff_argnums=[2])
def cholesky_solve(factor: Array, b: Array, upper: bool) -> Array:
    """Solve a factored system. As in autograd, the triangle that is not read has a gradient."""
    return positive.cho_solve(factor, b, lower=not upper)


@cholesky_solve.defjvp
def _cholesky_solve_jvp(
    upper: bool, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    (factor, b), (change, db) = primals, tangents
    x = cholesky_solve(factor, b, upper)
    half = matmul(adjoint(factor), change) if upper else matmul(change, adjoint(factor))
    return x, positive.cho_solve(factor, db - matmul(half + adjoint(half), x), lower=not upper)


def lu_factor(a: Array) -> tuple[Array, Array, Array]:
    """Both triangles in one matrix, the pivots and the status."""
    if not a.size:
        batch = a.shape[:-2]
        return a, jnp.zeros((*batch, min(a.shape[-2:])), np.int32), jnp.zeros(batch, np.int32)
    lu, pivots, _ = lax.linalg.lu(a)
    return lu, pivots + 1, _first_true(jnp.diagonal(lu, axis1=-2, axis2=-1) == 0)


def _row_order(pivots: Array, rows: int) -> Array:
    return lax.linalg.lu_pivots_to_permutation(pivots.astype(np.int32) - 1, rows)


def lu_unpack(lu: Array, pivots: Array) -> tuple[Array, Array, Array]:
    """The permutation matrix and the two triangles."""
    m, k = lu.shape[-2], min(lu.shape[-2:])
    permutation = _row_order(pivots, m)[..., None, :] == jnp.arange(m)[:, None]
    lower = jnp.tril(lu[..., :k], -1) + jnp.eye(m, k, dtype=lu.dtype)
    return permutation.astype(lu.dtype), lower, jnp.triu(lu[..., :k, :])


def lu_solve(lu: Array, pivots: Array, b: Array, adjoined: bool) -> Array:
    """Solve the system of the factored matrix, or that of its adjoint."""
    order = _row_order(pivots, lu.shape[-1])[..., None]

    def reorder(x: Array, order: Array) -> Array:
        x, order = broadcast_batches(x, order)
        return jnp.take_along_axis(x, order, -2)

    if adjoined:
        x = solve_triangular(adjoint(lu), b, lower=True)
        x = solve_triangular(adjoint(lu), x, lower=False, unit_diagonal=True)
        return reorder(x, jnp.argsort(order, axis=-2))
    x = solve_triangular(lu, reorder(b, order), lower=True, unit_diagonal=True)
    return solve_triangular(lu, x, lower=False)


def _completed(columns: Array) -> Array:
    """Extend orthonormal columns to a square matrix. The added columns have no gradient."""
    rows, count = columns.shape[-2:]
    if rows == count:
        return columns
    whole = jnp.linalg.qr(lax.stop_gradient(columns), mode="complete")[0]
    return jnp.concatenate([columns, whole[..., count:]], -1)


def svd(a: Array, full: bool) -> tuple[Array, Array, Array]:
    u, s, vh = jnp.linalg.svd(a, full_matrices=False)
    return (_completed(u), s, adjoint(_completed(adjoint(vh)))) if full else (u, s, vh)


def eig(a: Array) -> list[Array]:
    a = a if a.size else lax.stop_gradient(a)  # JAX's derivative fails on an empty matrix.
    return lax.linalg.eig(a, compute_left_eigenvectors=False, enable_eigvec_derivs=True)


def reflectors(a: Array) -> tuple[Array, Array]:
    """``torch.geqrf``: LAPACK's packed QR factorisation, and the scale of each reflection."""
    if not a.size:
        return a, jnp.zeros((*a.shape[:-2], min(a.shape[-2:])), a.dtype)
    packed, scales = jnp.linalg.qr(a, mode="raw")
    return packed.mT, scales


def reflect(packed: Array, scales: Array, b: Array, adjoined: bool) -> Array:
    """``torch.ormqr``: ``q @ b``, or the same with the adjoint, for the `q` of `reflectors`."""
    rows, count = packed.shape[-2], scales.shape[-1]
    vectors = jnp.tril(packed[..., :count], -1) + jnp.eye(rows, count, dtype=packed.dtype)

    def step(b: Array, reflection: tuple[Array, Array]) -> tuple[Array, None]:
        v, scale = reflection[0][..., None], reflection[1][..., None, None]
        return b - (scale.conj() if adjoined else scale) * v * matmul(adjoint(v), b), None

    reflections = jnp.moveaxis(vectors, -1, 0), jnp.moveaxis(scales, -1, 0)
    return varying.scan(step, broadcast_batches(b, packed)[0], reflections, reverse=not adjoined)[0]


@partial(jax.custom_jvp, nondiff_argnums=[3])
def pinv(a: Array, atol: Array, rtol: Array, is_hermitian: bool) -> Array:
    """The pseudoinverse, without the singular values up to either tolerance."""
    u, s, vh = jnp.linalg.svd(hermitian(a, True) if is_hermitian else a, full_matrices=False)
    kept = s > jnp.maximum(atol[..., None], rtol[..., None] * s[..., :1])
    return matmul(adjoint(vh) * jnp.where(kept, 1 / s, 0)[..., None, :], adjoint(u))


@pinv.defjvp
def _pinv_jvp(
    is_hermitian: bool, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[Array, Array]:
    """The derivative at constant rank (Golub and Pereyra, 1973)."""
    (a, atol, rtol), da = primals, tangents[0]
    p = pinv(a, atol, rtol, is_hermitian)
    left = matmul(matmul(p, adjoint(p)), adjoint(da))
    right = matmul(matmul(adjoint(da), adjoint(p)), p)
    outside = left - matmul(matmul(left, a), p) + right - matmul(p, matmul(a, right))
    return p, outside - matmul(matmul(p, da), p)
