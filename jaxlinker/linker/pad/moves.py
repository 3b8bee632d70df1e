"""Rules for the primitives that move elements: their positions follow from the true lengths."""

import math
import operator
from collections.abc import Iterator, Sequence
from itertools import accumulate

import jax.numpy as jnp
from jax import Array, lax
from jax.core import max_dim
from jax.lax import GatherScatterMode as Mode

from jaxlinker.linker.pad.context import (
    Dim,
    Dims,
    Padder,
    RuleContext,
    fitted,
    fitted_along,
    neutral,
    rule,
    varies,
)


def _window(
    x: Array, axis: int, start: int | Array, capacity: int, may_overrun: bool = True
) -> Array:
    """Return `capacity` elements along an axis, from `start` on.

    ``dynamic_slice`` would shift a window that passes the end, so `x` is extended first.
    """
    if isinstance(start, int):
        return lax.slice_in_dim(fitted_along(x, axis, start + capacity), start, None, axis=axis)
    if may_overrun or max_dim(capacity, x.shape[axis]) != x.shape[axis]:
        x = fitted_along(x, axis, x.shape[axis] + capacity)
    return lax.dynamic_slice_in_dim(x, start, capacity, axis, allow_negative_indices=False)


def _taken(x: Array, axis: int, positions: Array) -> Array:
    key = (*[slice(None)] * axis, positions)
    return x.at[key].get(mode="clip", wrap_negative_indices=False)


@rule("slice")
def _slice(ctx: RuleContext, x: Array) -> Array:
    padder, strides = ctx.padder, ctx["strides"] or [1] * x.ndim
    for axis, (start, n, step) in enumerate(zip(ctx["start_indices"], ctx.result(), strides)):
        if varies(step):
            offsets = padder.true(step) * jnp.arange(padder.capacity(n))
            x = _taken(x, axis, padder.true(start) + offsets)
        elif n != ctx.shape()[axis]:
            span = max_dim((padder.capacity(n) - 1) * step + 1, 0)
            x = _window(x, axis, padder.true(start), span, varies(n))
            x = x if step == 1 else lax.slice_in_dim(x, 0, None, step, axis)
    return x


@rule("split")
def _split(ctx: RuleContext, x: Array) -> list[Array]:
    starts = map(ctx.padder.true, accumulate(ctx["sizes"], initial=0))
    return [
        _window(x, ctx["axis"], start, ctx.padder.capacity(n), varies(n))
        for start, n in zip(starts, ctx["sizes"])
    ]


def _clamped(padder: Padder, start: Array, length: Dim, part: Dim) -> int | Array:
    """Clip the start of a part of an axis as ``dynamic_slice`` would at the true length."""
    return 0 if length == part else jnp.clip(jnp.asarray(start, int), 0, padder.true(length - part))


@rule("dynamic_slice")
def _dynamic_slice(ctx: RuleContext, x: Array, *starts: Array) -> Array:
    for axis, (start, n, part) in enumerate(zip(starts, ctx.shape(), ctx.result())):
        first = _clamped(ctx.padder, start, n, part)
        x = _window(x, axis, first, ctx.padder.capacity(part), varies(part))
    return x


@rule("dynamic_update_slice")
def _dynamic_update(ctx: RuleContext, x: Array, update: Array, *starts: Array) -> Array:
    shape, parts = ctx.shape(0), ctx.shape(1)
    corner = [jnp.asarray(_clamped(ctx.padder, *axis), int) for axis in zip(starts, shape, parts)]
    x, partial = _with_margin(x, update.shape, shape, parts)
    if (mask := ctx.padder.mask(parts, partial)) is not None:
        update = jnp.where(mask, update, lax.dynamic_slice(x, corner, update.shape))
    return lax.dynamic_update_slice(x, update, corner, allow_negative_indices=False)


def _with_margin(
    x: Array, capacities: Sequence[int], shape: Dims, parts: Dims
) -> tuple[Array, list[int]]:
    """Return `x` with space for padded windows, and the axes along which those hold padding."""
    partial = [i for i, (n, part) in enumerate(zip(shape, parts)) if varies(part) and part != n]
    margins = [capacities[i] if i in partial else 0 for i in range(x.ndim)]
    return fitted(x, list(map(max_dim, map(operator.add, x.shape, margins), capacities))), partial


def _joined(padder: Padder, parts: Sequence[Array], lengths: Dims, axis: int) -> Array:
    if not any(map(varies, lengths[:-1])):
        return lax.concatenate(parts, axis)
    whole = fitted_along(parts[0], axis, sum(part.shape[axis] for part in parts))
    for part, start in zip(parts[1:], accumulate(lengths)):  # Each covers the padding of the last.
        whole = lax.dynamic_update_slice_in_dim(
            whole, part, padder.true(start), axis, allow_negative_indices=False
        )
    return whole


@rule("concatenate")
def _concatenate(ctx: RuleContext, *parts: Array) -> Array:
    axis = ctx["dimension"]
    return _joined(ctx.padder, parts, [ctx.shape(i)[axis] for i in range(len(parts))], axis)


@rule("tile")
def _tile(ctx: RuleContext, x: Array) -> Array:
    for axis, (n, m) in enumerate(zip(ctx.shape(), ctx.result())):
        if n != m:
            x = _taken(x, axis, jnp.arange(ctx.padder.capacity(m)) % ctx.padder.true(n))
    return x


@rule("rev")
def _reverse(ctx: RuleContext, x: Array) -> Array:
    x = ctx.bind(x)
    for axis in ctx["dimensions"]:
        if varies(n := ctx.shape()[axis]):
            x = _window(x, axis, x.shape[axis] - ctx.padder.true(n), x.shape[axis])
    return x


@rule("pad")
def _pad(ctx: RuleContext, x: Array, value: Array) -> Array:
    padder, config = ctx.padder, ctx["padding_config"]
    ctx.require_fixed(*(gap for *_, gap in config), what="the gap")
    changed = [axis for axis, widths in enumerate(config) if tuple(widths) != (0, 0, 0)]
    x = ctx.filled(x, changed, value)
    for axis in changed:
        low, _, gap = config[axis]
        capacity = padder.capacity(ctx.result()[axis])
        spread = max_dim((x.shape[axis] - 1) * (gap + 1) + 1, 0)
        widths = [(0, 0, 0)] * x.ndim
        if not varies(low):
            widths[axis] = low, max_dim(capacity - low - spread, 0), gap
            x = lax.pad(x, value, widths)
        else:
            widths[axis] = capacity, capacity, gap
            x = lax.pad(x, value, widths)
            x = _window(x, axis, jnp.maximum(capacity - padder.true(low), 0), capacity, False)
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
def _reshape(ctx: RuleContext, x: Array) -> Array:
    padder, shape = ctx.padder, ctx.shape()
    if (order := ctx["dimensions"]) is not None:
        x, shape = lax.transpose(x, order), [shape[i] for i in order]
    if x.size == 0:
        return jnp.zeros(padder.padded_shape(ctx.result()), x.dtype)
    groups = list(_groups(shape, ctx.result()))
    x = lax.reshape(x, [math.prod(padder.padded_shape(old)) for old, _ in groups])
    for axis, (old, new) in enumerate(groups):
        padded_new = padder.padded_shape(new)
        capacity = math.prod(padded_new)
        if any(map(varies, [*old[1:], *new[1:]])):  # The padding lies between true elements.
            flat = _renumbered(jnp.arange(capacity), padded_new, [*map(padder.true, new)])
            x = _taken(
                x, axis, _renumbered(flat, [*map(padder.true, old)], padder.padded_shape(old))
            )
        else:
            x = fitted_along(x, axis, capacity)
    return lax.reshape(x, padder.padded_shape(ctx.result()))


def _renumbered(flat: Array, old: Sequence[int | Array], new: Sequence[int | Array]) -> Array:
    """Turn flat positions in an array of one shape into those of the same indices in another."""
    total = jnp.zeros_like(flat)
    stride: int | Array = 1
    for n, m in zip(old[:0:-1], new[:0:-1]):
        n = jnp.asarray(n, flat.dtype)
        total += lax.rem(flat, n) * stride
        flat, stride = lax.div(flat, n), stride * m
    return total + flat * stride


def _bounded(
    ctx: RuleContext, indices: Array, axes: Sequence[int], parts: Dims, clips: bool
) -> Array:
    """Return the starts of windows, with those beyond the true lengths clipped, or set to -1."""
    if not axes:
        return indices
    last = jnp.stack([jnp.asarray(ctx.padder.true(ctx.shape()[i] - parts[i]), int) for i in axes])
    indices = indices.astype(last.dtype)
    last = lax.expand_dims(last, range(indices.ndim - 1))
    return jnp.clip(indices, 0, last) if clips else jnp.where(indices > last, -1, indices)


@rule("gather")
def _gather(ctx: RuleContext, x: Array, indices: Array) -> Array:
    if ctx["mode"] not in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS):
        raise ctx.refusal(f"has no rule for padding in the mode {ctx['mode']}")
    parts, axes = ctx["slice_sizes"], ctx["dimension_numbers"].start_index_map
    if any(varies(ctx.shape()[axis]) or varies(parts[axis]) for axis in axes):
        indices = _bounded(ctx, indices, axes, parts, ctx["mode"] != Mode.FILL_OR_DROP)
    sizes = ctx.padder.padded_shape(parts)
    x, _ = _with_margin(x, sizes, ctx.shape(), parts)
    return ctx.bind(x, indices, slice_sizes=sizes, unique_indices=False, indices_are_sorted=False)


@rule("scatter scatter-add scatter-sub scatter-mul scatter-min scatter-max")
def _scatter(ctx: RuleContext, x: Array, indices: Array, updates: Array) -> Array:
    padder, numbers = ctx.padder, ctx["dimension_numbers"]
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = dict(zip((i for i in range(x.ndim) if i not in single), numbers.update_window_dims))
    parts = [ctx.shape(2)[windows[i]] if i in windows else 1 for i in range(x.ndim)]
    axes, clips = numbers.scatter_dims_to_operand_dims, ctx["mode"] == Mode.CLIP
    indices = _bounded(ctx, indices, axes, parts, clips)
    if (mask := padder.mask(ctx.shape(1), range(indices.ndim - 1))) is not None:
        if not axes:
            raise ctx.refusal("has no rule for padding without indices")
        indices = jnp.where(mask, indices.astype(int), -1)

    def scatter(x: Array, updates: Array) -> Array:
        options = {"mode": Mode.FILL_OR_DROP, "unique_indices": False, "indices_are_sorted": False}
        return ctx.bind(x, indices, updates, **options)

    x, partial = _with_margin(x, padder.padded_shape(parts), ctx.shape(), parts)
    mask = padder.mask(ctx.shape(2), [windows[axis] for axis in partial])
    if mask is None:
        return scatter(x, updates)
    if name := ctx.name.partition("-")[2]:
        return scatter(x, jnp.where(mask, updates, jnp.asarray(neutral(name, x.dtype), x.dtype)))
    if math.prod(indices.shape[:-1]) != 1 or ctx["update_jaxpr"] is not None:
        raise ctx.refusal("has no rule for padding where several windows vary")
    written = scatter(jnp.zeros(x.shape, bool), jnp.broadcast_to(mask, updates.shape))
    return jnp.where(written, scatter(x, updates), x)
