"""Lowerings of the Ops in ``pytensor.tensor.extra_ops``."""

from collections.abc import Iterable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph import Apply
from pytensor.tensor import extra_ops

from jaxlinker.dispatch.indexing import unique
from jaxlinker.lowering.registry import EVERY_INPUT, Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import read_size, require
from jaxlinker.lowering.values import Array, Value, cast
from jaxlinker.pytensor.dispatch.basic import bounded, lower_identity

T = TypeVar("T")

jax_funcify.register(extra_ops.CpuContiguous, lower_identity)


@jax_funcify.register(extra_ops.SearchsortedOp)
def lower_searchsorted(op: extra_ops.SearchsortedOp, node: Apply) -> Lowering:
    dtype = np.result_type(*(v.type.dtype for v in node.inputs[:2]))

    def searchsorted(x: jax.Array, values: jax.Array, sorter: jax.Array | None = None) -> jax.Array:
        if sorter is not None:
            if sorter.shape != x.shape:
                raise ValueError("sorter.size must equal a.size")
            x = x[bounded(sorter, x.shape[0], "raise", "Sorter index {value} out of range.")]
        return jnp.searchsorted(cast(x, dtype), cast(values, dtype), op.side)

    return Lowering(searchsorted)


@jax_funcify.register(extra_ops.CumOp)
def lower_cumulative(op: extra_ops.CumOp, node: Apply) -> Lowering:
    function = jnp.cumsum if op.mode == "add" else jnp.cumprod
    return Lowering(lambda x: function(cast(x, node.outputs[0].type.dtype), op.axis))


@jax_funcify.register(extra_ops.Repeat)
def lower_repeat(op: extra_ops.Repeat) -> Lowering:
    def repeat(x: jax.Array, counts: Array) -> jax.Array:
        length = x.shape[op.axis]
        if counts.size not in (1, length):
            raise ValueError(f"cannot repeat {length} elements by {counts.size} counts")
        require(counts >= 0, ValueError, "repeats may not contain negative values.")
        total = read_size(lambda n: jnp.broadcast_to(n, length).clip(0).sum(), counts)
        spread = jnp.broadcast_to(cast(counts, "int64"), length)
        return jnp.repeat(x, spread, op.axis, total_repeat_length=total)

    return Lowering(repeat, peek=[1])


@jax_funcify.register(extra_ops.Bartlett)
def lower_bartlett(op: extra_ops.Bartlett) -> Lowering:
    return Lowering(lambda n: jnp.bartlett(max(int(n), 0)), static=[0], grows=True)


@jax_funcify.register(extra_ops.FillDiagonal)
@jax_funcify.register(extra_ops.FillDiagonalOffset)
def lower_fill_diagonal(op: extra_ops.FillDiagonal | extra_ops.FillDiagonalOffset) -> Lowering:
    def fill_diagonal(x: jax.Array, value: jax.Array, offset: jax.Array | int = 0) -> jax.Array:
        if x.ndim > 2 and len(set(x.shape)) > 1:
            raise ValueError("All dimensions of input must be of equal length")
        first, *others = jnp.indices(x.shape, int, sparse=True)
        on_diagonal = jnp.ones(x.shape, bool)
        for position in others:
            on_diagonal &= position - first == offset
        return jnp.where(on_diagonal, cast(value, x.dtype), x)

    return Lowering(fill_diagonal)


@jax_funcify.register(extra_ops.Unique)
def lower_unique(op: extra_ops.Unique) -> Lowering:
    wanted = True, op.return_index, op.return_inverse, op.return_counts

    def selected(x: Array) -> Value:
        values, first, inverse, counts = unique(x, op.axis)
        results = values, first, inverse.ravel(), counts
        return pack([y for y, flag in zip(results, wanted) if flag])

    return Lowering(selected, peek=[0])


def _fastest_first(items: Iterable[T], order: str) -> list[T]:
    return list(items)[:: -1 if order == "C" else 1]


@jax_funcify.register(extra_ops.UnravelIndex)
def lower_unravel_index(op: extra_ops.UnravelIndex) -> Lowering:
    def unravel_index(index: Array, dims: Array) -> Value:
        dims = cast(dims, "int64")
        rest = bounded(index, dims.prod(), "raise", "index {value} is out of bounds for the array")
        result = []
        for n in _fastest_first(dims, op.order):
            rest, position = jnp.divmod(rest, n)
            result.append(position)
        return pack(_fastest_first(result, op.order))

    return Lowering(unravel_index, peek=[0, 1])


@jax_funcify.register(extra_ops.RavelMultiIndex)
def lower_ravel_multi_index(op: extra_ops.RavelMultiIndex) -> Lowering:
    def ravel_multi_index(*inputs: Array) -> Array | int:
        *indices, dims = inputs
        if len(dims) != len(indices):
            raise ValueError(f"parameter multi_index must be a sequence of length {len(dims)}")
        modes = [op.mode] * len(dims) if isinstance(op.mode, str) else op.mode
        result: Array | int = 0
        stride: Array | int = 1
        for index, n, mode in _fastest_first(zip(indices, cast(dims, "int64"), modes), op.order):
            position = bounded(index, n, mode, "invalid entry {value} in coordinates array")
            result = result + stride * position
            stride = stride * n
        return result

    return Lowering(ravel_multi_index, peek=EVERY_INPUT)
