"""Rejection sampling of a whole array, at little more than the cost of the attempts it needs.

Proposing for the whole array until its last element is accepted would take some ten rounds, and
gathering the rejected ones costs XLA more than a round does. So a round proposes for a shorter
vector of lanes, and each lane moves on to its next element as soon as it has accepted one.
"""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlinker.numerics.cpu.device import on_cpu
from jaxlinker.numerics.random.bits import Shape, computed_once, positions, uniform_at, widest

Uniform = Callable[[], Array]
Proposal = Callable[..., tuple[Array, Array]]

# No sampler rejects more than four attempts in five, so only invalid parameters get this far.
_MAX_ATTEMPTS = 256
_STREAMS_PER_ATTEMPT = 4
# The first stream of a key that the attempts leave free. It saves a caller splitting the key.
SPARE_STREAM = (_MAX_ATTEMPTS + 1) * _STREAMS_PER_ATTEMPT
_LANE_BLOCK = 256
# Under vmap every round copies the result, so the number of rounds must stay bounded.
_MAX_ELEMENTS_PER_LANE = 64


def sample_by_rejection(
    key: Array, propose: Proposal, params: Sequence[Array], shape: Shape, needed: ArrayLike = True
) -> Array:
    """The first candidate of each element that is not rejected.

    `propose(uniform, *params)` works elementwise and returns (candidate, rejected); each call of
    `uniform()`, four at most, gives new draws. A comparison with NaN is false, so a NaN parameter
    is not rejected. If no element is `needed`, nothing is drawn and the result is zero.
    """
    size = math.prod(shape)
    draws = jnp.zeros(size, widest(float))
    if size == 0:
        return draws.reshape(shape)
    lanes = _count_lanes(size)
    end, stride = (jnp.asarray(n, np.uint32) for n in (size, lanes))

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        draws, position, attempts = state
        # An element's draws follow from its own position, however the lanes are laid out.
        counter = position if lanes < size else positions((size,))
        streams = (attempts * _STREAMS_PER_ATTEMPT + slot for slot in itertools.count())
        own = [_elements(p, shape, position if lanes < size else None) for p in params]
        candidate, rejected = propose(lambda: uniform_at(key, counter, next(streams)), *own)
        # One array for both results: XLA would compute the proposal again for a second one.
        candidate = computed_once(jnp.where(rejected, -jnp.inf, candidate))
        if lanes < size:
            draws = draws.at[position].set(candidate, mode="drop", unique_indices=True)
        else:
            draws = jnp.where(position < end, candidate, draws)
        again = (candidate == -jnp.inf) & (attempts < _MAX_ATTEMPTS)
        position = jnp.where(again | (position >= end), position, position + stride)
        return draws, position, jnp.where(again, attempts + 1, 0)

    start = positions((lanes,)) + jnp.where(jnp.any(needed), np.uint32(0), end)
    state = draws, start, jnp.zeros(lanes, np.uint32)
    return lax.while_loop(lambda state: state[1].min() < end, attempt, state)[0].reshape(shape)


def _elements(param: Array, shape: Shape, position: Array | None) -> Array:
    """The entries of `param`, broadcast to `shape`, at flat positions or else at all of them."""
    if param.size == 1:
        return param.reshape(())
    if position is None:
        return jnp.broadcast_to(param, shape).ravel()
    # Working out the index costs less than storing the broadcast array.
    index, step, stride = jnp.zeros_like(position), 1, 1
    for length, own_length in zip(reversed(shape), reversed(param.shape)):
        if own_length > 1:
            index += position // step % length * stride
        step, stride = step * length, stride * own_length
    # Stored, because a gather would keep XLA from vectorising the whole proposal.
    return computed_once(param.ravel().at[index].get(mode="clip"))


def _count_lanes(size: int) -> int:
    # On an accelerator a round costs about the same whatever its width.
    if not on_cpu() or jax.export.is_symbolic_dim(size):
        return size
    return min(size, _LANE_BLOCK * math.ceil(size / (_LANE_BLOCK * _MAX_ELEMENTS_PER_LANE)))
