"""Matrix products."""

from dataclasses import dataclass
from typing import Any

from jaxlinker.ops.base import Op, Tensor

__all__ = ["matmul"]


@dataclass(frozen=True)
class MatMul(Op):
    """``numpy.matmul``."""


def matmul(a: Any, b: Any) -> Tensor:
    """Return ``a @ b``."""
    return MatMul()(a, b)
