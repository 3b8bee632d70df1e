"""Gathers, sums and joins on integer keys, in NumPy unless an operand is a JAX array."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlinker.numerics import varying
from jaxlinker.numerics.cpu.constant_matrix import ConstantMatrix
from jaxlinker.numerics.cpu.device import tunable

Array = np.ndarray | jax.Array
# Given a count that may be traced and an upper bound of it, return a fixed length that holds it.
Capacity = Callable[[Array, int], int]


def namespace(*arrays: object) -> ModuleType:
    """Return ``jax.numpy`` if any of the arrays is JAX's, and else NumPy."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def has_constant_form(x: Array, *structure: Array) -> TypeGuard[jax.Array]:
    """Whether `x` is best multiplied by a `ConstantMatrix` made of `structure`."""
    known = namespace(*structure) is np and structure[0].size > 0
    return known and isinstance(x, jax.Array) and tunable(x)


def _is_identity(positions: Array, length: int) -> bool:
    known = namespace(positions) is np and positions.size == length
    return known and np.array_equal(positions, np.arange(length))


def take(x: Array, positions: Array) -> Array:
    """Return rows of `x`. Known positions are in range, and traced ones are clipped."""
    xp, size = namespace(x, positions), len(positions)
    if not (len(x) and size):
        return np.zeros((size, *x.shape[1:]), x.dtype)
    if _is_identity(positions, len(x)):
        return x
    if has_constant_form(x, positions):
        rows = np.arange(size, dtype=np.int32)
        return ConstantMatrix(rows, np.asarray(positions), (size, len(x))) @ x
    return xp.take(x, positions, axis=0, mode="clip")


def segment_sum(x: Array, segments: Array, length: int) -> Array:
    """Return for each of `length` segments the sum of the rows of `x` that belong to it."""
    shape = (length, *x.shape[1:])
    if _is_identity(segments, length):
        return x
    if namespace(x, segments) is np or not x.size:
        total = np.zeros(shape, x.dtype)
        if x.size:
            np.add.at(total, segments, x)
        return total
    if has_constant_form(x, segments) and length <= 2 * len(x):
        columns = np.arange(len(x), dtype=np.int32)
        return ConstantMatrix(np.asarray(segments), columns, (length, len(x))) @ x
    return jnp.zeros(shape, x.dtype).at[segments].add(x, wrap_negative_indices=False)


def segment_count(segments: Array, length: int, counted: Array | None = None) -> Array:
    """Return how many members each segment has, of those that are `counted`."""
    ones = np.ones(len(segments), np.int32) if counted is None else counted.astype(np.int32)
    return segment_sum(ones, segments, length)


def first_members(segments: Array, length: int, counted: Array | None = None) -> Array:
    """Return the index of each segment's first `counted` member, or ``len(segments)`` if none."""
    xp, size = namespace(segments, counted), len(segments)
    positions = xp.arange(size)
    if counted is not None:
        positions = xp.where(counted, positions, size)
    first = xp.full(length, size, positions.dtype)
    if xp is jnp:
        return first.at[segments].min(positions)
    np.minimum.at(first, segments, positions)
    return first


def segment_ids(ends: Array, size: int) -> Array:
    """Return the segment of each of `size` positions. Those past `ends` join the last segment."""
    xp = namespace(ends)
    return xp.cumsum(segment_count(xp.clip(ends[:-1], 0, size), size + 1)[:size], dtype=np.int32)


def pair_keys(high: Array, low: Array, limits: tuple[int, int]) -> Array:
    """Return one integer for each pair of indices, which sorts as the pair does."""
    xp = namespace(high, low)
    dtype = np.int64 if xp is np else jax.dtypes.canonicalize_dtype(np.int64)
    if limits[0] * limits[1] > np.iinfo(dtype).max:
        hint = "" if dtype == np.int64 else ": call this inside `with jax.enable_x64(True):`"
        raise OverflowError(f"a sparse matrix has too many positions to number in {dtype}{hint}")
    return high.astype(dtype) * limits[1] + low.astype(dtype)


def stable_order(keys: Any) -> Array:
    """Return the permutation that sorts `keys`, and leaves equal ones in their order."""
    if namespace(keys) is np:
        return np.argsort(keys, kind="stable")
    if len(keys) < 2:
        return np.arange(len(keys))
    # XLA's sort is slow, and most matrices are in order already.
    positions = jnp.arange(len(keys), dtype=np.int32)
    in_order = jnp.all(keys[1:] >= keys[:-1])
    return varying.cond(in_order, lambda: positions, lambda: lax.sort_key_val(keys, positions)[1])


def _most_repeats(keys: Array) -> int:
    return int(np.unique(keys, return_counts=True)[1].max()) if namespace(keys) is np else len(keys)


def join(left: Array, right: Array, capacity: Capacity) -> tuple[Array, Array, Array | None]:
    """Return the positions of all pairs of equal keys, by left and then by right position.

    The third result tells pairs from padding, and is None if there is no padding.
    """
    if not (len(left) and len(right)):
        return np.zeros(0, np.int32), np.zeros(0, np.int32), None
    xp = namespace(left, right)
    order = stable_order(right)
    ordered = take(right, order)
    starts, stops = (xp.searchsorted(ordered, left, side=side) for side in ("left", "right"))
    ends = xp.cumsum(stops - starts, dtype=int)
    size = capacity(
        ends[-1], min(len(left) * _most_repeats(right), len(right) * _most_repeats(left))
    )
    places = xp.arange(ends[-1] if xp is np else size)
    from_left = segment_ids(ends, len(places))
    from_right = take(order, places + take(stops - ends, from_left))
    return from_left, from_right, None if xp is np else places < ends[-1]
