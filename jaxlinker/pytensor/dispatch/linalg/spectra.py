"""Eigenvalues, singular values and the Schur form.

JAX has neither QZ nor a way to reorder a Schur form, so those run as Python code.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.linalg import LinAlgError
from pytensor.graph.basic import Apply
from pytensor.tensor.linalg.decomposition.eigen import Eig, Eigh, Eigvalsh
from pytensor.tensor.linalg.decomposition.schur import Schur
from pytensor.tensor.linalg.decomposition.svd import SVD
from pytensor.tensor.linalg.inverse import MatrixPinv
from pytensor.tensor.linalg.solvers.lstsq import Lstsq

from jaxlinker.dispatch import jax_funcify, read_size, require
from jaxlinker.lowering.masked import Masked
from jaxlinker.lowering.scope import current_step
from jaxlinker.lowering.values import cast
from jaxlinker.numerics import linalg
from jaxlinker.numerics.linalg.stacks import adjoint, mirror, nan_where
from jaxlinker.pytensor.dispatch.linalg.inputs import (
    doubles,
    floats,
    has_schur,
    require_finite,
    require_square,
)


def _only_finite(a: Array) -> tuple[Array, Array]:
    """Return `a`, or zeros if it is not finite, since LAPACK might hang; and whether it is."""
    finite = jnp.isfinite(a).all()
    return jnp.where(finite, a, 0), finite


@jax_funcify.register(Eig)
def lower_eig(op: Eig) -> Callable[[Array], tuple[Array, Array]]:
    def eig(a: Array) -> tuple[Array, Array]:
        require_square(a)
        require_finite(a, LinAlgError)
        values, vectors = jnp.linalg.eig(*floats(a))
        return values, vectors

    return eig


def _eigh(lower: bool, *matrices: Array) -> tuple[Array, Array]:
    matrices = tuple(floats(*matrices))
    for matrix in matrices:
        require_square(matrix, ValueError)
        require_finite(matrix)
    a, *b = (mirror(matrix, lower=lower) for matrix in matrices)
    if b:
        factor = linalg.cholesky(*b)
        require(~jnp.isnan(factor), LinAlgError, "the matrix b is not positive definite")
        a = linalg.solve_triangular(factor, a, lower=True)
        a = linalg.solve_triangular(factor, adjoint(a), lower=True)
    vectors, values = lax.linalg.eigh(a, lower=lower, symmetrize_input=False)
    if b:
        vectors = linalg.solve_triangular(adjoint(factor), vectors, lower=False)
    return values, vectors


@jax_funcify.register(Eigh)
def lower_eigh(op: Eigh) -> Callable[..., tuple[Array, Array]]:
    return lambda *matrices: _eigh(op.lower, *matrices)


@jax_funcify.register(Eigvalsh)
def lower_eigvalsh(op: Eigvalsh) -> Callable[..., Array]:
    return lambda *matrices: _eigh(op.lower, *matrices)[0]


def _for_svd(a: Array) -> tuple[Array, Array]:
    """Return a finite `a`, and a factor for the results: NaN if `a` had infinities, else 1."""
    require(~jnp.isnan(a), LinAlgError, "SVD did not converge: the matrix holds NaN")
    a, finite = _only_finite(a)
    return a, jnp.where(finite, 1, np.nan).astype(a.real.dtype)


@jax_funcify.register(SVD)
def lower_svd(op: SVD) -> Callable[[Array], Array | list[Array]]:
    def svd(a: Array) -> Array | list[Array]:
        a, one_or_nan = _for_svd(*floats(a))
        if not op.compute_uv:
            return one_or_nan * jnp.linalg.svdvals(a)
        return [one_or_nan * x for x in jnp.linalg.svd(a, full_matrices=op.full_matrices)]

    return svd


@jax_funcify.register(MatrixPinv)
def lower_pinv(op: MatrixPinv) -> Callable[[Array], Array]:
    def pinv(a: Array) -> Array:
        [a] = doubles(a)
        if op.hermitian:
            require_square(a)
            a = mirror(a, lower=True)
        a, one_or_nan = _for_svd(a)
        # NumPy's cutoff of 1e-15, scaled up where 64 bits are off.
        cutoff = 1e-15 * float(jnp.finfo(a.dtype).eps / np.finfo(np.float64).eps)
        return one_or_nan * jnp.linalg.pinv(a, rtol=cutoff, hermitian=op.hermitian)

    return pinv


@jax_funcify.register(Lstsq)
def lower_lstsq(op: Lstsq) -> Callable[..., tuple[Array | Masked, ...]]:
    def lstsq(a: Array, b: Array, rcond: Array) -> tuple[Array | Masked, ...]:
        if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
            raise LinAlgError(f"incompatible dimensions for lstsq: {a.shape} and {b.shape}")
        a, b = doubles(a, b)
        require_finite(a, LinAlgError)
        u, s, vh = jnp.linalg.svd(_only_finite(a)[0], full_matrices=False)
        in_range = (rcond > 0) & (rcond < 1)
        rcond = jnp.where(in_range, cast(rcond, s.dtype), jnp.finfo(s.dtype).epsneg)
        kept = s > rcond * s[:1]
        scaled = adjoint(vh) * (kept / jnp.where(kept, s, 1))
        x = linalg.matmul(scaled, linalg.matmul(adjoint(u), b))
        errors = jnp.atleast_1d(jnp.square(abs(b - linalg.matmul(a, x))).sum(0))
        return x, _residuals(errors, kept.all(), len(a) > a.shape[1]), kept.sum(), s

    return lstsq


def _residuals(errors: Array, full_rank: Array, tall: bool) -> Array | Masked:
    """NumPy returns residuals only for a tall matrix of full rank, so their size varies."""
    if not (tall and errors.size):
        return errors[:0]
    if current_step().may_mask:
        return Masked(errors, jnp.broadcast_to(full_rank, errors.shape), 0)
    return errors[: read_size(lambda full: full * errors.size, full_rank)]


@jax_funcify.register(Schur)
def lower_schur(op: Schur, node: Apply) -> Callable[[Array], list[Array]]:
    if op.sort is not None or not has_schur():
        return NotImplemented

    def schur(a: Array) -> list[Array]:
        require_square(a, ValueError)
        a, finite = _only_finite(cast(a, node.outputs[0].type.dtype))
        return [nan_where(~finite, x) for x in lax.linalg.schur(a)] if a.size else [a, a]

    return schur
