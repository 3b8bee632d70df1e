"""Lowerings of Ops that read or rearrange shapes."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.lowering.masked import Masked
from jaxlinker.lowering.registry import Lowering, from_position, jax_funcify
from jaxlinker.lowering.values import Array, Operand, as_new_shape, as_shape
from jaxlinker.ops import shape as ops


def shape_of(x: Array | Masked) -> Array:
    """Return a shape as a vector, which is known unless a length is traced or symbolic."""
    if all(isinstance(n, int) for n in x.shape):
        return np.array(x.shape, "int64")
    return jnp.stack([jnp.asarray(n, int) for n in x.shape])


def reshape(x: jax.Array, *lengths: Operand) -> jax.Array:
    """``numpy.reshape`` with known lengths, and with its error."""
    shape = tuple(-1 if n < 0 else n for n in as_shape(lengths))
    given = math.prod(n for n in shape if n != -1)
    fits = given != 0 and x.size % given == 0 if -1 in shape else given == x.size
    if not fits or shape.count(-1) > 1:
        raise ValueError(f"cannot reshape array of size {x.size} into shape {shape}")
    return x.reshape(shape)


def concatenate(arrays: Sequence[Array], axis: int) -> jax.Array:
    """``numpy.concatenate``, with its error for shapes that do not fit."""
    try:
        return jnp.concatenate(arrays, axis)
    except TypeError as error:
        raise ValueError(str(error)) from None


@jax_funcify.register(ops.Shape)
def lower_shape(op: ops.Shape) -> Lowering:
    return Lowering(shape_of, shape_only=[0], masked=shape_of)


@jax_funcify.register(ops.Reshape)
def lower_reshape(op: ops.Reshape) -> Lowering:
    return Lowering(reshape, static=from_position(1))


@jax_funcify.register(ops.BroadcastTo)
def lower_broadcast_to(op: ops.BroadcastTo) -> Lowering:
    def broadcast_to(x: jax.Array, *lengths: Operand) -> jax.Array:
        return jnp.broadcast_to(x, as_new_shape(lengths))

    return Lowering(broadcast_to, static=from_position(1), grows=True)


@jax_funcify.register(ops.Transpose)
def lower_transpose(op: ops.Transpose) -> Lowering:
    return Lowering(lambda x: jnp.transpose(x, op.axes))


@jax_funcify.register(ops.ExpandDims)
def lower_expand_dims(op: ops.ExpandDims) -> Lowering:
    return Lowering(lambda x: jnp.expand_dims(x, op.axes))


@jax_funcify.register(ops.Squeeze)
def lower_squeeze(op: ops.Squeeze) -> Lowering:
    return Lowering(lambda x: jnp.squeeze(x, op.axes))


@jax_funcify.register(ops.Concatenate)
def lower_concatenate(op: ops.Concatenate) -> Lowering:
    return Lowering(lambda *arrays: concatenate(arrays, op.axis))


@jax_funcify.register(ops.Stack)
def lower_stack(op: ops.Stack) -> Lowering:
    return Lowering(lambda *arrays: jnp.stack(arrays, op.axis))
