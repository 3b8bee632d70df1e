"""Lowerings of matrix products."""

import jax
import jax.numpy as jnp

from jaxlinker.lowering import masked
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.numerics import linalg
from jaxlinker.ops.linalg import Einsum, MatMul


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """``numpy.matmul``, with its error for shapes that do not fit."""
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[max(b.ndim - 2, 0)]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} are not aligned")
    return linalg.matmul(a, b)


@jax_funcify.register(MatMul)
def lower_matmul(op: MatMul) -> Lowering:
    return Lowering(matmul, masked=masked.product(matmul))


@jax_funcify.register(Einsum)
def lower_einsum(op: Einsum) -> Lowering:
    def einsum(*operands: jax.Array) -> jax.Array:
        dtype = jnp.result_type(*operands)
        terms, arrow, result = op.subscripts.partition("->")
        for term, x in zip(terms.split(",") if arrow and "..." not in result else (), operands):
            if "..." in term and x.ndim > sum(map(str.isalpha, term)):  # JAX would sum over them.
                raise ValueError(f"einsum: the result of {op.subscripts!r} has no axes for '...'")
        try:
            precision = "default" if dtype == "float64" else "highest"
            return jnp.einsum(op.subscripts, *operands, precision=precision)
        except (TypeError, AssertionError) as error:
            shapes = [x.shape for x in operands]
            raise ValueError(f"einsum: the shapes {shapes} do not fit {op.subscripts!r}") from error

    return Lowering(einsum)
