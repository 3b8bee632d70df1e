"""Lowerings of Elemwise, DimShuffle and the reductions."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from pytensor.graph import Apply, Variable
from pytensor.scalar import basic as ps
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import MulWithoutZeros

from jaxlinker.lowering import masked
from jaxlinker.lowering.masked import Masked, NoFixedShape
from jaxlinker.lowering.registry import Lowering, call_factory, jax_funcify
from jaxlinker.lowering.values import Array, Value, cast
from jaxlinker.numerics.cpu.device import is_long
from jaxlinker.numerics.cpu.fusion import unfused
from jaxlinker.numerics.cpu.totals import broadcast_for_sum, total
from jaxlinker.numerics.extremes import extreme
from jaxlinker.pytensor import lookup

# Their operands are broadcast first. A costlier function might repeat work on the copies.
_ARITHMETIC = (ps.Add, ps.Sub, ps.Mul, ps.Switch)
_MANY_TERMS = 4  # A sum of this many long arrays is stored, not recomputed in each kernel.


def _is_long(x: object) -> bool:
    return isinstance(x, jax.Array) and is_long(x)


def runtime_broadcast_error(shape: Sequence[int], target: Sequence[int]) -> ValueError:
    return ValueError(
        f"Runtime broadcasting not allowed: shape {tuple(shape)} would stretch to {target} along "
        "an axis that is not declared to have length 1. If that is meant, use "
        "`specify_broadcastable`."
    )


def common_shape(shapes: Sequence[Sequence[int]], variables: Sequence[Variable]) -> tuple[int, ...]:
    """Broadcast leading shapes of one rank. Only a length that is declared to be 1 may stretch."""
    result = jnp.broadcast_shapes(*map(tuple, shapes))
    for shape, variable in zip(shapes, variables):
        axes = zip(shape, result, variable.type.shape)
        if any(n != m and declared != 1 for n, m, declared in axes):
            raise runtime_broadcast_error(shape, result)
    return result


@jax_funcify.register(Elemwise)
def lower_elemwise(op: Elemwise, node: Apply, **keywords: object) -> Lowering:
    factory = lookup.find(type(op.scalar_op))
    scalar = call_factory(factory, op.scalar_op, node=node, **keywords) if factory else None
    if scalar is None or scalar is NotImplemented:
        return NotImplemented

    def elemwise(*inputs: Array) -> Value:
        shape = common_shape([x.shape for x in inputs], node.inputs)
        stores = isinstance(op.scalar_op, ps.Add) and sum(map(_is_long, inputs)) >= _MANY_TERMS
        if isinstance(op.scalar_op, _ARITHMETIC):
            inputs = tuple(broadcast_for_sum(x, shape) for x in inputs)
        result = unfused(scalar(*inputs)) if stores else scalar(*inputs)
        return jax.tree.map(
            lambda y: y if jnp.shape(y) == shape else jnp.broadcast_to(y, shape), result
        )

    peek = getattr(scalar, "peek", ())
    return Lowering(elemwise, peek=peek, masked=masked.elementwise(elemwise))


@jax_funcify.register(DimShuffle)
def lower_dimshuffle(op: DimShuffle) -> Lowering:
    def dimshuffle(x: jax.Array) -> jax.Array:
        if any(x.shape[axis] != 1 for axis in op.drop):
            raise ValueError(f"cannot drop the axes {op.drop} of an array of shape {x.shape}")
        shape = [1 if axis == "x" else x.shape[axis] for axis in op.new_order]
        moved = x if list(op.shuffle) == sorted(op.shuffle) else x.transpose(*op.shuffle, *op.drop)
        return moved.reshape(shape)

    def masked_dimshuffle(x: Masked) -> Masked:
        if x.axis in op.drop:
            raise NoFixedShape
        return Masked(dimshuffle(x.data), x.mask, op.new_order.index(x.axis))

    return Lowering(dimshuffle, masked=masked_dimshuffle)


def _product_without_zeros(x: jax.Array, axis: tuple[int, ...]) -> jax.Array:
    return jnp.where((x != 0).any(axis), jnp.where(x == 0, 1, x).prod(axis), 0)


def _bitwise(function: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    def reduce(x: jax.Array, axis: tuple[int, ...]) -> jax.Array:
        identity = ~jnp.zeros((), x.dtype) if function is jax.lax.bitwise_and else 0
        return jax.lax.reduce(x, jnp.asarray(identity, x.dtype), function, axis)

    return reduce


# For each scalar Op: the reduction's name for `masked.reduction`, and its function.
_REDUCTIONS: dict[type, tuple[str, Callable[..., jax.Array]]] = {
    ps.Add: ("sum", lambda x, axis: x.any(axis) if x.dtype == bool else total(x, axis)),
    ps.Mul: ("prod", lambda x, axis: x.all(axis) if x.dtype == bool else x.prod(axis, x.dtype)),
    ps.Maximum: ("max", partial(extreme, "max", shares=False)),
    ps.Minimum: ("min", partial(extreme, "min", shares=False)),
    ps.AND: ("all", _bitwise(jax.lax.bitwise_and)),
    ps.OR: ("any", _bitwise(jax.lax.bitwise_or)),
    ps.XOR: ("xor", _bitwise(jax.lax.bitwise_xor)),
    MulWithoutZeros: ("product without zeros", _product_without_zeros),
}


@jax_funcify.register(CAReduce)
def lower_reduce(op: CAReduce, node: Apply) -> Lowering:
    if type(op.scalar_op) not in _REDUCTIONS:
        return NotImplemented
    name, function = _REDUCTIONS[type(op.scalar_op)]
    dtype = op.acc_dtype or node.outputs[0].type.dtype
    axes = tuple(range(node.inputs[0].type.ndim)) if op.axis is None else tuple(op.axis)
    if has_initial := getattr(op, "initial", False):
        function = partial(function, initial=node.op.initial_value(dtype))
    if name in ("all", "any") and dtype == "bool":
        function = getattr(jnp, name)
    elif name in ("all", "any") or has_initial:
        name = f"{name}, which has no masked form"

    def reduce(x: jax.Array) -> jax.Array:
        return function(cast(x, dtype), axes)

    return Lowering(reduce, masked=masked.reduction(name, axes, reduce))
