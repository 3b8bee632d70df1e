"""Lowerings of Ops that read, assert or change shapes."""

import math

import jax
import numpy as np
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape

from jaxlinker.dispatch.shape import lower_shape, reshape, shape_of
from jaxlinker.lowering.masked import Masked, NoFixedShape
from jaxlinker.lowering.registry import EVERY_INPUT, Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array

jax_funcify.register(Shape, lower_shape)


@jax_funcify.register(Shape_i)
def lower_shape_i(op: Shape_i) -> Lowering:
    def length(x: Array | Masked) -> Array:
        n = x.shape[op.i]
        return np.array(n, "int64") if isinstance(n, int) else shape_of(x)[op.i]

    return Lowering(length, shape_only=[0], masked=length)


@jax_funcify.register(SpecifyShape)
def lower_specify_shape(op: SpecifyShape) -> Lowering:
    def specify_shape(x: Array | Masked, *lengths: Array | Masked | None) -> Array | Masked:
        for axis, (n, expected) in enumerate(zip(shape_of(x), lengths)):
            if isinstance(expected, Masked):
                raise NoFixedShape
            if expected is not None:
                message = f"SpecifyShape: Got shape {x.shape}, expected {{value}} in axis {axis}."
                require(n == expected, AssertionError, message, expected)
        return x

    return Lowering(specify_shape, peek=EVERY_INPUT, masked=specify_shape)


@jax_funcify.register(Reshape)
def lower_reshape(op: Reshape) -> Lowering:
    def checked_reshape(x: jax.Array, shape: np.ndarray) -> jax.Array:
        if len(shape) != op.ndim:
            raise ValueError(f"the shape given to Reshape has length {len(shape)}, not {op.ndim}")
        return reshape(x, shape)

    return Lowering(checked_reshape, static=[1])


@jax_funcify.register(JoinDims)
def lower_join_dims(op: JoinDims) -> Lowering:
    start, stop = op.start_axis, op.start_axis + op.n_axes
    return Lowering(
        lambda x: x.reshape(*x.shape[:start], math.prod(x.shape[start:stop]), *x.shape[stop:])
    )


@jax_funcify.register(SplitDims)
def lower_split_dims(op: SplitDims) -> Lowering:
    return Lowering(
        lambda x, lengths: reshape(x, x.shape[: op.axis], lengths, x.shape[op.axis + 1 :]),
        static=[1],
    )
