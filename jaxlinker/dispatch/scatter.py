"""Lowerings of Ops that read and write along one axis."""

import jax
import jax.numpy as jnp

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array
from jaxlinker.numerics import along
from jaxlinker.ops.scatter import Gather, InRange, Scatter


@jax_funcify.register(InRange)
def lower_in_range(op: InRange) -> Lowering:
    def in_range(index: Array, x: Array) -> Array:
        n = x.shape[op.axis]
        message = f"index {{value}} is out of bounds for axis {op.axis} with size {n}"
        require((index >= 0) & (index < n), op.error, message, index)
        return index

    return Lowering(in_range, peek=[0], shape_only=[1])


def _corner(x: jax.Array, index: jax.Array, skipped: int | None, what: str) -> jax.Array:
    """Slice `x` to the shape of `index` along every axis but `skipped`, as PyTorch does."""
    lengths = [x.shape[axis] if axis == skipped else n for axis, n in enumerate(index.shape)]
    if index.ndim != x.ndim or any(n > m for n, m in zip(lengths, x.shape)):
        raise ValueError(f"indices of shape {index.shape} do not fit {what} of shape {x.shape}")
    return x[tuple(map(slice, lengths))]


@jax_funcify.register(Gather)
def lower_gather(op: Gather) -> Lowering:
    def gather(x: jax.Array, index: jax.Array) -> jax.Array:
        if index.size == 0 or x.size == 0:
            return jnp.zeros(index.shape, x.dtype)
        return jnp.take_along_axis(_corner(x, index, op.axis, "an array"), index, op.axis)

    return Lowering(gather)


@jax_funcify.register(Scatter)
def lower_scatter(op: Scatter) -> Lowering:
    def scatter(x: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
        if index.size == 0:
            return x
        _corner(x, index, op.axis, "an array")
        values = _corner(values, index, None, "values") if values.ndim else values
        return along.scatter(x, index, values, op.axis, op.combine)

    return Lowering(scatter)
