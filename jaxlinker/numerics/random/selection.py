"""Draws of integers, categories, orders and subsets."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlinker.numerics import varying
from jaxlinker.numerics.random.bits import (
    Shape,
    computed_once,
    exponentials,
    positions,
    uniforms,
    widest,
    word_at,
)
from jaxlinker.numerics.random.interface import sampler

_LONGEST_LINEAR_SEARCH = 32
# Sorting costs about as much for each item as this many comparisons in a row.
_COMPARISONS_PER_ITEM = 200


def _up_to(key: Array, last: ArrayLike, shape: Shape) -> Array:
    """Unsigned integers from 0 to `last`, both included."""
    position = positions(shape)
    high, low = (computed_once(word_at(key, position, stream)) for stream in (0, 1))
    span = jnp.broadcast_to(jnp.asarray(last).astype(high.dtype) + 1, shape)
    # The whole part of span * 0.(high)(low). With two words, no span has a bias that can be seen.
    fraction = high * span
    carry = fraction + lax.mulhi(low, span) < fraction
    return jnp.where(span == 0, high, lax.mulhi(high, span) + carry)


@sampler(int, parameters=int)
def integers(key: Array, first: Array, last: Array, shape: Shape) -> Array:
    """Integers from `first` to `last`, both included. Unsigned 64-bit ones work by wrapping."""
    return first + _up_to(key, last - first, shape).astype(first.dtype)


def count_below(table: Array, values: Array) -> Array:
    """How many entries along the sorted last axis of `table` are less than each value."""
    method = "compare_all" if table.shape[-1] <= _LONGEST_LINEAR_SEARCH else "scan"
    search = functools.partial(jnp.searchsorted, method=method)
    return jnp.vectorize(search, signature="(n),()->()")(table, values)


@sampler(int, core_ndims=[1])
def categorical(key: Array, p: Array, shape: Shape) -> Array:
    """Indices along the last axis of `p`. What `p` lacks of 1 goes to the index past the end."""
    cumulative, total = jnp.cumsum(p, axis=-1), p.sum(axis=-1, keepdims=True)
    # Probabilities that miss 1 only by rounding, float32 ones above all, must not give that index.
    complete = abs(total - 1) < 1e-4
    cumulative = jnp.where(complete, cumulative / cumulative[..., -1:], cumulative)
    return count_below(cumulative, uniforms(key, shape))


def _sort_positions(*keys: Array) -> Array:
    index = lax.broadcasted_iota(np.int32, keys[0].shape, keys[0].ndim - 1)
    return lax.sort((*keys, index), num_keys=len(keys), is_stable=False)[-1].astype(widest(int))


def subset(key: Array, n: int | np.ndarray, count: int, shape: Shape = ()) -> Array:
    """`count` distinct integers below `n` in random order, along a new last axis.

    With `count` equal to `n` it is a permutation. An array `n` broadcasts to `shape`.
    """
    if not isinstance(n, np.ndarray | np.generic) and count * count > _COMPARISONS_PER_ITEM * n:
        # 64 bits for each item, since a tie would leave two items in their first order.
        position, words = positions((*shape, n)), 8 // widest(int).itemsize
        keys = [word_at(key, position, stream) for stream in range(words)]
        return _sort_positions(*keys)[..., :count]

    # Draw j is a rank among the n - j items left. Going backwards, each is put back in its place.
    order = np.arange(count)
    ranks = _up_to(key, np.expand_dims(n, -1) - 1 - order, (*shape, count)).astype(widest(int))

    def put_back(chosen: Array, draw: tuple[Array, Array]) -> tuple[Array, None]:
        j, rank = draw
        return chosen + ((order > j) & (chosen >= rank[..., None])), None

    draws = jnp.asarray(order), jnp.moveaxis(ranks, -1, 0)
    return varying.scan(put_back, ranks, draws, reverse=True)[0]


@sampler(int, core_ndims=[1])
def weighted_order(key: Array, weights: Array, shape: Shape) -> Array:
    """The order in which draws without replacement take the items along the last axis."""
    arrivals = jnp.log(exponentials(key, (*shape, weights.shape[-1]))) - jnp.log(weights)
    return _sort_positions(arrivals)
