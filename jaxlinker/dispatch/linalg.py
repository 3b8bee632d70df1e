"""Lowerings of matrix products."""

import jax

from jaxlinker.lowering import masked
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.numerics import linalg
from jaxlinker.ops.linalg import MatMul


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """``numpy.matmul``, with its error for shapes that do not fit."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} are not aligned")
    return linalg.matmul(a, b)


@jax_funcify.register(MatMul)
def lower_matmul(op: MatMul) -> Lowering:
    return Lowering(matmul, masked=masked.product(matmul))
