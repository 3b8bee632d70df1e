"""Lowerings of products, argmax and sorting."""

import jax
import jax.numpy as jnp
from pytensor.graph import Apply
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.sort import ArgSortOp, SortOp

from jaxlinker.dispatch.linalg import matmul
from jaxlinker.dispatch.reduction import arg_extreme
from jaxlinker.lowering import masked
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import cast
from jaxlinker.numerics.cpu.device import is_long, tunable
from jaxlinker.pytensor.versions import along_axis


@jax_funcify.register(Dot)
def lower_dot(op: Dot, node: Apply) -> Lowering:
    dtype = node.outputs[0].type.dtype
    maker = getattr(node.inputs[0].owner, "op", None)
    is_transposed = isinstance(maker, DimShuffle) and maker.new_order == (1, 0)

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = cast(a, dtype), cast(b, dtype)
        if is_transposed and is_long(a) and tunable(b) and b.shape == (a.shape[1], 1):
            return matmul(b.T, a.T).T  # XLA would copy the matrix to transpose it.
        return matmul(a, b)

    return Lowering(dot, masked=masked.product(dot))


@jax_funcify.register(BatchedDot)
def lower_batched_dot(op: BatchedDot, node: Apply) -> Lowering:
    dot = lower_dot(op, node)

    def batched_dot(a: jax.Array, b: jax.Array) -> jax.Array:
        if a.shape[0] != b.shape[0]:
            raise TypeError(
                f"the inputs must have one length in axis 0, got {a.shape[0]} and {b.shape[0]}"
            )
        return dot(a, b)

    return Lowering(batched_dot)


@jax_funcify.register(Argmax)
def lower_argmax(op: Argmax) -> Lowering:
    def argmax(x: jax.Array) -> jax.Array:
        return arg_extreme("argmax", x, tuple(range(x.ndim) if op.axis is None else op.axis))

    return Lowering(argmax)


jax_funcify.register(SortOp, lambda op: along_axis(op, jnp.sort))
jax_funcify.register(ArgSortOp, lambda op: along_axis(op, jnp.argsort))
