"""Linear algebra on symbolic tensors, as in `numpy.linalg`.

The last two axes of an argument are its matrices, and the others broadcast. A call raises
`numpy.linalg.LinAlgError` where NumPy does, as for a singular matrix.
"""

from typing import Any, NamedTuple

from jaxlinker.ops.arrays import ArrayFunction, applied
from jaxlinker.ops.base import Tensor, TensorLike
from jaxlinker.ops.shape import Axes, as_axes

__all__ = [
    "cholesky", "det", "eig", "eigh", "eigvals", "eigvalsh", "inv", "norm", "pinv", "qr", "slogdet",
    "solve", "svd", "svdvals",
]  # fmt: skip


class EigResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QRResult(NamedTuple):
    Q: Tensor
    R: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


def _several(name: str, count: int, a: TensorLike, **options: object) -> list[Tensor]:
    return ArrayFunction(name, tuple(options.items()), count)(a)


def _is_lower(triangle: str) -> bool:
    if triangle.upper() not in ("L", "U"):
        raise ValueError(f'UPLO must be "L" or "U", got {triangle!r}')
    return triangle.upper() == "L"


def solve(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the `x` for which `a @ x` is `b`.

    Args:
        a: Square matrices that are not singular.
        b: One vector, or matrices.

    Examples:
        >>> print(jl.function([], jl.linalg.solve([[2, 0], [0, 4]], [1, 1]))())
        [0.5  0.25]
    """
    return applied("solve", a, b)


def inv(a: TensorLike) -> Tensor:
    """Return the inverses.

    Args:
        a: Square matrices that are not singular.

    Examples:
        >>> print(jl.function([], jl.linalg.inv([[4]]))())
        [[0.25]]
    """
    return applied("inv", a)


def pinv(a: TensorLike, rcond: TensorLike | None = None) -> Tensor:
    """Return the pseudoinverses.

    Args:
        a: Matrices of any shape.
        rcond: Singular values up to this share of the largest count as zero. None is 1e-15.

    Examples:
        >>> print(jl.function([], jl.linalg.pinv([[2], [0]]))())
        [[0.5 0. ]]
    """
    return applied("pinv", a, 1e-15 if rcond is None else rcond)


def det(a: TensorLike) -> Tensor:
    """Return the determinants.

    Args:
        a: Square matrices.

    Examples:
        >>> print(jl.function([], jl.linalg.det([[2, 1], [0, 4]]))())
        8.0
    """
    return applied("det", a)


def slogdet(a: TensorLike) -> SlogdetResult:
    """Return `sign` and `logabsdet`: each determinant's sign, and the logarithm of its size.

    Args:
        a: Square matrices.

    Examples:
        >>> print(*jl.function([], jl.linalg.slogdet([[0, 1], [1, 0]]))())
        -1.0 0.0
    """
    return SlogdetResult(*_several("slogdet", 2, a))


def cholesky(a: TensorLike, *, upper: bool = False) -> Tensor:
    """Return the triangular Cholesky factors.

    Args:
        a: Positive definite matrices. Only the returned triangle is read, and has a gradient.
        upper: Whether to return the upper triangle.

    Examples:
        >>> print(jl.function([], jl.linalg.cholesky([[4, 2], [2, 2]]))())
        [[2. 0.]
         [1. 1.]]
    """
    return applied("cholesky", a, upper=bool(upper))


def eigh(a: TensorLike, UPLO: str = "L") -> EigResult:
    """Return `eigenvalues`, in rising order, and `eigenvectors`, as columns.

    Args:
        a: Symmetric or Hermitian matrices.
        UPLO: The triangle that is read, and has a gradient: "L" or "U".

    Examples:
        >>> print(jl.function([], jl.linalg.eigh([[3, 0], [0, 1]]))().eigenvalues)
        [1. 3.]
    """
    return EigResult(*_several("eigh", 2, a, lower=_is_lower(UPLO)))


def eigvalsh(a: TensorLike, UPLO: str = "L") -> Tensor:
    """Return the eigenvalues of `eigh` alone.

    Args:
        a: Symmetric or Hermitian matrices.
        UPLO: The triangle that is read, and has a gradient: "L" or "U".

    Examples:
        >>> print(jl.function([], jl.linalg.eigvalsh([[3, 0], [0, 1]]))())
        [1. 3.]
    """
    return applied("eigvalsh", a, lower=_is_lower(UPLO))


def eig(a: TensorLike) -> EigResult:
    """Return `eigenvalues` and `eigenvectors`, as columns. Both are always complex.

    Args:
        a: Square matrices.

    Examples:
        >>> print(jl.function([], jl.linalg.eig([[0, -1], [1, 0]]))().eigenvalues)
        [0.+1.j 0.-1.j]
    """
    return EigResult(*_several("eig", 2, a))


def eigvals(a: TensorLike) -> Tensor:
    """Return the eigenvalues of `eig` alone.

    Args:
        a: Square matrices.

    Examples:
        >>> print(jl.function([], jl.linalg.eigvals([[2]]))())
        [2.+0.j]
    """
    return applied("eigvals", a)


def svd(a: TensorLike, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    """Return the singular value decomposition: `U`, `S` and `Vh`.

    Args:
        a: Matrices of any shape.
        full_matrices: Whether `U` and `Vh` are square. If so, only a square `a` has a gradient.
        compute_uv: If false, return `S` alone.

    Examples:
        >>> u, s, vh = jl.linalg.svd(jl.tensor("a", "float64", (5, 3)), full_matrices=False)
        >>> u.static_shape, s.static_shape, vh.static_shape
        ((5, 3), (3,), (3, 3))
    """
    if not compute_uv:
        return svdvals(a)
    return SVDResult(*_several("svd", 3, a, full_matrices=bool(full_matrices)))


def svdvals(a: TensorLike) -> Tensor:
    """Return the singular values, in falling order.

    Args:
        a: Matrices of any shape.

    Examples:
        >>> print(jl.function([], jl.linalg.svdvals([[3, 4]]))())
        [5.]
    """
    return applied("svdvals", a)


def qr(a: TensorLike, mode: str = "reduced") -> Any:
    """Return `Q`, with orthonormal columns, and the upper triangle `R`.

    Args:
        a: Matrices of any shape.
        mode: "reduced", "complete" for a square `Q`, or "r" for `R` alone.

    Examples:
        >>> q, r = jl.linalg.qr(jl.tensor("a", "float64", (5, 3)))
        >>> q.static_shape, r.static_shape
        ((5, 3), (3, 3))
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f'mode must be "reduced", "complete" or "r", got {mode!r}')
    return (
        applied("qr", a, mode=mode) if mode == "r" else QRResult(*_several("qr", 2, a, mode=mode))
    )


def norm(
    x: TensorLike, ord: float | str | None = None, axis: Axes | None = None, keepdims: bool = False
) -> Tensor:
    """Return norms of vectors or of matrices.

    Args:
        x: The array to measure.
        ord: The order, as in NumPy. None is the root of the sum of squares.
        axis: One axis for vectors, two for matrices, or None for the whole array.
        keepdims: Whether those axes stay, with length one.

    Examples:
        >>> print(jl.function([], jl.linalg.norm([3, 4]))())
        5.0
    """
    axes = None if axis is None else as_axes(axis)
    return applied("norm", x, ord=ord, axis=axes, keepdims=bool(keepdims))
