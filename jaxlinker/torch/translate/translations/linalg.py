"""Linear algebra and Fourier transforms. A failed factorisation raises eager's LinAlgError."""

from typing import Any

import jax.numpy as jnp
import torch

from jaxlinker import ops
from jaxlinker.ops import Tensor
from jaxlinker.ops.fourier import Fourier
from jaxlinker.ops.torch_linalg import MatrixFunction
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import assert_that
from jaxlinker.torch.translate.operands import torch_fn, wide
from jaxlinker.torch.translate.registry import Integer, Real, aten, translates

_SINGULAR = "the matrix is singular"
_INDEFINITE = "the matrix is not positive-definite"
_adjoint = MatrixFunction("adjoint")


def _apply(
    name: str, *inputs: Tensor, options: tuple[bool | str, ...] = (), results: int = 1
) -> Any:
    return MatrixFunction(name, options, results)(*inputs)


def _require(condition: Tensor, name: str, reason: str) -> None:
    assert_that(condition, f"{name}: {reason}", torch.linalg.LinAlgError)


def _refuse_nan(a: Tensor, name: str) -> None:
    _require(~ops.isnan(a), name, "the input matrix contained non-finite values")


@translates(aten._linalg_check_errors)
def check_status(status: Tensor, name: str, *, is_matrix: bool) -> None:
    _require(status == 0, name, _INDEFINITE if "cholesky" in name else _SINGULAR)


@translates(aten.linalg_cholesky_ex)
def cholesky_ex(a: Tensor, *, upper: bool, check_errors: bool) -> list[Tensor]:
    factor, status = _apply("cholesky", a, options=(upper,), results=2)
    if check_errors:
        _require(status == 0, "linalg.cholesky", _INDEFINITE)
    return [factor, status]


# Newer versions have dropped the old name.
@translates(aten.linalg_cholesky, getattr(aten, "cholesky", aten.linalg_cholesky))
def cholesky(a: Tensor, upper: bool) -> Tensor:
    factor = cholesky_ex(a, upper=upper, check_errors=False)[0]
    _require(~ops.isnan(factor), "linalg.cholesky", _INDEFINITE)
    return factor


@translates(aten.cholesky_solve)
def cholesky_solve(b: Tensor, factor: Tensor, upper: bool) -> Tensor:
    return _apply("cholesky_solve", factor, b, options=(upper,))


@translates(aten.cholesky_inverse)
def cholesky_inverse(factor: Tensor, upper: bool) -> Tensor:
    identity = ops.eye(types.size(factor, -1), dtype=types.dtype(factor))
    _require((factor != 0) | (identity == 0), "cholesky_inverse", _SINGULAR)
    return cholesky_solve(identity, factor, upper)


@translates(aten.linalg_lu_factor_ex)
def lu_factor_ex(a: Tensor, *, check_errors: bool = False) -> list[Tensor]:
    lu, pivots, status = _apply("lu_factor", a, results=3)
    if check_errors:
        _require(status == 0, "linalg.lu_factor", _SINGULAR)
    return [lu, pivots, status]


@translates(aten.linalg_lu_factor)
def lu_factor(a: Tensor) -> list[Tensor]:
    return lu_factor_ex(a, check_errors=True)[:2]


def _constant_lu(a: Tensor) -> list[Tensor]:
    """Return the LU factors that some operators also return. They have no gradient in PyTorch."""
    return lu_factor_ex(torch_fn("stop_gradient", a))


def _check_pivots(pivots: Tensor, rows: Integer) -> None:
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
        _require(status == 0, "linalg.ldl_factor", _SINGULAR)
    return [packed, pivots, status]


@translates(aten.linalg_ldl_solve)
def ldl_solve(packed: Tensor, pivots: Tensor, b: Tensor, *, hermitian: bool) -> Tensor:
    _check_pivots(abs(pivots), types.size(packed, -2))
    return _apply("ldl_solve", packed, pivots, b, options=(hermitian,))


@translates(aten._linalg_solve_ex)
def solve_ex(a: Tensor, b: Tensor, *, left: bool, check_errors: bool) -> list[Tensor]:
    factored = _constant_lu(a)
    if check_errors:
        _require(factored[2] == 0, "linalg.solve", _SINGULAR)
    if left:
        return [_apply("solve", a, b), *factored]
    return [_adjoint(_apply("solve", _adjoint(a), _adjoint(b))), *factored]


@translates(aten.linalg_solve)
def solve(a: Tensor, b: Tensor, *, left: bool) -> Tensor:
    return solve_ex(a, b, left=left, check_errors=True)[0]


@translates(aten.linalg_inv_ex)
def inv_ex(a: Tensor, *, check_errors: bool) -> list[Tensor]:
    status = _constant_lu(a)[2]
    if check_errors:
        _require(status == 0, "linalg.inv", _SINGULAR)
    return [_apply("inv", a), status]


@translates(aten.linalg_inv)
def inv(a: Tensor) -> Tensor:
    return inv_ex(a, check_errors=True)[0]


@translates(aten.linalg_solve_triangular)
def solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    if left:
        return _apply("solve_triangular", a, b, options=(upper, unitriangular))
    options = not upper, unitriangular
    return _adjoint(_apply("solve_triangular", _adjoint(a), _adjoint(b), options=options))


@translates(aten.triangular_solve)
def triangular_solve(
    b: Tensor, a: Tensor, upper: bool, transpose: bool, unit: bool
) -> list[Tensor]:
    matrix = ops.conj(_adjoint(a)) if transpose else a
    x = _apply("solve_triangular", matrix, b, options=(upper != transpose, unit))
    return [x, ops.broadcast_to(a, [ops.shape_of(x)[:-1], types.size(a, -1)])]


@translates(aten._linalg_det)
def det(a: Tensor) -> list[Tensor]:
    return [_apply("det", a), *_constant_lu(a)[:2]]


@translates(aten._linalg_slogdet)
def slogdet(a: Tensor) -> list[Tensor]:
    return [*_apply("slogdet", a, results=2), *_constant_lu(a)[:2]]


@translates(aten.linalg_matrix_exp)
def matrix_exp(a: Tensor) -> Tensor:
    return _apply("expm", wide(a))


@translates(aten.linalg_qr)
def qr(a: Tensor, mode: str) -> list[Tensor]:
    q, r = _apply("qr", a, options=("reduced" if mode == "r" else mode,), results=2)
    return [ops.zeros(0) if mode == "r" else q, r]


translates(aten.geqrf)(MatrixFunction("reflectors", results=2))
translates(aten.linalg_householder_product)(MatrixFunction("householder_product"))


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
def pinv(a: Tensor, *, atol: Real | None, rtol: Real | None, hermitian: bool) -> Tensor:
    atol = 0.0 if atol is None else atol
    limits = jnp.finfo(types.dtype(a))
    if rtol is None:
        longer = ops.maximum(types.size(a, -2), types.size(a, -1))
        rtol = ops.where(ops.greater(atol, 0), 0.0, longer * float(limits.eps))
    if not hermitian:
        _refuse_nan(a, "linalg.pinv")
    tolerances = ops.astype(atol, limits.dtype), ops.astype(rtol, limits.dtype)
    return _apply("pinv", a, *tolerances, options=(hermitian,))


def _transform(kind: str, dims: list[int], normalization: int) -> Fourier:
    """ATen's 0, 1 and 2 divide by 1, sqrt(n) and n. NumPy names the direction divided by n."""
    norms = ["backward", "ortho", "forward"]
    return Fourier(kind, tuple(dims), (norms[::-1] if kind[0] == "i" else norms)[normalization])


@translates(aten._fft_c2c)
def complex_to_complex(x: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    return _transform("fft" if forward else "ifft", dims, normalization)(x)


@translates(aten._fft_r2c)
def real_to_complex(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    return _transform("rfft" if onesided else "fft", dims, normalization)(x)


@translates(aten._fft_c2r)
def complex_to_real(x: Tensor, dims: list[int], normalization: int, length: Integer) -> Tensor:
    return _transform("irfft", dims, normalization)(x, length)
