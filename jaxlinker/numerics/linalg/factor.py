"""The Cholesky factor and linear systems.

A right-hand side of one dimension is a vector; any other is a stack of matrices.
"""

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy import linalg


def cholesky(a: Array, *, lower: bool = True) -> Array:
    """Factor ``a``, reading only the triangle that is returned. NaN unless positive definite."""
    if not lower:
        return cholesky(a.mT).mT
    return lax.linalg.cholesky(jnp.tril(a) + jnp.tril(a, -1).mT.conj(), symmetrize_input=False)


def solve_triangular(a: Array, b: Array, *, lower: bool, unit_diagonal: bool = False) -> Array:
    """Solve ``a @ x = b``, reading one triangle of ``a``."""
    if b.ndim == 1:
        return solve_triangular(a, b[:, None], lower=lower, unit_diagonal=unit_diagonal)[..., 0]
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, b))
    return linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit_diagonal)


def cho_solve(factor: Array, b: Array, *, lower: bool = True) -> Array:
    """Solve ``a @ x = b``, given the Cholesky factor of ``a``."""
    if b.ndim == 1:
        return cho_solve(factor, b[:, None], lower=lower)[..., 0]
    left = factor if lower else factor.mT.conj()
    return solve_triangular(left.mT.conj(), solve_triangular(left, b, lower=True), lower=False)


def solve(a: Array, b: Array) -> Array:
    """Solve ``a @ x = b`` by elimination with partial pivoting."""
    return jnp.linalg.solve(a, b)
