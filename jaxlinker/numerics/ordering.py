"""Sorting and searching along the last axis. Results are indices, and NaN is the largest value."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics import varying


def _places(x: Array) -> Array:
    return lax.broadcasted_iota(np.int32, x.shape, x.ndim - 1)


def order(x: Array, descending: bool = False) -> Array:
    """A stable ``argsort``."""
    return jnp.argsort(x, axis=-1, descending=descending)


def top(x: Array, k: int, largest: bool) -> Array:
    """The indices of the `k` largest or smallest elements, in order."""
    if not jnp.issubdtype(x.dtype, jnp.floating) or not x.size:
        return order(x, largest)[..., :k]
    # XLA puts a NaN at one end or the other by its sign.
    keys = jnp.where(jnp.isnan(x), np.nan, x)
    return lax.top_k(keys if largest else -keys, k)[1]


def nanmedian(x: Array) -> Array:
    """The lower of the middle elements among those that are not NaN."""
    count = (~jnp.isnan(x)).sum(-1, keepdims=True)
    return jnp.take_along_axis(order(x), jnp.maximum(count - 1, 0) // 2, -1)


def median(x: Array) -> Array:
    """The lower of the middle elements, or the first NaN."""
    is_nan = jnp.isnan(x)
    middle = order(x)[..., (x.shape[-1] - 1) // 2, None]
    return jnp.where(is_nan.any(-1, keepdims=True), is_nan.argmax(-1, keepdims=True), middle)


def mode(x: Array) -> Array:
    """The last occurrence of the commonest value; of equally common values, the smallest."""
    positions = order(x)
    ranked, places = jnp.take_along_axis(x, positions, -1), _places(x)
    run_start = lax.cummax(jnp.where(ranked != jnp.roll(ranked, 1, -1), places, 0), x.ndim - 1)
    return jnp.take_along_axis(positions, (places - run_start).argmax(-1, keepdims=True), -1)


def running_extreme(x: Array, largest: bool) -> Array:
    """The indices of ``torch.cummax`` or ``torch.cummin``: of equal elements, the latest."""
    x = x.astype(np.uint8) if x.dtype == bool else x
    best = (lax.cummax if largest else lax.cummin)(x, x.ndim - 1)
    return lax.cummax(jnp.where((x == best) | jnp.isnan(x), _places(x), 0), x.ndim - 1)


def bisect(rows: Array, values: Array, right: bool) -> Array:
    """``searchsorted`` in each row: a value goes before or to the `right` of equal elements."""
    n = rows.shape[-1]

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = low + (high - low) // 2
        pivot = jnp.take_along_axis(rows, middle, -1, mode="clip")
        stays = (low == high) | (pivot > values if right else pivot >= values)
        return jnp.where(stays, low, middle + 1), jnp.where(stays, middle, high)

    low = jnp.zeros(values.shape, np.int32)
    return varying.fori_loop(0, n.bit_length(), halve, (low, low + n))[0] if n else low
