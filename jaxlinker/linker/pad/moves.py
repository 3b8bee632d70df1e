"""Rules for the primitives that move elements: their positions follow from the true lengths."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.lax import GatherScatterMode as Mode

from jaxlinker.linker.pad.context import (
    Dim,
    Dims,
    Frame,
    Site,
    fitted,
    fitted_along,
    neutral,
    rule,
    varies,
)


def _window(x: Array, axis: int, start: Any, capacity: int, may_overrun: bool = True) -> Array:
    """Return `capacity` elements along an axis. XLA would shift a window that passes the end."""
    if isinstance(start, int):
        return lax.slice_in_dim(fitted_along(x, axis, start + capacity), start, None, axis=axis)
    if may_overrun or capacity > x.shape[axis]:
        x = fitted_along(x, axis, x.shape[axis] + capacity)
    return lax.dynamic_slice_in_dim(x, start, capacity, axis, allow_negative_indices=False)


def _taken(x: Array, axis: int, positions: Array) -> Array:
    key = (*[slice(None)] * axis, positions)
    return x.at[key].get(mode="clip", wrap_negative_indices=False)


@rule("slice")
def _slice(at: Site, x: Array) -> Array:
    frame, strides = at.frame, at["strides"] or [1] * x.ndim
    for axis, (start, n, step) in enumerate(zip(at["start_indices"], at.result(), strides)):
        if varies(step):
            x = _taken(
                x, axis, frame.true(start) + frame.true(step) * jnp.arange(frame.capacity(n))
            )
        elif n != at.shape()[axis]:
            span = max((frame.capacity(n) - 1) * step + 1, 0)
            x = _window(x, axis, frame.true(start), int(span), varies(n))
            x = x if step == 1 else lax.slice_in_dim(x, 0, None, step, axis)
    return x


@rule("split")
def _split(at: Site, x: Array) -> list[Array]:
    starts = map(at.frame.true, accumulate(at["sizes"], initial=0))
    return [
        _window(x, at["axis"], start, at.frame.capacity(n), varies(n))
        for start, n in zip(starts, at["sizes"])
    ]


def _clamped(frame: Frame, start: Array, length: Dim, part: Dim) -> Any:
    """Return the start that XLA would use for a part of an axis."""
    return 0 if length == part else jnp.clip(jnp.asarray(start, int), 0, frame.true(length - part))


@rule("dynamic_slice")
def _dynamic_slice(at: Site, x: Array, *starts: Array) -> Array:
    for axis, (start, n, part) in enumerate(zip(starts, at.shape(), at.result())):
        x = _window(
            x, axis, _clamped(at.frame, start, n, part), at.frame.capacity(part), varies(part)
        )
    return x


@rule("dynamic_update_slice")
def _dynamic_update(at: Site, x: Array, update: Array, *starts: Array) -> Array:
    shape, parts = at.shape(0), at.shape(1)
    corner = [jnp.asarray(_clamped(at.frame, *axis), int) for axis in zip(starts, shape, parts)]
    x, partial = _with_margin(x, update.shape, shape, parts)
    if (inside := at.frame.inside(parts, partial)) is not None:
        update = jnp.where(inside, update, lax.dynamic_slice(x, corner, update.shape))
    return lax.dynamic_update_slice(x, update, corner, allow_negative_indices=False)


def _with_margin(
    x: Array, capacities: Sequence[int], shape: Dims, parts: Dims
) -> tuple[Array, list[int]]:
    """Return `x` with space for padded windows, and the axes along which those hold padding."""
    partial = [i for i, (n, part) in enumerate(zip(shape, parts)) if varies(part) and part != n]
    margins = [capacities[i] if i in partial else 0 for i in range(x.ndim)]
    return fitted(x, [n + margin for n, margin in zip(x.shape, margins)]), partial


def _joined(frame: Frame, parts: Sequence[Array], lengths: Dims, axis: int) -> Array:
    if not any(map(varies, lengths[:-1])):
        return lax.concatenate(parts, axis)
    whole = fitted_along(parts[0], axis, sum(part.shape[axis] for part in parts))
    for part, start in zip(parts[1:], accumulate(lengths)):  # Each covers the padding of the last.
        whole = lax.dynamic_update_slice_in_dim(
            whole, part, frame.true(start), axis, allow_negative_indices=False
        )
    return whole


@rule("concatenate")
def _concatenate(at: Site, *parts: Array) -> Array:
    axis = at["dimension"]
    return _joined(at.frame, parts, [at.shape(i)[axis] for i in range(len(parts))], axis)


@rule("tile")
def _tile(at: Site, x: Array) -> Array:
    for axis, (n, m) in enumerate(zip(at.shape(), at.result())):
        if n != m:
            x = _taken(x, axis, jnp.arange(at.frame.capacity(m)) % at.frame.true(n))
    return x


@rule("rev")
def _reverse(at: Site, x: Array) -> Array:
    x = at.bind(x)
    for axis in at["dimensions"]:
        if varies(n := at.shape()[axis]):
            x = _window(x, axis, x.shape[axis] - at.frame.true(n), x.shape[axis])
    return x


@rule("pad")
def _pad(at: Site, x: Array, value: Array) -> Array:
    frame, config = at.frame, at["padding_config"]
    at.require_fixed(*(gap for *_, gap in config), what="the gap")
    changed = [axis for axis, widths in enumerate(config) if tuple(widths) != (0, 0, 0)]
    x = frame.filled(x, at.shape(), changed, value)
    for axis in changed:
        (low, _, gap), capacity = config[axis], frame.capacity(at.result()[axis])
        spread = max((x.shape[axis] - 1) * (gap + 1) + 1, 0)
        widths = [(0, 0, 0)] * x.ndim
        widths[axis] = (
            (capacity, capacity, gap)
            if varies(low)
            else (low, max(capacity - low - spread, 0), gap)
        )
        x = lax.pad(x, value, widths)
        if varies(low):
            x = _window(x, axis, jnp.maximum(capacity - frame.true(low), 0), capacity, False)
    return x


def _groups(old: Dims, new: Dims) -> Iterator[tuple[Dims, Dims]]:
    """Cut two shapes into the shortest runs of axes that hold the same elements."""
    old, new = ([n for n in shape if n != 1] for shape in (old, new))
    while old and new:
        i, j = next(
            (i, j)
            for i in range(1, len(old) + 1)
            for j in range(1, len(new) + 1)
            if math.prod(old[:i]) == math.prod(new[:j]) or (i, j) == (len(old), len(new))
        )
        yield old[:i], new[:j]
        old, new = old[i:], new[j:]


@rule("reshape")
def _reshape(at: Site, x: Array) -> Array:
    frame, shape = at.frame, at.shape()
    if (order := at["dimensions"]) is not None:
        x, shape = lax.transpose(x, order), [shape[i] for i in order]
    if x.size == 0:
        return jnp.zeros(frame.padded_shape(at.result()), x.dtype)
    groups = list(_groups(shape, at.result()))
    x = lax.reshape(x, [math.prod(frame.padded_shape(old)) for old, _ in groups])
    for axis, (old, new) in enumerate(groups):
        capacity = math.prod(frame.padded_shape(new))
        if any(map(varies, [*old[1:], *new[1:]])):  # The padding lies between true elements.
            flat = _renumbered(
                jnp.arange(capacity), frame.padded_shape(new), [*map(frame.true, new)]
            )
            x = _taken(x, axis, _renumbered(flat, [*map(frame.true, old)], frame.padded_shape(old)))
        else:
            x = fitted_along(x, axis, capacity)
    return lax.reshape(x, frame.padded_shape(at.result()))


def _renumbered(flat: Array, old: Sequence[Any], new: Sequence[Any]) -> Array:
    """Turn flat positions in an array of one shape into those of the same indices in another."""
    total, stride = jnp.zeros_like(flat), 1
    for n, m in zip(old[:0:-1], new[:0:-1]):
        n = jnp.asarray(n, flat.dtype)
        total, flat, stride = total + lax.rem(flat, n) * stride, lax.div(flat, n), stride * m
    return total + flat * stride


def _bounded(at: Site, indices: Array, axes: Sequence[int], parts: Dims, clips: bool) -> Array:
    """Return starts of windows that are clipped to the true lengths, or else -1 if beyond them."""
    if not axes:
        return indices
    last = jnp.stack([jnp.asarray(at.frame.true(at.shape()[i] - parts[i]), int) for i in axes])
    indices = indices.astype(last.dtype)
    last = lax.expand_dims(last, range(indices.ndim - 1))
    return jnp.clip(indices, 0, last) if clips else jnp.where(indices > last, -1, indices)


@rule("gather")
def _gather(at: Site, x: Array, indices: Array) -> Array:
    if at["mode"] not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise at.refusal(f"has no rule for padding in the mode {at['mode']}")
    parts, axes = at["slice_sizes"], at["dimension_numbers"].start_index_map
    if any(varies(at.shape()[axis]) or varies(parts[axis]) for axis in axes):
        indices = _bounded(at, indices, axes, parts, at["mode"] != Mode.FILL_OR_DROP)
    capacities = at.frame.padded_shape(parts)
    x, _ = _with_margin(x, capacities, at.shape(), parts)
    return at.bind(
        x, indices, slice_sizes=capacities, unique_indices=False, indices_are_sorted=False
    )


@rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(at: Site, x: Array, indices: Array, updates: Array) -> Array:
    frame, numbers = at.frame, at["dimension_numbers"]
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = dict(zip((i for i in range(x.ndim) if i not in single), numbers.update_window_dims))
    parts = [at.shape(2)[windows[i]] if i in windows else 1 for i in range(x.ndim)]
    axes, clips = numbers.scatter_dims_to_operand_dims, at["mode"] == Mode.CLIP
    indices = _bounded(at, indices, axes, parts, clips)
    if (inside := frame.inside(at.shape(1), range(indices.ndim - 1))) is not None:
        if not axes:
            raise at.refusal("has no rule for padding without indices")
        indices = jnp.where(inside, indices.astype(int), -1)

    def scatter(x: Array, updates: Array) -> Array:
        options = {"mode": Mode.FILL_OR_DROP, "unique_indices": False, "indices_are_sorted": False}
        return at.bind(x, indices, updates, **options)

    x, partial = _with_margin(x, frame.padded_shape(parts), at.shape(), parts)
    inside = frame.inside(at.shape(2), [windows[axis] for axis in partial])
    if inside is None:
        return scatter(x, updates)
    if name := at.equation.primitive.name.partition("-")[2]:
        return scatter(x, jnp.where(inside, updates, jnp.asarray(neutral(name, x.dtype), x.dtype)))
    if math.prod(indices.shape[:-1]) != 1 or at["update_jaxpr"] is not None:
        raise at.refusal("has no rule for padding where several windows vary")
    written = scatter(jnp.zeros(x.shape, bool), jnp.broadcast_to(inside, updates.shape))
    return jnp.where(written, scatter(x, updates), x)
