"""Triangular systems. A right-hand side of one dimension is a vector; any other holds matrices."""

from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax
from jax.interpreters import ad

from jaxlinker.numerics.cpu import small_matrices
from jaxlinker.numerics.cpu.deferred import deferred
from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import band_offsets, promote, solve_stacks, triangle

# The loop kernel passes over the right-hand side once for each row, so that must stay in cache.
_MAX_LOOP_SIZE = 32
_MAX_LOOP_ENTRIES = 2**15


def solve_triangular(a: Array, b: Array, *, lower: bool, unit_diagonal: bool = False) -> Array:
    """Solve ``a @ x = b``, reading one triangle of ``a``."""
    return solve_stacks(partial(_solve, lower=lower, unit_diagonal=unit_diagonal), *promote(a, b))


def solve_without_lapack(a: Array, b: Array) -> Array:
    """Solve with the lower triangle of one `tunable` matrix, by halves that suit the loop."""
    if len(a) <= _MAX_LOOP_SIZE:
        return _small_solve.bind(a, b, lower=True)
    half = len(a) // 2
    first = solve_without_lapack(a[:half, :half], b[:half])
    second = solve_without_lapack(a[half:, half:], b[half:] - matmul(a[half:, :half], first))
    return lax.optimization_barrier(jnp.vstack([first, second]))


def _is_small(n: int, entries: int) -> bool:
    suits_loop = n <= _MAX_LOOP_SIZE and entries <= _MAX_LOOP_ENTRIES
    return suits_loop or n <= small_matrices.MAX_UNROLLED_WIDE


def _solve(a: Array, b: Array, *, lower: bool, unit_diagonal: bool) -> Array:
    if not (tunable(a, b) and _is_small(a.shape[-1], b.size)):
        return lax.linalg.triangular_solve(
            a, b, left_side=True, lower=lower, unit_diagonal=unit_diagonal
        )
    if unit_diagonal:
        a = jnp.where(band_offsets(a) == 0, 1, a)
    return _small_solve.bind(a, b, lower=lower)


def _jvp(
    primals: Sequence[Array], tangents: Sequence[Array], *, lower: bool
) -> tuple[Array, Array]:
    (a, b), (da, db) = primals, tangents
    x = _small_solve.bind(a, b, lower=lower)
    if not isinstance(da, ad.Zero):
        change = matmul(triangle(da, lower=lower), x)
        db = -change if isinstance(db, ad.Zero) else db - change
    return x, _small_solve.bind(a, ad.instantiate_zeros(db), lower=lower)


def _transpose(cotangent: Array, a: Array, _: Array, *, lower: bool) -> tuple[None, Array]:
    cotangent = ad.instantiate_zeros(cotangent)
    return None, _small_solve.bind(jnp.matrix_transpose(a), cotangent, lower=not lower)


_small_solve = deferred("solve_triangular", small_matrices.substitute, solve_triangular)
ad.primitive_jvps[_small_solve] = _jvp
ad.primitive_transposes[_small_solve] = _transpose
