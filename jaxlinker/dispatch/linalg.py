"""Lowerings of matrix products."""

from itertools import combinations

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
        for term, x in zip(terms.replace(" ", "").split(","), operands):
            before, dots, after = term.partition("...")
            # JAX would sum over the axes of such an ellipsis, and broadcast a repeated label.
            if dots and arrow and dots not in result and x.ndim > len(before + after):
                raise ValueError(f"einsum: the result of {op.subscripts!r} has no axes for '...'")
            axes = [*zip(before, x.shape), *zip(after[::-1], x.shape[::-1])]
            if any(a == b and n != m for (a, n), (b, m) in combinations(axes, 2)):
                raise ValueError(f"einsum: {term!r} needs equal lengths, got shape {x.shape}")
        try:
            precision = "default" if dtype == "float64" else "highest"
            return jnp.einsum(op.subscripts, *operands, precision=precision)
        except (TypeError, AssertionError) as error:
            shapes = [x.shape for x in operands]
            raise ValueError(f"einsum: the shapes {shapes} do not fit {op.subscripts!r}") from error

    return Lowering(einsum)
