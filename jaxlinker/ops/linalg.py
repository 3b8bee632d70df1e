"""Matrix products."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op, Tensor, TensorLike, as_tensor

__all__ = ["einsum", "matmul", "outer"]


@dataclass(frozen=True)
class MatMul(Op):
    """``numpy.matmul``."""


@dataclass(frozen=True)
class Einsum(Op):
    """``numpy.einsum``."""

    subscripts: str


def einsum(subscripts: str, *operands: TensorLike) -> Tensor:
    """Return a sum of products, as `numpy.einsum` does. The order of contraction is optimised.

    Args:
        subscripts: A letter for each axis of each operand and of the result, as in `"ij,jk->ik"`.
        operands: The arrays.

    Examples:
        >>> x = jl.tensor("x", "float32", (None, 3))
        >>> jl.einsum("ni,nj->ij", x, x).static_shape
        (3, 3)
    """
    if not isinstance(subscripts, str):
        raise TypeError(f'einsum takes a string such as "ij,jk->ik" first, got {subscripts!r}')
    return Einsum(subscripts)(*operands)


def outer(a: TensorLike, b: TensorLike) -> Tensor:
    """Return the products of all pairs of elements, as a matrix.

    Args:
        a: The factor of each row. It is flattened.
        b: The factor of each column. It is flattened.

    Examples:
        >>> print(jl.function([], jl.outer([2], [1, 3]))())
        [[2 6]]
    """
    return as_tensor(a).ravel()[:, None] * as_tensor(b).ravel()


def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """Return `a @ b`, in the full precision of its dtype.

    Args:
        a: A vector, or matrices.
        b: A vector, or matrices.

    Examples:
        >>> print(jl.function([], jl.matmul([[1, 2]], [3, 4]))())
        [11]
    """
    return MatMul()(a, b)
