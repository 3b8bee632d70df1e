"""Lowerings of Ops that group elements."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.dispatch.indexing import unique
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import read_size, require
from jaxlinker.lowering.values import canonical, cast
from jaxlinker.numerics.arithmetic import divide
from jaxlinker.numerics.extremes import extreme
from jaxlinker.numerics.ordering import bisect
from jaxlinker.ops import counting as ops


def _run_starts(lines: Array) -> Array:
    changes = (lines[1:] != lines[:-1]).any(axis=range(1, lines.ndim))
    return jnp.ones(lines.shape[0], bool).at[1:].set(changes)


def _runs(x: Any, axis: int | None) -> list[Array]:
    """``torch.unique_consecutive``: the values, the inverse and the counts."""
    lines = x.ravel() if axis is None else np.moveaxis(x, axis, 0)
    size = read_size(lambda lines: _run_starts(lines).sum(), lines)
    starts = _run_starts(jnp.asarray(lines))
    (first,) = jnp.nonzero(starts, size=size)
    values, inverse = jnp.asarray(lines)[first], jnp.cumsum(starts) - 1
    counts = jnp.diff(first, append=lines.shape[0])
    if axis is None:
        return [values, inverse.reshape(x.shape), counts]
    return [jnp.moveaxis(values, 0, axis), inverse, counts]


@jax_funcify.register(ops.Distinct)
def lower_distinct(op: ops.Distinct) -> Lowering:
    def distinct(x: np.ndarray | Array) -> list[Array]:
        if op.consecutive:
            return _runs(x, op.axis)
        values, _, inverse, counts = unique(x, op.axis, equal_nan=False)
        return [values, inverse, counts]

    return Lowering(distinct, peek=[0])


@jax_funcify.register(ops.BinCount)
def lower_bin_count(op: ops.BinCount) -> Lowering:
    def bin_count(bins: np.ndarray | Array, weights: Array, least: np.ndarray) -> Array:
        if bins.ndim != 1 or bins.dtype.kind not in "iu" or weights.shape not in ((), bins.shape):
            raise RuntimeError("bincount takes a vector of integers, and as many weights")
        require(bins >= 0, RuntimeError, "bincount takes no negative value, got {value}", bins)
        size = read_size(lambda bins: jnp.max(cast(bins, "int64"), initial=-1) + 1, bins)
        return jnp.zeros(max(size, int(least)), weights.dtype).at[cast(bins, "int64")].add(weights)

    return Lowering(bin_count, static=[2], peek=[0])


@jax_funcify.register(ops.BinEdges)
def lower_bin_edges(op: ops.BinEdges) -> Lowering:
    def edges(x: Array, bins: np.ndarray, *given: Array) -> Array:
        if bins < 1:
            raise RuntimeError(f"a histogram needs at least one bin, got {bins}")
        found = (extreme(name, x, range(x.ndim)) for name in ("min", "max"))
        ends = given or (found if x.size else (0, 1))
        low, high = (lax.stop_gradient(jnp.asarray(end, x.dtype)) for end in ends)
        valid = jnp.isfinite(low) & jnp.isfinite(high) & (low <= high)
        require(valid, RuntimeError, "the range of a histogram must be finite and in order")
        margin = jnp.where(low == high, op.margin, jnp.zeros_like(low))
        low, high, steps = low - margin, high + margin, np.arange(bins + 1).astype(x.dtype)
        width = divide(high - low, jnp.asarray(bins, x.dtype))
        first_half = np.arange(bins + 1) < (bins + 1) // 2
        return jnp.where(first_half, low + width * steps, high - width * steps[::-1])

    return Lowering(edges, static=[1])


@jax_funcify.register(ops.Histogram)
def lower_histogram(op: ops.Histogram) -> Lowering:
    def locate(x: Array, edges: Array) -> Array:
        bins = len(edges) - 1
        if op.linear:
            found = divide((x - edges[0]) * bins, edges[-1] - edges[0]).astype(np.int32)
        else:
            found = bisect(edges, x, right=True) - 1
        return jnp.where((x >= edges[0]) & (x <= edges[-1]), jnp.minimum(found, bins - 1), bins)

    def histogram(points: Array, weights: Array, *edges: Array) -> Array:
        cells = tuple(locate(points[:, i], along) for i, along in enumerate(edges))
        empty = jnp.zeros([len(along) - 1 for along in edges], points.dtype)
        totals = empty.at[cells].add(cast(weights, points.dtype), mode="drop")
        if not op.density:
            return totals
        return totals / totals.sum() / reduce(jnp.multiply, jnp.ix_(*map(jnp.diff, edges)))

    return Lowering(histogram)


# The update that combines elements, and the value of an empty segment.
_SEGMENTS = {
    "sum": ("add", 0),
    "mean": ("add", 0),
    "prod": ("multiply", 1),
    "max": ("max", -math.inf),
    "min": ("min", math.inf),
}


@jax_funcify.register(ops.SegmentReduce)
def lower_segment_reduce(op: ops.SegmentReduce) -> Lowering:
    update, identity = _SEGMENTS[op.name]

    def reduce_line(data: Array, offsets: Array) -> Array:
        lengths = jnp.diff(offsets).reshape(-1, *[1] * (data.ndim - 1))
        start = identity if op.initial is None else op.initial
        runs = bisect(offsets, jnp.arange(data.shape[0]), right=True) - 1
        place = jnp.full((len(lengths), *data.shape[1:]), start, data.dtype).at[runs]
        result = getattr(place, update)(data, mode="drop", wrap_negative_indices=False)
        if op.name != "mean":
            return result
        empty = jnp.nan if op.initial is None else op.initial
        return jnp.where(lengths == 0, empty, result / jnp.maximum(lengths, 1).astype(data.dtype))

    def segment_reduce(data: Array, offsets: Array) -> Array:
        valid = (jnp.diff(offsets, prepend=0) >= 0) & (offsets <= data.shape[op.axis])
        require(valid, RuntimeError, "segments must be in order and lie inside the data")
        function: Callable[[Array, Array], Array] = reduce_line
        for _ in range(op.axis):
            function = jax.vmap(function)
        return function(data, offsets)

    return Lowering(segment_reduce)


@jax_funcify.register(ops.XorReduce)
def lower_xor_reduce(op: ops.XorReduce) -> Lowering:
    def xor_reduce(x: Array) -> Array:
        wide = cast(x, "float64" if jnp.issubdtype(x.dtype, jnp.floating) else "int64")
        bits = lax.bitcast_convert_type(wide, canonical("uint64"))
        result = lax.reduce_xor(bits, op.axes)
        return jnp.expand_dims(result, op.axes) if op.keepdims else result

    return Lowering(xor_reduce)
