"""The inverse of a positive definite matrix on the CPU, by symmetric Gauss-Jordan elimination.

Each step sweeps a block of rows of ``[a, b]``, and the last leaves ``[-inv(a), inv(a) @ b]``. The
part not yet swept is the Schur complement of a blocked Cholesky factorisation, so the determinant
and the distances are as accurate as from the factor. The work is in matrix products, and LAPACK's
threads, which compete with XLA's and with other chains, are never woken.

The matrix is held as a few *bands* of rows, each from its diagonal on, which spares most of one
triangle.
"""

from functools import partial
from itertools import pairwise

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics import varying
from jaxlinker.numerics.linalg.positive import cholesky
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import diagonal
from jaxlinker.numerics.linalg.triangular import solve_without_lapack

MIN_BLOCK = 32
# OpenBLAS factors a smaller matrix on one thread.
_MAX_BLOCK = 127
# Each step passes over the whole matrix, so a large one has taller blocks.
_STEPS = 12
_MIN_BAND = 100
_MAX_BANDS = 4


def sweep(a: Array, b: Array) -> tuple[Array, Array, Array, Array]:
    """Return ``log(det(a)) / 2``, ``diag(b.T @ inv(a) @ b)``, ``inv(a)`` and ``inv(a) @ b``.

    Only the lower triangle of `a` is read, and only that of the inverse is right.
    """
    n = a.shape[0]
    steps = max(min(-(-n // MIN_BLOCK), _STEPS), -(-n // _MAX_BLOCK))
    size = -(-n // steps)
    padded = steps * size
    count = min(-(-n // _MIN_BAND), _MAX_BANDS)
    edges = [size * (steps * i // count) for i in range(count + 1)]
    upper, b = jnp.pad(jnp.triu(a.T), (0, padded - n)), jnp.pad(b, [(0, padded - n), (0, 0)])
    if padded > n:
        upper += jnp.diag(jnp.arange(padded) >= n).astype(a.dtype)
    bands = [jnp.hstack([upper[i:j, i:], b[i:j]]) for i, j in pairwise(edges)]
    bands, terms = varying.scan(
        lambda bands, start: _step(edges, size, bands, start), bands, jnp.arange(0, padded, size)
    )
    logs, squares = terms
    inverse = jnp.vstack(
        [jnp.pad(-band[:, : n - i], [(0, 0), (i, 0)]) for band, i in zip(bands, edges)]
    )
    solved = jnp.vstack([band[:, padded - i :] for band, i in zip(bands, edges)])
    return logs.sum(), squares.sum(0), inverse[:n].T, solved[:n]


def _step(
    edges: list[int], size: int, bands: list[Array], start: Array
) -> tuple[list[Array], tuple[Array, Array]]:
    def whole_rows(owner: int, bands: list[Array]) -> Array:
        parts = [
            lax.dynamic_slice_in_dim(band, start - i, size, 1).T
            for band, i in zip(bands[:owner], edges)
        ]
        own = lax.dynamic_slice_in_dim(bands[owner], start - edges[owner], size, 0)
        return jnp.hstack([*parts, own])

    owner = (start >= jnp.array(edges[1:])).sum()
    rows = lax.switch(owner, [partial(whole_rows, i) for i in range(len(bands))], bands)
    factor = cholesky(lax.dynamic_slice_in_dim(rows, start, size, 1).T)
    rows = lax.dynamic_update_slice_in_dim(rows, -jnp.eye(size, dtype=rows.dtype), start, 1)
    rows = solve_without_lapack(factor, rows)
    place = jnp.arange(rows.shape[1])
    kept = lax.optimization_barrier(((place < start) | (place >= start + size)).astype(rows.dtype))
    # The barrier keeps the transpose out of the product, which would take longer with it.
    bands = [
        band * kept[i:j, None] * kept[i:]
        - matmul(lax.optimization_barrier(rows[:, i:j].T), rows[:, i:])
        for band, (i, j) in zip(bands, pairwise(edges))
    ]
    return bands, (jnp.log(diagonal(factor)).sum(), jnp.square(rows[:, edges[-1] :]).sum(0))
