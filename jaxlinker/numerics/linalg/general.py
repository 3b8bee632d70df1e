"""General square matrices: systems, inverses and determinants, by partial pivoting."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics import subnormal, varying
from jaxlinker.numerics.cpu import small_matrices
from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import (
    check_square,
    diagonal,
    has_zero_diagonal,
    nan_where,
    promote,
    solve_stacks,
)
from jaxlinker.numerics.linalg.triangular import solve_triangular

_MAX_SIZE = 8
# The kernel carries the right-hand side through every step, so that must stay in cache.
_MAX_COLUMNS = 1024
# The derivative of a small determinant takes all its minors.
_MAX_DETERMINANT_SIZE = 5
_Pair = tuple[Array, Array]


def solve(a: Array, b: Array) -> Array:
    """Solve ``a @ x = b``; all NaN where a pivot is zero. A 1-d ``b`` is a vector."""
    return solve_stacks(_solve, *promote(a, b))


def inv(a: Array) -> Array:
    """The inverse; all NaN where a pivot is zero."""
    [a] = promote(a)
    check_square(a)
    return solve(a, jnp.eye(a.shape[-1], dtype=a.dtype))


def _solve(a: Array, b: Array) -> Array:
    a, b = varying.alike((a, b))
    fixed = lax.stop_gradient(a)
    if tunable(a, b) and a.shape[-1] <= _MAX_SIZE and b.shape[-1] <= _MAX_COLUMNS:
        return lax.custom_linear_solve(
            lambda x: matmul(a, x),
            b,
            lambda _, b: _solve_small(fixed, b),
            lambda _, b: _solve_small(fixed.mT, b),
        )
    lu, _, order = lax.linalg.lu(fixed)
    lu = nan_where(has_zero_diagonal(lu), lu)

    def forward(_: object, b: Array) -> Array:
        x = solve_triangular(lu, _take_rows(b, order), lower=True, unit_diagonal=True)
        return solve_triangular(lu, x, lower=False)

    def transposed(_: object, b: Array) -> Array:
        x = solve_triangular(lu.mT, b, lower=True)
        x = solve_triangular(lu.mT, x, lower=False, unit_diagonal=True)
        return _take_rows(x, jnp.argsort(order))

    return lax.custom_linear_solve(lambda x: matmul(a, x), b, forward, transposed)


def _take_rows(a: Array, order: Array) -> Array:
    return jnp.take_along_axis(a, order[..., None], -2, mode="promise_in_bounds")


@jax.jit
def _solve_small(a: Array, b: Array) -> Array:
    n = a.shape[-1]
    reduced, _ = small_matrices.eliminate(jnp.concatenate([a, b], -1))
    upper = reduced[..., :n]
    x = small_matrices.substitute(upper, reduced[..., n:], lower=False)
    return nan_where(has_zero_diagonal(upper), x)


def _is_small_and_real(a: Array, limit: int) -> bool:
    return tunable(a) and a.shape[-1] <= limit and not jnp.iscomplexobj(a)


def det(a: Array) -> Array:
    """The determinant. Its derivative is finite at singular matrices too."""
    [a] = promote(a)
    check_square(a)
    return _det_small(a) if _is_small_and_real(a, _MAX_DETERMINANT_SIZE) else jnp.linalg.det(a)


@jax.custom_jvp
def _det_small(a: Array) -> Array:
    upper, sign = small_matrices.eliminate(a)
    return sign * diagonal(upper).prod(-1)


@_det_small.defjvp
def _det_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    [a], [da] = primals, tangents
    n = a.shape[-1]
    if n == 1:
        return _det_small(a), da[..., 0, 0]
    before = np.arange(n - 1) < np.arange(n)[:, None]
    rows = jnp.where(
        before[:, None, :, None], a[..., None, None, :-1, :], a[..., None, None, 1:, :]
    )
    minors = jnp.where(before[:, None, :], rows[..., :-1], rows[..., 1:])
    signs = (1 - 2 * (np.indices((n, n)).sum(0) % 2)).astype(a.dtype)
    return _det_small(a), (signs * _det_small(minors) * da).sum((-2, -1))


def slogdet(a: Array) -> tuple[Array, Array]:
    """The sign of the determinant and the logarithm of its size."""
    [a] = promote(a)
    check_square(a)
    sign, size = _slogdet_small(a) if _is_small_and_real(a, _MAX_SIZE) else jnp.linalg.slogdet(a)
    return sign, size


@jax.custom_jvp
def _slogdet_small(a: Array) -> tuple[Array, Array]:
    upper, sign = small_matrices.eliminate(a)
    pivots = diagonal(upper)
    return sign * jnp.sign(pivots).prod(-1), subnormal.log(abs(pivots)).sum(-1)


@_slogdet_small.defjvp
def _slogdet_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Pair, _Pair]:
    [a], [da] = primals, tangents
    sign, size = _slogdet_small(a)
    return (sign, size), (jnp.zeros_like(sign), (inv(a).mT * da).sum((-2, -1)))
