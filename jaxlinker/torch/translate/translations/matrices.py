"""Linear algebra. What eager PyTorch refuses to factor raises its LinAlgError here too."""

from typing import Any

import jax.numpy as jnp
import torch

from jaxlinker import ops
from jaxlinker.ops import Tensor
from jaxlinker.ops.torch_linalg import MatrixFunction
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import assert_that
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.translate.translations.operands import kernel, wide

aten = torch.ops.aten
_SINGULAR = "the matrix is singular"
_INDEFINITE = "the matrix is not positive-definite"


def _apply(name: str, *inputs: Any, options: tuple[Any, ...] = (), results: int = 1) -> Any:
    return MatrixFunction(name, options, results)(*inputs)


def _adjoint(a: Tensor) -> Tensor:
    return _apply("adjoint", a)


def _insist(condition: Tensor, name: str, reason: str) -> None:
    assert_that(condition, f"{name}: {reason}", torch.linalg.LinAlgError)


def _refuse_nan(a: Tensor, name: str) -> None:
    _insist(~ops.isnan(a), name, "the input matrix contained non-finite values")


@translates(aten._linalg_check_errors)
def check_status(status: Tensor, name: str, *, is_matrix: bool) -> None:
    _insist(status == 0, name, _INDEFINITE if "cholesky" in name else _SINGULAR)


@translates(aten.linalg_cholesky_ex)
def cholesky_ex(a: Tensor, *, upper: bool, check_errors: bool) -> list[Tensor]:
    factor, status = _apply("cholesky", a, options=(upper,), results=2)
    if check_errors:
        _insist(status == 0, "linalg.cholesky", _INDEFINITE)
    return [factor, status]


# Newer versions have dropped the old name.
@translates(aten.linalg_cholesky, getattr(aten, "cholesky", aten.linalg_cholesky))
def cholesky(a: Tensor, upper: bool) -> Tensor:
    factor = cholesky_ex(a, upper=upper, check_errors=False)[0]
    _insist(~ops.isnan(factor), "linalg.cholesky", _INDEFINITE)
    return factor


@translates(aten.cholesky_solve)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    return _apply("cholesky_solve", factor, b, options=(upper,))


@translates(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    identity = ops.eye(types.size(factor, -1), dtype=types.dtype(factor))
    _insist((factor != 0) | (identity == 0), "cholesky_inverse", _SINGULAR)
    return cholesky_solve(identity, factor, upper)


@translates(aten.linalg_lu_factor_ex)
def lu_factor_ex(a: Tensor, *, check_errors: bool = False) -> list[Tensor]:
    lu, pivots, status = _apply("lu_factor", a, results=3)
    if check_errors:
        _insist(status == 0, "linalg.lu_factor", _SINGULAR)
    return [lu, pivots, status]


@translates(aten.linalg_lu_factor)
def lu_factor(a: Tensor) -> list[Tensor]:
    return lu_factor_ex(a, check_errors=True)[:2]


def _check_pivots(pivots: Tensor, rows: Any) -> None:
    assert_that((pivots >= 1) & (pivots <= rows), "pivots must lie between 1 and the row count")


@translates(aten.lu_unpack)
def lu_unpack(lu: Tensor, pivots: Tensor, with_data: bool, with_pivots: bool) -> list[Tensor]:
    if with_pivots:
        _check_pivots(pivots, types.size(lu, -2))
    parts = _apply("lu_unpack", lu, pivots, results=3)
    wanted = with_pivots, with_data, with_data
    return [part if flag else ops.zeros(0) for part, flag in zip(parts, wanted)]


@translates(aten.linalg_lu)
def lu(a: Tensor) -> list[Tensor]:
    return _apply("lu_unpack", *lu_factor_ex(a)[:2], results=3)


@translates(aten.linalg_lu_solve)
def lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool, adjoint: bool) -> Tensor:
    _check_pivots(pivots, types.size(lu, -2))
    if left:
        return _apply("lu_solve", lu, pivots, b, options=(adjoint,))
    return _adjoint(_apply("lu_solve", lu, pivots, _adjoint(b), options=(not adjoint,)))


@translates(aten.linalg_ldl_factor_ex)
def ldl_factor_ex(a: Tensor, *, hermitian: bool, check_errors: bool) -> list[Tensor]:
    packed, pivots, status = _apply("ldl_factor", a, options=(hermitian,), results=3)
    if check_errors:
        _insist(status == 0, "linalg.ldl_factor", _SINGULAR)
    return [packed, pivots, status]


@translates(aten.linalg_ldl_solve)
def ldl_solve(packed: Tensor, pivots: Tensor, b: Tensor, *, hermitian: bool) -> Tensor:
    _check_pivots(abs(pivots), types.size(packed, -2))
    return _apply("ldl_solve", packed, pivots, b, options=(hermitian,))


@translates(aten._linalg_solve_ex)
def solve_ex(a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> list[Tensor]:
    factored = lu_factor_ex(kernel("stop_gradient", a))
    if check_errors:
        _insist(factored[2] == 0, "linalg.solve", _SINGULAR)
    if left:
        return [_apply("solve", a, b), *factored]
    return [_adjoint(_apply("solve", _adjoint(a), _adjoint(b))), *factored]


@translates(aten.linalg_solve)
def solve(a: Tensor, b: Tensor, *, left: bool) -> Tensor:
    return solve_ex(a, b, left=left, check_errors=True)[0]


@translates(aten.linalg_inv_ex)
def inv_ex(a: Tensor, *, check_errors: bool) -> list[Tensor]:
    status = lu_factor_ex(kernel("stop_gradient", a))[2]
    if check_errors:
        _insist(status == 0, "linalg.inv", _SINGULAR)
    return [_apply("inv", a), status]


@translates(aten.linalg_inv)
def inv(a: Tensor) -> Tensor:
    return inv_ex(a, check_errors=True)[0]


@translates(aten.linalg_solve_triangular)
def solve_triangular(a: Any, b: Any, *, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    if left:
        return _apply("solve_triangular", a, b, options=(upper, unitriangular))
    options = not upper, unitriangular
    return _adjoint(_apply("solve_triangular", _adjoint(a), _adjoint(b), options=options))


@translates(aten.triangular_solve)
def triangular_solve(b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool) -> list[Any]:
    matrix = ops.conj(_adjoint(a)) if transpose else a
    x = _apply("solve_triangular", matrix, b, options=(upper != transpose, unit))
    return [x, ops.broadcast_to(a, [ops.shape_of(x)[:-1], types.size(a, -1)])]


@translates(aten._linalg_det)
def det(a: Tensor) -> list[Tensor]:
    return [_apply("det", a), *lu_factor_ex(kernel("stop_gradient", a))[:2]]


@translates(aten._linalg_slogdet)
def slogdet(a: Tensor) -> list[Tensor]:
    return [*_apply("slogdet", a, results=2), *lu_factor_ex(kernel("stop_gradient", a))[:2]]


@translates(aten.linalg_matrix_exp)
def matrix_exp(a: Tensor) -> Tensor:
    return _apply("expm", wide(a))


@translates(aten.linalg_qr)
def qr(a: Tensor, mode: str) -> list[Tensor]:
    q, r = _apply("qr", a, options=("reduced" if mode == "r" else mode,), results=2)
    return [ops.zeros(0) if mode == "r" else q, r]


@translates(aten.geqrf)
def geqrf(a: Tensor) -> list[Tensor]:
    return _apply("reflectors", a, results=2)


@translates(aten.linalg_householder_product)
def householder_product(packed: Tensor, scales: Tensor) -> Tensor:
    return _apply("householder_product", packed, scales)


@translates(aten.ormqr)
def ormqr(packed: Tensor, scales: Tensor, b: Tensor, left: bool, transpose: bool) -> Tensor:
    if left:
        return _apply("reflect", packed, scales, b, options=(transpose,))
    return _adjoint(_apply("reflect", packed, scales, _adjoint(b), options=(not transpose,)))


@translates(aten._linalg_svd)
def svd(a: Tensor, full: bool, with_vectors: bool, *, driver: str | None) -> list[Tensor]:
    _refuse_nan(a, "linalg.svd")
    if with_vectors:
        return _apply("svd", a, options=(full,), results=3)
    return [ops.zeros(0), svdvals(a, driver=driver), ops.zeros(0)]


@translates(aten.linalg_svdvals)
def svdvals(a: Tensor, *, driver: str | None) -> Tensor:
    _refuse_nan(a, "linalg.svd")
    return _apply("svdvals", a)


@translates(aten._linalg_eigh)
def eigh(a: Tensor, triangle: str, with_vectors: bool) -> list[Tensor]:
    full = _apply("hermitian", a, options=(triangle.upper() == "L",))
    values, vectors = _apply("eigh", full, results=2)
    return [values, vectors if with_vectors else ops.zeros(0)]


def _finite(a: Tensor) -> Tensor:
    assert_that(ops.isfinite(a), "linalg.eig: the input must not contain infs or NaNs")
    return a


@translates(aten.linalg_eig)
def eig(a: Tensor) -> list[Tensor]:
    return _apply("eig", _finite(a), results=2)


@translates(aten.linalg_eigvals, aten._linalg_eigvals)
def eigvals(a: Tensor) -> Tensor:
    return _apply("eigvals", _finite(a))


@translates(aten.linalg_pinv.atol_rtol_tensor, aten.linalg_pinv.atol_rtol_float)
def pinv(a: Tensor, *, atol: Any, rtol: Any, hermitian: bool) -> Tensor:
    atol, limits = 0.0 if atol is None else atol, jnp.finfo(types.dtype(a))
    if rtol is None:
        longer = ops.maximum(types.size(a, -2), types.size(a, -1))
        rtol = ops.where(ops.greater(atol, 0), 0.0, longer * float(limits.eps))
    if not hermitian:
        _refuse_nan(a, "linalg.pinv")
    return _apply(
        "pinv",
        a,
        ops.astype(atol, limits.dtype),
        ops.astype(rtol, limits.dtype),
        options=(hermitian,),
    )
