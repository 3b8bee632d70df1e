"""Sylvester and discrete Lyapunov equations, for single matrices."""

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics import varying
from jaxlinker.numerics.linalg.general import inv, solve
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import adjoint, check_square, promote
from jaxlinker.numerics.linalg.triangular import solve_triangular

# Up to this many unknowns one dense system is faster than two Schur forms, and needs no CPU.
MAX_DENSE_UNKNOWNS = 81


def solve_sylvester(a: Array, b: Array, c: Array) -> Array:
    """Solve ``a @ x + x @ b = c``."""
    a, b, c = promote(a, b, c)
    check_square(a)
    check_square(b)
    if c.shape != (len(a), len(b)):
        raise ValueError(f"shapes of a {a.shape}, b {b.shape} and c {c.shape} are incompatible")
    if c.size == 0:
        return c
    if c.size <= MAX_DENSE_UNKNOWNS:
        rows, columns = (jnp.eye(size, dtype=c.dtype) for size in c.shape)
        return solve(jnp.kron(a, columns) + jnp.kron(rows, b.T), c.ravel()).reshape(c.shape)
    a, b, c = varying.alike((a, b, c))
    left, right = _complex_schur(a), _complex_schur(b)
    return lax.custom_linear_solve(
        lambda x: matmul(a, x) + matmul(x, b),
        c,
        lambda _, c: _bartels_stewart(left, right, c),
        lambda _, c: _bartels_stewart(right, left, c.T).T,
    )


def _complex_schur(a: Array) -> tuple[Array, Array]:
    form, basis = lax.linalg.schur(lax.stop_gradient(a).astype(jnp.result_type(a, 1j)))
    return form, basis


def _bartels_stewart(left: tuple[Array, Array], right: tuple[Array, Array], c: Array) -> Array:
    (r, u), (s, v) = left, right
    f = matmul(matmul(adjoint(u), c), v)
    identity = jnp.eye(len(r), dtype=r.dtype)

    def solve_column(k: Array, y: Array) -> Array:
        rest = f[:, k] - matmul(y, s[:, k])
        column = solve_triangular(r + s[k, k] * identity, rest, lower=False)
        return lax.dynamic_update_index_in_dim(y, column, k, 1)

    y = varying.fori_loop(0, len(s), solve_column, jnp.zeros_like(f))
    x = matmul(matmul(u, y), adjoint(v))
    return x if jnp.iscomplexobj(c) else x.real


def solve_discrete_lyapunov(a: Array, q: Array) -> Array:
    """Solve ``x = a @ x @ adjoint(a) + q`` for a stable ``a``, by its Cayley transform."""
    identity = jnp.eye(len(a), dtype=a.dtype)
    inverse = inv(identity + a)
    cayley = 2 * inverse - identity
    right_side = 2 * matmul(matmul(inverse, q), adjoint(inverse))
    return solve_sylvester(cayley, adjoint(cayley), right_side)
