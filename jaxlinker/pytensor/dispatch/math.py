"""Lowerings of products, argmax and sorting."""

from typing import Any

import jax
import jax.numpy as jnp
from pytensor.tensor.blas import BatchedDot
from pytensor.tensor.math import Argmax, Dot
from pytensor.tensor.sort import ArgSortOp, SortOp

from jaxlinker.dispatch import masked
from jaxlinker.dispatch.linalg import matmul
from jaxlinker.dispatch.reduction import arg_extreme
from jaxlinker.dispatch.registry import Lowering, jax_funcify
from jaxlinker.dispatch.values import cast


@jax_funcify.register(Dot)
def lower_dot(op: Any, node: Any) -> Lowering:
    dtype = node.outputs[0].type.dtype

    def dot(a: jax.Array, b: jax.Array) -> jax.Array:
        return matmul(cast(a, dtype), cast(b, dtype))

    return Lowering(dot, masked=masked.product(dot))


@jax_funcify.register(BatchedDot)
def lower_batched_dot(op: Any, node: Any) -> Lowering:
    dot = lower_dot(op, node)

    def batched_dot(a: jax.Array, b: jax.Array) -> jax.Array:
        if len(a) != len(b):
            raise TypeError(f"the inputs must have one length in axis 0, got {len(a)} and {len(b)}")
        return dot(a, b)

    return Lowering(batched_dot)


@jax_funcify.register(Argmax)
def lower_argmax(op: Any) -> Lowering:
    def argmax(x: jax.Array) -> jax.Array:
        return arg_extreme("argmax", x, tuple(range(x.ndim) if op.axis is None else op.axis))

    return Lowering(argmax)


@jax_funcify.register(SortOp)
def lower_sort(op: Any) -> Lowering:
    return Lowering(lambda x: jnp.sort(x, op.axis))


@jax_funcify.register(ArgSortOp)
def lower_argsort(op: Any) -> Lowering:
    return Lowering(lambda x: jnp.argsort(x, op.axis))
