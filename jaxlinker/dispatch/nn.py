"""Lowerings of the layers of neural networks."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np

from jaxlinker.lowering.registry import Lowering, from_position, jax_funcify
from jaxlinker.lowering.values import as_new_shape, as_shape, cast
from jaxlinker.numerics.nn import convolution, ctc, dense, experts, grids, pooling, resize
from jaxlinker.numerics.nn.attention import attention
from jaxlinker.ops import nn
from jaxlinker.ops.base import Op

_Outputs = jax.Array | Sequence[jax.Array]

# Ops whose fields are the keywords of a function of their inputs.
_FUNCTIONS: dict[type, Callable[..., _Outputs]] = {
    nn.Linear: dense.linear,
    nn.GroupedLinear: experts.grouped,
    nn.Softmax: dense.softmax,
    nn.Normalize: dense.normalize,
    nn.Convolution: convolution.convolve,
    nn.AveragePool: pooling.average,
    nn.MaxPool: pooling.maximum,
    nn.FractionalMaxPool: pooling.fractional_maximum,
    nn.GridSample: grids.sample,
    nn.CtcLoss: ctc.ctc,
}
# The same, for Ops whose inputs are an array and new lengths.
_SIZED_FUNCTIONS: dict[type, Callable[..., _Outputs]] = {
    nn.AdaptiveAveragePool: pooling.adaptive_average,
    nn.AdaptiveMaxPool: pooling.adaptive_maximum,
    nn.Resize: resize.resize,
}


def lower_layer(op: Op) -> Lowering:
    return Lowering(partial(_FUNCTIONS[type(op)], **vars(op)))


def lower_sized_layer(op: Op) -> Lowering:
    def layer(x: jax.Array, *lengths: np.ndarray) -> _Outputs:
        return _SIZED_FUNCTIONS[type(op)](x, as_new_shape(lengths), **vars(op))

    return Lowering(layer, static=from_position(1))


for _class in _FUNCTIONS:
    jax_funcify.register(_class, lower_layer)
for _class in _SIZED_FUNCTIONS:
    jax_funcify.register(_class, lower_sized_layer)


@jax_funcify.register(nn.Attention)
def lower_attention(op: nn.Attention) -> Lowering:
    def attend(query: jax.Array, key: jax.Array, value: jax.Array, *rest: jax.Array) -> jax.Array:
        mask = rest[0] if op.masked else None
        dropout = (op.dropout, rest[-1]) if op.dropout else None
        return attention(query, key, value, mask, op.causal, op.scale, dropout, op.tf32)

    return Lowering(attend)


@jax_funcify.register(nn.Pad)
def lower_pad(op: nn.Pad) -> Lowering:
    def pad(x: jax.Array, value: jax.Array, *widths: np.ndarray) -> jax.Array:
        flat = as_shape(widths)
        sides = [(before, after, 0) for before, after in zip(flat[::2], flat[1::2])]
        return jax.lax.pad(x, cast(value, x.dtype), sides)

    return Lowering(pad, static=from_position(2))
