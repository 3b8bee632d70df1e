"""Factorisations and substitutions of small matrices, without LAPACK.

A LAPACK call costs more than the arithmetic at these sizes, and keeps XLA:CPU from compiling the
loop around it into one kernel. The smallest are unrolled entry by entry; the others are a loop of
masked whole-matrix updates, whose compile time does not grow with the size. Nothing here is
differentiated: the callers have closed-form rules.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

MAX_UNROLLED = 4
# With this many entries on the right, a longer unrolled substitution repays its compile time.
MAX_UNROLLED_WIDE = 8
_WIDE = 2048


def _row(a: Array, k: Array | int) -> Array:
    return lax.dynamic_slice_in_dim(a, k, 1, a.ndim - 2, allow_negative_indices=False)


def _column(a: Array, k: Array | int) -> Array:
    return lax.dynamic_slice_in_dim(a, k, 1, a.ndim - 1, allow_negative_indices=False)


def _entry(a: Array, i: int, j: int) -> Array:
    return a[..., i : i + 1, j : j + 1]


def _row_numbers(n: int) -> np.ndarray:
    return np.arange(n, dtype=np.int32)[:, None]


def cholesky(a: Array) -> Array:
    """The lower factor from the lower triangle; all NaN unless positive definite."""
    factor = _cholesky_unrolled(a) if a.shape[-1] <= MAX_UNROLLED else _cholesky_loop(a)
    # A bad pivot spoils every later one, so only the last needs a check.
    return jnp.where(factor[..., -1:, -1:].real > 0, factor, np.nan)


def _cholesky_unrolled(a: Array) -> Array:
    n = a.shape[-1]
    factor: dict[tuple[int, int], Array] = {}
    for j in range(n):
        for i in range(j, n):
            rest = _entry(a, i, j)
            for k in range(j):
                rest = rest - factor[i, k] * factor[j, k].conj()
            factor[i, j] = jnp.sqrt(rest.real).astype(a.dtype) if i == j else rest / factor[j, j]
    zero = jnp.zeros_like(factor[0, 0])
    entries = [factor.get((i, j), zero) for i in range(n) for j in range(n)]
    return jnp.concatenate(entries, -1).reshape(a.shape)


def _cholesky_loop(a: Array) -> Array:
    i = _row_numbers(a.shape[-1])

    def step(k: Array, a: Array) -> Array:
        column = _column(a, k)
        pivot = jnp.sqrt(_row(column, k).real).astype(a.dtype)
        column = jnp.where(i == k, pivot, column / pivot)
        return jnp.where(i.T == k, column, jnp.where(i.T > k, a - column * column.mT.conj(), a))

    return jnp.tril(lax.fori_loop(0, a.shape[-1], step, a))


def substitute(a: Array, b: Array, *, lower: bool) -> Array:
    """Solve with one triangle of ``a``."""
    n = a.shape[-1]
    if n <= (MAX_UNROLLED_WIDE if b.size >= _WIDE else MAX_UNROLLED):
        return _substitute_unrolled(a, b, lower)
    i = _row_numbers(n)

    def step(count: Array, b: Array) -> Array:
        k = count if lower else n - 1 - count
        column = _column(a, k)
        x = _row(b, k) / _row(column, k)
        return jnp.where(i == k, x, jnp.where(i > k if lower else i < k, b - column * x, b))

    return lax.fori_loop(0, n, step, b)


def _substitute_unrolled(a: Array, b: Array, lower: bool) -> Array:
    n = a.shape[-1]
    solved: dict[int, Array] = {}
    for i in range(n) if lower else reversed(range(n)):
        rest = b[..., i : i + 1, :]
        for k, x in solved.items():
            rest = rest - _entry(a, i, k) * x
        pivot = _entry(a, i, i)
        solved[i] = rest * (1 / pivot) if b.shape[-1] > 2 * n else rest / pivot
    return jnp.concatenate([solved[i] for i in range(n)], -2)


def eliminate(a: Array) -> tuple[Array, Array]:
    """Row-reduce with partial pivoting; return that and the sign of the row permutation.

    ``a`` may have further columns on the right. Entries below the diagonal are left undefined.
    """
    n = a.shape[-2]
    i = _row_numbers(n)

    def step(k: Array | int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, sign = state
        candidates = jnp.where(i >= k, abs(_column(a, k)), -1)
        best = lax.argmax(candidates, a.ndim - 2, np.int32)[..., None]
        top = jnp.take_along_axis(a, best, -2, mode="promise_in_bounds")
        a = jnp.where(i == k, top, jnp.where(i == best, _row(a, k), a))
        pivot = _column(top, k)
        update = _column(a, k) / pivot * top
        # A fused multiply-add would leave a residue where one row is a multiple of another.
        reduced = jnp.where(a == update, 0, a - update)
        a = jnp.where((i > k) & (pivot != 0), reduced, a)
        return a, jnp.where(best[..., 0, 0] == k, sign, -sign)

    state = a, jnp.ones(a.shape[:-2], a.dtype)
    if n <= 2:
        return step(0, state) if n == 2 else state
    return lax.fori_loop(0, n - 1, step, state)
