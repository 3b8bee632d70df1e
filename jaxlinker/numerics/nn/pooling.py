"""Averages and maxima over windows along the last axes."""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics.cpu.device import is_long
from jaxlinker.numerics.cpu.nans import keeping_nans
from jaxlinker.numerics.nn.dense import working_dtype
from jaxlinker.numerics.nn.windows import Window, adaptive, shifted

_MAX_UNROLLED = 9


def _padding(x: Array, windows: Sequence[Window]) -> list[tuple[int, int]]:
    """Return the widths around each axis, once the channels are last."""
    sides = [w.sides(n) for w, n in zip(windows, x.shape[-len(windows) :])]
    return [*[(0, 0)] * (x.ndim - len(windows) - 1), *sides, (0, 0)]


def _slide(
    x: Array, start: float, combine: Callable[[Array, Array], Array], windows: Sequence[Window]
) -> Array:
    """Reduce over windows, with the channels last, where convolutions leave them."""
    channels, whole = x.ndim - len(windows) - 1, Window(1, 1, 0, 1, False)
    sizes, strides, _, dilations, _ = zip(*[whole] * channels, *windows, whole)
    padding = _padding(x, windows)
    x, init = jnp.moveaxis(x, channels, -1), np.array(start, x.dtype)
    x = lax.reduce_window(x, init, combine, sizes, strides, padding, window_dilation=dilations)
    return jnp.moveaxis(x, -1, channels)


def _is_unrolled(x: Array, windows: Sequence[Window]) -> bool:
    """Whether to compare shifted images: ``reduce_window`` on a CPU takes one channel at a time."""
    return is_long(x) and x.size < 2**31 and math.prod(w.size for w in windows) <= _MAX_UNROLLED


def _taps(x: Array, start: float, windows: Sequence[Window]) -> list[Array]:
    """Return one shifted image for each position in a window, padded with `start`."""
    channels = x.ndim - len(windows) - 1
    sizes, strides, _, dilations, _ = zip(*windows)
    padded = jnp.pad(jnp.moveaxis(x, channels, -1), _padding(x, windows), constant_values=start)
    return shifted(padded, sizes, strides, dilations)


def average(
    x: Array, *, windows: Sequence[Window], count_padding: bool, divisor: int | None
) -> Array:
    """``avg_pool``. Integers are rounded towards zero."""
    counts = []
    for window, length in zip(windows, x.shape[-len(windows) :]):
        positions, margin = window.positions(length), window.padding * count_padding
        counts.append(((positions >= -margin) & (positions < length + margin)).sum(1))
    sums = _slide(x.astype(working_dtype(x)), 0, lax.add, windows)
    divisors = jnp.asarray(divisor or reduce(lambda a, b: a[..., None] * b, counts), sums.dtype)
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
            inside = (positions >= 0).reshape(*positions.shape, *[1] * (x.ndim - axis - 1))
            result = jnp.take(result, positions, axis).mean(axis + 1, where=inside)
    return result.astype(x.dtype)


def _argmax(x: Array, tables: Sequence[Array | np.ndarray]) -> Array:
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
        is_nan = jnp.isnan(values)
        last_nan = jnp.where(is_nan, places, -1).argmax(-1)
        best = jnp.where(is_nan.any(-1), last_nan, values.argmax(-1))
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


def _unrolled_argmax(x: Array, windows: Sequence[Window]) -> Array:
    """Like `_argmax`, with the channels last. A window that lies in the padding gets -1."""
    taps = _taps(lax.stop_gradient(x), -np.inf, windows)
    best, found, shape = taps[0], jnp.int32(-1), x.shape[-len(windows) :]
    positions = jnp.arange(math.prod(shape), dtype="int32").reshape(1, *shape)
    for values, places in zip(taps, _taps(positions, -1, windows)):
        found = jnp.where((values > best) | jnp.isnan(values) | (found < 0), places, found)
        best = jnp.maximum(best, values)
    return found


def _sliding_argmax(x: Array, windows: Sequence[Window]) -> Array:
    if _is_unrolled(x, windows):
        return jnp.moveaxis(_unrolled_argmax(x, windows), -1, -len(windows) - 1).astype(int)
    return _argmax(x, [w.positions(n) for w, n in zip(windows, x.shape[-len(windows) :])])


@partial(jax.custom_jvp, nondiff_argnums=[1])
def _sliding_max(x: Array, windows: Sequence[Window]) -> Array:
    least = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    if _is_unrolled(x, windows):
        return jnp.moveaxis(reduce(lax.max, _taps(x, least, windows)), -1, -len(windows) - 1)
    any_of = partial(_slide, start=False, combine=lax.max, windows=windows)
    return keeping_nans(_slide(x, least, lax.max, windows), x, any_of)


@_sliding_max.defjvp
def _sliding_max_jvp(
    windows: Sequence[Window], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (change,) = primals, tangents
    if not _is_unrolled(x, windows):
        return _sliding_max(x, windows), _read(change, _sliding_argmax(x, windows), len(windows))
    channels, found = x.ndim - len(windows) - 1, _unrolled_argmax(x, windows)
    # One flat gather, whose transpose is the only scatter that the CPU is quick at.
    starts = jnp.arange(0, x.size, math.prod(x.shape[channels:]), dtype="int32")
    starts = starts.reshape(*x.shape[:channels], *[1] * (len(windows) + 1))
    flat = starts + found * x.shape[channels] + jnp.arange(x.shape[channels], dtype="int32")
    line = jnp.moveaxis(change, channels, -1).ravel()
    taken = line.at[jnp.where(found < 0, x.size, flat)].get(mode="fill", fill_value=0)
    return _sliding_max(x, windows), jnp.moveaxis(taken, -1, channels)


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
