"""Helpers for stacks of matrices.

Triangles and diagonals are taken by masks. Indexing would differentiate into a scatter, which
keeps XLA:CPU from compiling the loop around it into one kernel.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike


def promote(*arrays: ArrayLike) -> list[Array]:
    """Cast to one inexact dtype."""
    dtype = jnp.result_type(*arrays, float)
    return [jnp.asarray(array, dtype) for array in arrays]


def adjoint(a: Array) -> Array:
    return a.mT.conj()


def band_offsets(a: Array) -> Array:
    """Column minus row, for each entry of one matrix of ``a``."""
    rows, columns = (lax.broadcasted_iota(np.int32, a.shape[-2:], axis) for axis in (0, 1))
    return columns - rows


def fold_weights(a: Array) -> Array:
    """How often each entry of a lower triangle occurs in the symmetric matrix: 2, 1 or 0."""
    weights = (1 - jnp.sign(band_offsets(a))).astype(a.dtype)
    return lax.expand_dims(weights, range(a.ndim - 2))


def triangle(a: Array, *, lower: bool) -> Array:
    return jnp.tril(a) if lower else jnp.triu(a)


def diagonal(a: Array) -> Array:
    """The main diagonal of square matrices."""
    n = a.shape[-1]
    return lax.slice_in_dim(a.reshape(*a.shape[:-2], n * n), 0, None, n + 1, axis=-1)


def mirror(a: Array, *, lower: bool, conjugate: bool = True) -> Array:
    """The Hermitian, or else the symmetric, matrix with one triangle of ``a``."""
    offsets = band_offsets(a)
    full = jnp.where(offsets <= 0 if lower else offsets >= 0, a, adjoint(a) if conjugate else a.mT)
    if conjugate and jnp.iscomplexobj(a):
        return jnp.where(offsets == 0, a.real.astype(a.dtype), full)
    return full


def nan_where(failed: Array, a: Array) -> Array:
    """Fill with NaN, in derivatives too, the matrices for which ``failed`` holds."""
    return a * jnp.where(failed, np.nan, 1).astype(a.dtype)[..., None, None]


def has_zero_diagonal(a: Array) -> Array:
    return (diagonal(a) == 0).any(-1)


def check_square(a: Array) -> None:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"expected a square matrix, got shape {a.shape}")


def broadcast_batches(*arrays: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(array.shape[:-2] for array in arrays))
    return [jnp.broadcast_to(array, batch + array.shape[-2:]) for array in arrays]


def solve_stacks(solver: Callable[[Array, Array], Array], a: Array, b: Array) -> Array:
    """Check a system and call ``solver`` on stacks of equal batch shape.

    Systems that share a matrix become columns of one right-hand side, so it is factored once.
    """
    check_square(a)
    if b.ndim == 0 or b.shape[-min(b.ndim, 2)] != a.shape[-1]:
        raise ValueError(f"shapes of a {a.shape} and b {b.shape} are incompatible")
    if b.ndim == 1:
        return solve_stacks(solver, a, b[:, None])[..., 0]
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    b = jnp.broadcast_to(b, batch + b.shape[-2:])
    if b.size == 0:
        return b
    a = lax.expand_dims(a, range(b.ndim - a.ndim))
    shared = tuple(axis for axis in range(len(batch)) if a.shape[axis] == 1)
    if not shared:
        return solver(a, b)
    last = range(-len(shared), 0)
    moved = jnp.moveaxis(b, shared, last)
    kept = moved.shape[: -len(shared) - 1]
    x = solver(a.squeeze(shared), moved.reshape(*kept, math.prod(moved.shape[len(kept) :])))
    return jnp.moveaxis(x.reshape(moved.shape), last, shared)
