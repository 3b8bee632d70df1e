"""Linear systems and inverses. If singular, a system gives NaN and an inverse raises."""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.linalg import LinAlgError
from pytensor.graph.basic import Apply, Variable
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.inverse import MatrixInverse, TensorInv
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.lstsq import TensorSolve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.linalg.solvers.tridiagonal import LUFactorTridiagonal, SolveLUFactorTridiagonal

from jaxlinker.dispatch import jax_funcify, require
from jaxlinker.numerics import linalg
from jaxlinker.numerics.linalg import tridiagonal
from jaxlinker.numerics.linalg.stacks import has_zero_diagonal, mirror, nan_where, solve_stacks
from jaxlinker.pytensor.dispatch.linalg.inputs import floats, require_square


def _solve_tridiagonal(a: Array, b: Array) -> Array:
    factors = tridiagonal.factor(*(jnp.diagonal(a, offset) for offset in (-1, 0, 1)))
    return nan_where((factors.main == 0).any(), tridiagonal.solve(factors, b))


@jax_funcify.register(Solve)
def lower_solve(op: Solve) -> Callable[..., Array]:
    def solve(a: Array, b: Array) -> Array:
        a, b = floats(a, b)
        require_square(a, ValueError)
        if op.assume_a == "tridiagonal":
            return solve_stacks(_solve_tridiagonal, a, b)
        # SciPy divides by a single entry whatever its sign.
        if op.assume_a == "pos" and a.shape[0] > 1:
            return linalg.cho_solve(linalg.cholesky(a, lower=op.lower), b, lower=op.lower)
        if op.assume_a in ("sym", "her"):
            a = mirror(a, lower=op.lower, conjugate=op.assume_a == "her")
        return linalg.solve(a, b)

    return solve


def _is_cholesky_factor(variable: Variable) -> bool:
    op = None if variable.owner is None else variable.owner.op
    return isinstance(getattr(op, "core_op", op), Cholesky)


@jax_funcify.register(SolveTriangular)
def lower_solve_triangular(op: SolveTriangular, node: Apply) -> Callable[..., Array]:
    may_be_singular = not (op.unit_diagonal or _is_cholesky_factor(node.inputs[0]))

    def solve_triangular(a: Array, b: Array) -> Array:
        a, b = floats(a, b)
        require_square(a, ValueError)
        if may_be_singular:
            a = nan_where(has_zero_diagonal(a), a)
        return linalg.solve_triangular(a, b, lower=op.lower, unit_diagonal=op.unit_diagonal)

    return solve_triangular


@jax_funcify.register(CholeskySolve)
def lower_cholesky_solve(op: CholeskySolve) -> Callable[..., Array]:
    return lambda factor, b: linalg.cho_solve(*floats(factor, b), lower=op.lower)


@jax_funcify.register(LUFactorTridiagonal)
def lower_lu_factor_tridiagonal(op: LUFactorTridiagonal) -> Callable[..., tridiagonal.Factors]:
    return lambda *diagonals: tridiagonal.factor(*floats(*diagonals))


@jax_funcify.register(SolveLUFactorTridiagonal)
def lower_solve_lu_factor_tridiagonal(op: SolveLUFactorTridiagonal) -> Callable[..., Array]:
    def solve(*inputs: Array) -> Array:
        *bands, pivots, b = inputs
        multipliers, main, first, second, b = floats(*bands, b)
        factors = tridiagonal.Factors(multipliers, main, first, second, pivots)
        return tridiagonal.solve(factors, b, transposed=op.transposed)

    return solve


def _solve_or_raise(a: Array, b: Array) -> Array:
    require_square(a)
    a, b = floats(a, b)
    x = linalg.solve(a, b)
    if x.size:
        has_bad_input = ~(jnp.isfinite(a).all() & jnp.isfinite(b).all())
        require(has_bad_input | ~jnp.isnan(x).all(), LinAlgError, "Singular matrix")
    return x


def _inverse(a: Array) -> Array:
    return _solve_or_raise(a, jnp.eye(a.shape[0], dtype=a.dtype))


jax_funcify.register(MatrixInverse, lambda op: _inverse)


@jax_funcify.register(TensorInv)
def lower_tensor_inv(op: TensorInv) -> Callable[..., Array]:
    def tensorinv(a: Array) -> Array:
        if op.ind <= 0:
            raise ValueError(f"ind must be positive, got {op.ind}")
        rows, columns = a.shape[: op.ind], a.shape[op.ind :]
        return _inverse(a.reshape(math.prod(rows), math.prod(columns))).reshape(columns + rows)

    return tensorinv


@jax_funcify.register(TensorSolve)
def lower_tensor_solve(op: TensorSolve) -> Callable[..., Array]:
    def tensorsolve(a: Array, b: Array) -> Array:
        axes = () if op.axes is None else tuple(op.axes)
        a = jnp.moveaxis(a, axes, tuple(np.arange(-len(axes), 0)))
        shape = a.shape[b.ndim - a.ndim :]
        n = math.prod(shape)
        if a.size != n * n:
            raise LinAlgError(f"shapes {a.shape} and {b.shape} do not make a square system")
        return _solve_or_raise(a.reshape(n, n), b.ravel()).reshape(shape)

    return tensorsolve
