"""Gathers and scatters. A key has a slice, an int or an integer array for each axis.

Known indices are in range and not negative. Traced ones may be neither.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.cpu.selection import Selection

# Up to this many elements, an array is indexed as a flat one.
_MAX_FLAT_SIZE = 4096


def _length(n: int, part: slice) -> int:
    if any(map(jax.export.is_symbolic_dim, (n, part.start, part.stop))):
        return jax.eval_shape(lambda x: x[part], jax.ShapeDtypeStruct((n,), bool)).shape[0]
    return len(range(n)[part])


def result_shape(shape: tuple[int, ...], key: tuple[Any, ...]) -> tuple[int, ...]:
    """Return the shape of ``x[key]``."""
    arrays = [i for i, entry in enumerate(key) if not isinstance(entry, slice)]
    kept = [_length(n, entry) for n, entry in zip(shape, key) if isinstance(entry, slice)]
    at = arrays[0] if arrays and arrays[-1] - arrays[0] + 1 == len(arrays) else 0
    return (*kept[:at], *jnp.broadcast_shapes(*(np.shape(key[i]) for i in arrays)), *kept[at:])


def _is_traced(key: tuple[object, ...]) -> bool:
    return any(isinstance(entry, jax.Array) for entry in key)


def _flat_positions(x: jax.Array, key: tuple[Any, ...]) -> np.ndarray | None:
    """Return the indices of ``x[key]`` in ``x.ravel()``, or None if a `Selection` is slower."""
    plain = all(isinstance(i, int) or (isinstance(i, slice) and i.step in (None, 1)) for i in key)
    if plain or _is_traced(key) or not tunable(x):
        return None
    if x.ndim == 1 and isinstance(key[0], np.ndarray):
        return key[0]
    strided = all(isinstance(entry, int | slice) for entry in key)
    small = x.size <= _MAX_FLAT_SIZE and math.prod(result_shape(x.shape, key)) <= _MAX_FLAT_SIZE
    return np.arange(x.size).reshape(x.shape)[key] if small and not strided else None


def gather(x: jax.Array, key: tuple[Any, ...]) -> jax.Array:
    """Return ``x[key]``. An array index out of range reads NaN, and a scalar one is clamped."""
    shape = result_shape(x.shape, key)
    if x.size == 0 or 0 in shape:
        return jnp.zeros(shape, x.dtype)
    if (positions := _flat_positions(x, key)) is not None:
        selection = Selection(np.arange(positions.size), positions.ravel(), positions.size, x.size)
        return selection(x.ravel()).reshape(shape)
    if any(isinstance(entry, jax.Array) and entry.ndim for entry in key):
        return x.at[key].get(mode="fill")
    return x[key]


def scatter(x: jax.Array, key: tuple[Any, ...], values: jax.Array, accumulate: bool) -> jax.Array:
    """Write or add `values` at ``x[key]``. A write out of range is dropped."""
    if x.size == 0 or 0 in result_shape(x.shape, key):
        return x
    if all(isinstance(entry, slice) for entry in key) and result_shape(x.shape, key) == x.shape:
        # XLA aborts the process where it meets the reverse of a scatter over a whole array.
        whole = jnp.broadcast_to(values, x.shape).astype(x.dtype)[key]
        return x + whole if accumulate else whole
    if (positions := _flat_positions(x, key)) is not None:
        return _scatter_flat(x, positions, values, accumulate)
    place = x.at[key]
    add = place.max if x.dtype == bool else place.add  # For booleans, adding is a logical or.
    update = add if accumulate else place.set
    return update(values, mode="drop" if _is_traced(key) else "promise_in_bounds")


def _scatter_flat(
    x: jax.Array, positions: np.ndarray, values: jax.Array, accumulate: bool
) -> jax.Array:
    flat = jnp.broadcast_to(values, positions.shape).astype(x.dtype).ravel()
    targets, sources = positions.ravel(), np.arange(flat.size)
    if not accumulate:
        # The last value for a position stays, as in NumPy.
        targets, from_end = np.unique(targets[::-1], return_index=True)
        sources = flat.size - 1 - from_end
    if x.size > max(_MAX_FLAT_SIZE, flat.size):  # A few places of a long vector: work in place.
        place = x.at[targets]
        return place.add(flat) if accumulate else place.set(flat[sources])
    spread = Selection(targets, sources, x.size, flat.size)(flat).reshape(x.shape)
    if accumulate:
        return x + spread
    return jnp.where(np.bincount(targets, minlength=x.size).reshape(x.shape) > 0, spread, x)
