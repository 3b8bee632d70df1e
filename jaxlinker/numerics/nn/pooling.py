"""Averages and maxima over windows along the last axes."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics.linalg.deferred import is_long
from jaxlinker.numerics.nn.dense import working_dtype
from jaxlinker.numerics.nn.windows import Window, adaptive

_MAX_UNROLLED = 9


def _slide(x: Array, start: Any, combine: Any, windows: Sequence[Window]) -> Array:
    """Reduce over windows, with the channels last, where convolutions leave them."""
    channels, whole = x.ndim - len(windows) - 1, Window(1, 1, 0, 1, False)
    sides = [w.sides(n) for w, n in zip(windows, x.shape[channels + 1 :])]
    sizes, strides, _, dilations, _ = zip(*[whole] * channels, *windows, whole)
    padding = [*[(0, 0)] * channels, *sides, (0, 0)]
    x, start = jnp.moveaxis(x, channels, -1), np.array(start, x.dtype)
    if combine is lax.max and is_long(x) and math.prod(sizes) <= _MAX_UNROLLED:
        # The CPU's own kernel takes one channel at a time.
        spans = [w.positions(n)[-1, 0] + w.padding + 1 for w, n in zip(windows, x.shape[channels:])]
        x = jnp.pad(x, padding, constant_values=start)
        for axis, (w, span) in enumerate(zip(windows, spans), channels):
            offsets = range(0, w.size * w.dilation, w.dilation)
            x = reduce(combine, (lax.slice_in_dim(x, i, i + span, w.stride, axis) for i in offsets))
    else:
        x = lax.reduce_window(x, start, combine, sizes, strides, padding, window_dilation=dilations)
    return jnp.moveaxis(x, -1, channels)


def average(
    x: Array, *, windows: Sequence[Window], count_padding: bool, divisor: int | None
) -> Array:
    """``avg_pool``. Integers are rounded towards zero."""
    counts = []
    for window, length in zip(windows, x.shape[-len(windows) :]):
        positions, margin = window.positions(length), window.padding * count_padding
        counts.append(((positions >= -margin) & (positions < length + margin)).sum(1))
    sums = _slide(x.astype(working_dtype(x)), 0, lax.add, windows)
    divisors = jnp.asarray(divisor or reduce(np.multiply.outer, counts), sums.dtype)
    return lax.div(sums, jnp.broadcast_to(divisors, sums.shape)).astype(x.dtype)


def adaptive_average(x: Array, counts: Sequence[int]) -> Array:
    """``adaptive_avg_pool``."""
    result = x.astype(working_dtype(x))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        length = x.shape[axis]
        if count and length % count == 0:
            shape = (*result.shape[:axis], count, length // count, *result.shape[axis + 1 :])
            result = result.reshape(shape).mean(axis + 1)
        else:
            positions = adaptive(length, count)
            inside = np.expand_dims(positions >= 0, tuple(range(2, x.ndim - axis + 1)))
            result = jnp.take(result, positions, axis).mean(axis + 1, where=inside)
    return result.astype(x.dtype)


def _argmax(x: Array, tables: Sequence[Any]) -> Array:
    """Return the flat position of each window's first maximum, or of its last NaN.

    A table has the positions of the windows along one axis, and may have the leading axes of `x`.
    """
    first = x.ndim - len(tables)
    values = lax.stop_gradient(x)
    places = jnp.arange(math.prod(x.shape[first:])).reshape(x.shape[first:])
    places = jnp.broadcast_to(places, x.shape)
    for axis in reversed(range(first, x.ndim)):
        table = tables[axis - first]
        # Repeating a position of the same window changes neither result.
        inside = (table >= 0) & (table < x.shape[axis])
        spare = jnp.where(inside, table, x.shape[axis] - 1).min(-1, keepdims=True)
        table = jnp.where(inside, table, spare)
        lead, (count, size) = table.shape[:-2], table.shape[-2:]
        index = table.reshape(*lead, *[1] * (x.ndim - len(lead) - 1), count * size)
        values, places = (_in_windows(y, index, axis, count, size) for y in (values, places))
        missing = jnp.isnan(values)
        best = jnp.where(
            missing.any(-1), jnp.where(missing, places, -1).argmax(-1), values.argmax(-1)
        )
        values, places = (
            jnp.moveaxis(jnp.take_along_axis(y, best[..., None], -1)[..., 0], -1, axis)
            for y in (values, places)
        )
    return places


def _in_windows(x: Array, index: Array, axis: int, count: int, size: int) -> Array:
    taken = jnp.take_along_axis(jnp.moveaxis(x, axis, -1), index, -1, mode="clip")
    return taken.reshape(*taken.shape[:-1], count, size)


def _read(x: Array, places: Array, rank: int) -> Array:
    """Return the elements at flat positions within the last `rank` axes."""
    lines, index = (lax.collapse(y, x.ndim - rank) for y in (x, places))
    return jnp.take_along_axis(lines, index, axis=-1, mode="clip").reshape(places.shape)


def _sliding_argmax(x: Array, windows: Sequence[Window]) -> Array:
    return _argmax(x, [w.positions(n) for w, n in zip(windows, x.shape[-len(windows) :])])


@partial(jax.custom_jvp, nondiff_argnums=[1])
def _sliding_max(x: Array, windows: Sequence[Window]) -> Array:
    least = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    return _slide(x, least, lax.max, windows)


@_sliding_max.defjvp
def _sliding_max_jvp(windows: Sequence[Window], primals: Any, tangents: Any) -> Any:
    places = _sliding_argmax(primals[0], windows)
    return _sliding_max(primals[0], windows), _read(tangents[0], places, len(windows))


def maximum(x: Array, *, windows: Sequence[Window]) -> tuple[Array, Array]:
    """``max_pool`` with its indices."""
    return _sliding_max(x, windows), _sliding_argmax(x, windows)


def adaptive_maximum(x: Array, counts: Sequence[int]) -> tuple[Array, Array]:
    """``adaptive_max_pool`` with its indices."""
    places = _argmax(x, list(map(adaptive, x.shape[-len(counts) :], counts)))
    return _read(x, places, len(counts)), places


def fractional_maximum(
    x: Array, draws: Array, *, kernel: Sequence[int], lengths: Sequence[int]
) -> tuple[Array, Array]:
    """``fractional_max_pool`` with its indices."""
    rank = len(kernel)
    draws = draws.reshape(*x.shape[:-rank], rank).astype(working_dtype(x))
    draws = draws[..., ::-1] if rank == 2 else draws  # PyTorch's order differs by the rank.
    tables = []
    for axis, (length, size, count) in enumerate(zip(x.shape[-rank:], kernel, lengths)):
        step = np.divide(length - size, max(count - 1, 1), dtype=draws.dtype)
        draw, numbers = draws[..., axis, None], np.arange(count, dtype=draws.dtype)
        starts = ((numbers + draw) * step).astype(int) - (draw * step).astype(int)
        tables.append(starts.at[..., -1].set(length - size)[..., None] + np.arange(size))
    places = _argmax(x, tables)
    return _read(x, places, rank), places
