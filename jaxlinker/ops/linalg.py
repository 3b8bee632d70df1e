"""Matrix products."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op, Tensor, TensorLike

__all__ = ["matmul"]


@dataclass(frozen=True)
class MatMul(Op):
    """``numpy.matmul``."""


def matmul(a: TensorLike, b: TensorLike) -> Tensor:
    """Return ``a @ b``."""
    return MatMul()(a, b)
