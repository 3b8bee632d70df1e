"""The discrete algebraic Riccati equation, for single matrices.

JAX has no QZ, so the stable subspace of the equation's pencil is found by squaring its eigenvalues
without inverting anything (Bai, Demmel and Gu, 1997), which allows a singular ``a`` or ``r``.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlinker.numerics import varying
from jaxlinker.numerics.linalg.equations import solve_discrete_lyapunov
from jaxlinker.numerics.linalg.general import solve
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import adjoint, nan_where
from jaxlinker.numerics.linalg.triangular import solve_triangular

# After this many, no eigenvalue that floating point can tell from the unit circle is left.
_MAX_SQUARINGS = 64


@jax.custom_jvp
def solve_discrete_riccati(a: Array, b: Array, q: Array, r: Array) -> Array:
    """The stabilising solution, as SciPy's ``solve_discrete_are`` gives it, or NaN if none."""
    m, n = b.shape
    if (a.shape, q.shape, r.shape) != ((m, m), (m, m), (n, n)):
        raise ValueError(f"incompatible shapes {a.shape}, {b.shape}, {q.shape} and {r.shape}")
    if m == 0:
        return q
    # The solution scales with the two costs, and the pencil is best conditioned near one.
    scale = jnp.maximum(abs(q).max(), abs(r).max(initial=0))
    scale = jnp.where(scale > 0, scale, 1)
    x = _hermitian(scale * _from_stable_subspace(*_pencil(a, b, q / scale, r / scale)))
    residual, closed_loop = _residual(x, a, b, q, r)
    # Newton's step restores the digits that a badly scaled problem loses.
    step = solve_discrete_lyapunov(adjoint(closed_loop), _hermitian(residual))
    has_step = jnp.isfinite(step).all()
    x += jnp.where(has_step, _hermitian(step), 0)
    # With no finite step the closed loop is barely stable, and a huge x would pass any residual.
    height = jnp.where(has_step, abs(x).max() + jnp.finfo(x.dtype).eps * scale, scale)
    size = height * (1 + abs(a).max() ** 2)
    error = abs(_residual(x, a, b, q, r)[0]).max()
    return nan_where(~(error <= jnp.finfo(x.dtype).eps ** (1 / 3) * size), x)


@solve_discrete_riccati.defjvp
def _jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
    (a, b, _, r), (da, db, dq, dr) = primals, tangents
    x = solve_discrete_riccati(*primals)
    gain = _gain(x, a, b, r)
    closed_loop = adjoint(a - matmul(b, gain))
    # The gain is optimal, so its own change drops out.
    change = 2 * matmul(matmul(closed_loop, x), da - matmul(db, gain)) + dq + _congruent(dr, gain)
    return x, solve_discrete_lyapunov(closed_loop, _hermitian(change))


def _hermitian(a: Array) -> Array:
    return (a + adjoint(a)) / 2


def _congruent(a: Array, basis: Array) -> Array:
    return matmul(matmul(adjoint(basis), a), basis)


def _gain(x: Array, a: Array, b: Array, r: Array) -> Array:
    return solve(r + _congruent(x, b), matmul(matmul(adjoint(b), x), a))


def _residual(x: Array, a: Array, b: Array, q: Array, r: Array) -> tuple[Array, Array]:
    """The equation's residual, and the closed loop's transition matrix."""
    gain = _gain(x, a, b, r)
    closed_loop = a - matmul(b, gain)
    return _congruent(x, closed_loop) + _congruent(r, gain) + q - x, closed_loop


def _pencil(a: Array, b: Array, q: Array, r: Array) -> tuple[Array, Array]:
    """The optimality conditions on state and costate, with the control projected out."""
    identity, zero, flat = jnp.eye(len(a), dtype=a.dtype), jnp.zeros_like(a), jnp.zeros_like(b.T)
    left = jnp.block([[a, zero], [-q, identity], [flat, flat]])
    right = jnp.block([[identity, zero], [zero, adjoint(a)], [flat, -adjoint(b)]])
    basis, _ = jnp.linalg.qr(jnp.vstack([b, flat.T, r]), mode="complete")
    projection = adjoint(basis[:, len(r) :])
    return matmul(projection, left), matmul(projection, right)


def _from_stable_subspace(left: Array, right: Array) -> Array:
    """The ``x`` for which ``[I; x]`` spans the eigenvectors inside the unit circle."""
    n = len(left)

    def square(state: tuple[Array, ...]) -> tuple[Array, ...]:
        left, right, previous, _, count = state
        basis, triangle = jnp.linalg.qr(jnp.vstack([right, -left]), mode="complete")
        rows, size = adjoint(basis[:, n:]), abs(triangle[:n])
        moving = abs(size - previous).max() > 10 * n * jnp.finfo(size.dtype).eps * size.max()
        return matmul(rows[:, :n], left), matmul(rows[:, n:], right), size, moving, count + 1

    start: tuple[Any, ...] = left, right, jnp.zeros_like(left.real), np.True_, 0
    left, *_ = varying.while_loop(
        lambda state: state[3] & (state[4] < _MAX_SQUARINGS), square, start
    )
    basis, triangle = jnp.linalg.qr(left[:, n // 2 :])
    return -solve_triangular(triangle, matmul(adjoint(basis), left[:, : n // 2]), lower=False)
