"""Lowerings of factorisations, systems and functions of matrices."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxlinker.dispatch.registry import Lowering, jax_funcify
from jaxlinker.dispatch.scope import read_size
from jaxlinker.numerics import linalg
from jaxlinker.numerics.linalg import factors, indefinite
from jaxlinker.numerics.linalg.functions import expm
from jaxlinker.numerics.linalg.stacks import adjoint
from jaxlinker.ops.matrices import MatrixFunction


def _holds_vectors(a: Array, b: Array) -> bool:
    """Whether PyTorch reads a right-hand side as a stack of vectors."""
    return b.ndim == 1 or b.shape == a.shape[:-1]


def _solve(a: Array, b: Array) -> Array:
    return linalg.solve(a, b[..., None])[..., 0] if _holds_vectors(a, b) else linalg.solve(a, b)


def _least_squares(a: Array, b: Array, rcond: Array, driver: str) -> list[Array]:
    """The solution of least norm, then the residuals, rank and singular values of a driver."""
    vectors, (m, n) = _holds_vectors(a, b), a.shape[-2:]
    b = b[..., None] if vectors else b
    rtol = jnp.asarray(0 if driver == "gels" else rcond, a.real.dtype)
    inverse, rank = factors.pinv(a, jnp.zeros_like(rtol), rtol)
    x = linalg.matmul(inverse, b)
    residuals = jnp.square(abs(linalg.matmul(a, x) - b)).sum(-2)
    nothing = jnp.zeros(0, rtol.dtype)
    if driver in ("gelsd", "gelss") and m > n:
        has_residuals = read_size(lambda rank: (rank == n).all().astype(int), rank)
    else:
        has_residuals = driver == "gels" and m > n
    return [
        x[..., 0] if vectors else x,
        residuals if has_residuals else nothing,
        nothing.astype(rank.dtype) if driver == "gels" else rank,
        jnp.linalg.svdvals(a) if driver in ("gelsd", "gelss") else nothing,
    ]


def _householder_product(packed: Array, scales: Array) -> Array:
    return factors.reflect(packed, scales, jnp.eye(*packed.shape[-2:], dtype=packed.dtype), False)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "adjoint": adjoint,
    "det": linalg.det,
    "slogdet": linalg.slogdet,
    "inv": linalg.inv,
    "pinv": factors.pinv,
    "expm": expm,
    "hermitian": factors.hermitian,
    "solve": _solve,
    "least_squares": _least_squares,
    "solve_triangular": lambda a, b, upper, unit: linalg.solve_triangular(
        a, b, lower=not upper, unit_diagonal=unit
    ),
    "cholesky": factors.cholesky,
    "cholesky_solve": lambda factor, b, upper: linalg.cho_solve(factor, b, lower=not upper),
    "lu_factor": factors.lu_factor,
    "lu_unpack": factors.lu_unpack,
    "lu_solve": factors.lu_solve,
    "ldl_factor": indefinite.ldl_factor,
    "ldl_solve": indefinite.ldl_solve,
    "qr": lambda a, mode: jnp.linalg.qr(a, mode),
    "reflectors": factors.reflectors,
    "reflect": factors.reflect,
    "householder_product": _householder_product,
    "svd": factors.svd,
    "svdvals": jnp.linalg.svdvals,
    "eigh": lambda a: jnp.linalg.eigh(a, symmetrize_input=False),
    "eig": factors.eig,
    "eigvals": jnp.linalg.eigvals,
}


@jax_funcify.register(MatrixFunction)
def lower_matrix_function(op: MatrixFunction) -> Lowering:
    return Lowering(lambda *inputs: _FUNCTIONS[op.name](*inputs, *op.options))
