"""The LDL factorisation of symmetric or Hermitian matrices (Bunch and Kaufman, 1977).

The form is LAPACK's: one lower triangle holds L and the blocks of D, and pivots count from one and
are negative for both rows of a block of two. Matrices get a spare row and column here, so that a
block of one can be handled as a block of two whose second half does nothing.
"""

import math
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics import varying
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import mirror

# The ratio that makes the growth of entries least.
_ALPHA = (1 + math.sqrt(17)) / 8


def _transposed(a: Array, hermitian: bool) -> Array:
    return a.T.conj() if hermitian else a.T


def _swapped(n: int, i: Array, j: Array) -> Array:
    order = jnp.arange(n)
    return jnp.where(order == i, j, jnp.where(order == j, i, order))


def _block(a: Array, k: Array, width: Array, hermitian: bool) -> tuple[Array, Array]:
    """The inverse of the block of D at `k`, and the columns below that block."""
    used = jnp.arange(2) < width
    columns = jnp.where(used, lax.dynamic_slice_in_dim(a, k, 2, 1), 0)
    block = mirror(lax.dynamic_slice_in_dim(columns, k, 2), lower=True, conjugate=hermitian)
    (p, q), (r, s) = jnp.where(used & used[:, None], block, jnp.eye(2, dtype=a.dtype))
    inverse = jnp.array([[s, -q], [-r, p]]) / (p * s - q * r)
    return inverse, jnp.where(jnp.arange(len(a))[:, None] >= k + width, columns, 0)


def _choose_pivot(a: Array, k: Array) -> tuple[Array, Array]:
    """The row to bring forward, and the width of the block."""
    sizes, order = abs(a.real) + abs(a.imag), jnp.arange(len(a))
    column = jnp.where(order > k, sizes[:, k], 0)
    row, largest = column.argmax(), column.max()
    across = jnp.where((order >= k) & (order != row), sizes[row], 0).max()
    small = (sizes[k, k] < _ALPHA * largest) & (sizes[k, k] < _ALPHA * largest * (largest / across))
    return jnp.where(small, row, k), 1 + (small & (sizes[row, row] < _ALPHA * across))


def _factor(a: Array, hermitian: bool) -> tuple[Array, Array, Array]:
    n, order = len(a), jnp.arange(len(a) + 1)

    def eliminate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, a, pivots, status = state
        row, width = _choose_pivot(a, k)
        swap = _swapped(n + 1, k + width - 1, row)
        a = jnp.where(order >= k, a[swap][:, swap], a)
        inverse, below = _block(a, k, width, hermitian)
        singular = (width == 1) & ~(abs(a[k, k]) > 0)
        factor = jnp.where(singular, 0, matmul(below, inverse))
        here = (order >= k) & (order < k + width)
        rest = a - matmul(factor, _transposed(below, hermitian))
        a = jnp.where(here & (order[:, None] >= k + width), factor[:, (order > k) * 1], rest)
        pivots = jnp.where(here, (row + 1) * (3 - 2 * width), pivots)
        return k + width, a, pivots, jnp.where(singular & (status == 0), k + 1, status)

    zero = jnp.zeros_like(order[0])
    padded = jnp.pad(mirror(a, lower=True, conjugate=hermitian), (0, 1))
    start: tuple[Array, ...] = zero, padded, jnp.zeros_like(order), zero
    _, a, pivots, status = varying.while_loop(lambda s: s[0] < n, eliminate, start) if n else start
    return jnp.tril(a[:n, :n]), pivots[:n].astype(np.int32), status.astype(np.int32)


def ldl_factor(a: Array, hermitian: bool) -> tuple[Array, Array, Array]:
    """The packed factors, the pivots, and the index of the first zero in D, if there is one."""
    factor = partial(_factor, hermitian=hermitian)
    return jnp.vectorize(factor, signature="(n,n)->(n,n),(n),()")(lax.stop_gradient(a))


def _solve(packed: Array, pivots: Array, b: Array, hermitian: bool) -> Array:
    n, packed, pivots = len(b), jnp.pad(packed, (0, 1)), pivots.astype(int)

    def forward(state: tuple[Array, Array]) -> tuple[Array, Array]:
        k, x = state
        width = 1 + (pivots[k] < 0)
        inverse, below = _block(packed, k, width, hermitian)
        x = x[_swapped(n + 1, k + width - 1, abs(pivots[k]) - 1)]
        x = x - matmul(below, lax.dynamic_slice_in_dim(x, k, 2))
        scaled = matmul(inverse, lax.dynamic_slice_in_dim(x, k, 2))
        return k + width, lax.dynamic_update_slice_in_dim(x, scaled, k, 0)

    def backward(state: tuple[Array, Array]) -> tuple[Array, Array]:
        end, x = state
        k = end - 1 - (pivots[end - 1] < 0)
        below = _block(packed, k, end - k, hermitian)[1]
        x = x.at[k + jnp.arange(2)].add(-matmul(_transposed(below, hermitian), x))
        return k, x[_swapped(n + 1, end - 1, abs(pivots[k]) - 1)]

    start = jnp.zeros((), int), jnp.pad(b, [(0, 1), (0, 0)])
    middle = varying.while_loop(lambda state: state[0] < n, forward, start)
    return varying.while_loop(lambda state: state[0] > 0, backward, middle)[1][:n]


def ldl_solve(packed: Array, pivots: Array, b: Array, hermitian: bool) -> Array:
    """Solve the system of a factored matrix."""
    solve = partial(_solve, hermitian=hermitian) if b.shape[-2] else lambda *inputs: inputs[-1]
    return jnp.vectorize(solve, signature="(n,n),(n),(n,k)->(n,k)")(packed, pivots, b)
