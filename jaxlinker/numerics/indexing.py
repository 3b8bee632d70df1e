"""Gathers and scatters. A key has a slice, an int or an integer array for each axis.

Known indices are in range and not negative. Traced ones may be neither.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def _length(n: Any, part: slice) -> Any:
    if any(map(jax.export.is_symbolic_dim, (n, part.start, part.stop))):
        return jax.eval_shape(lambda x: x[part], jax.ShapeDtypeStruct((n,), bool)).shape[0]
    return len(range(n)[part])


def result_shape(shape: tuple[int, ...], key: tuple[Any, ...]) -> tuple[int, ...]:
    """Return the shape of ``x[key]``."""
    arrays = [i for i, entry in enumerate(key) if not isinstance(entry, slice)]
    kept = [_length(n, entry) for n, entry in zip(shape, key) if isinstance(entry, slice)]
    at = arrays[0] if arrays and arrays[-1] - arrays[0] + 1 == len(arrays) else 0
    return (*kept[:at], *jnp.broadcast_shapes(*(np.shape(key[i]) for i in arrays)), *kept[at:])


def _is_traced(key: tuple[Any, ...]) -> bool:
    return any(isinstance(entry, jax.Array) for entry in key)


def gather(x: jax.Array, key: tuple[Any, ...]) -> jax.Array:
    """Return ``x[key]``. An array index out of range reads NaN, and a scalar one is clamped."""
    shape = result_shape(x.shape, key)
    if x.size == 0 or 0 in shape:
        return jnp.zeros(shape, x.dtype)
    if any(isinstance(entry, jax.Array) and entry.ndim for entry in key):
        return x.at[key].get(mode="fill")
    return x[key]


def scatter(x: jax.Array, key: tuple[Any, ...], values: jax.Array, accumulate: bool) -> jax.Array:
    """Write or add `values` at ``x[key]``. A write out of range is dropped."""
    if x.size == 0 or 0 in result_shape(x.shape, key):
        return x
    place = x.at[key]
    # For booleans, adding is a logical or.
    update = place.set if not accumulate else place.max if x.dtype == bool else place.add
    return update(values, mode="drop" if _is_traced(key) else "promise_in_bounds")
