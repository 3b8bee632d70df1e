"""Rejection sampling of a whole array, at little more than the cost of the attempts it needs.

Proposing for the whole array until its last element is accepted would take some ten rounds, and
gathering the rejected ones costs XLA more than a round does. So a round proposes for a shorter
vector of lanes, and each lane moves on to its next element as soon as it has accepted one.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxlinker.numerics import varying
from jaxlinker.numerics.cpu.device import on_cpu
from jaxlinker.numerics.random.bits import Shape, computed_once, positions, uniform_at, widest

Proposal = Callable[..., tuple[Array, Array]]

# No sampler rejects more than four attempts in five, so only invalid parameters get this far.
_MAX_ATTEMPTS = 256
# The first stream of a key that the attempts leave free. It saves a caller splitting the key.
SPARE_STREAM = 2 * _MAX_ATTEMPTS
# XLA finds the least of so many numbers in one kernel.
_LANE_BLOCK = 32
# Under vmap every round copies the result, so the number of rounds must stay bounded.
_MAX_ELEMENTS_PER_LANE = 64
_FINISHED = np.uint32(2**32 - 1)


def sample_by_rejection(
    key: Array, propose: Proposal, params: Sequence[Array], shape: Shape, needed: ArrayLike = True
) -> Array:
    """The first candidate of each element that is not rejected.

    `propose(u, v, *params)` works elementwise on two uniform draws, and returns (candidate,
    rejected). A comparison with NaN is false, so a NaN parameter is not rejected. If no element is
    `needed`, nothing is drawn and the result is zero.
    """
    size = math.prod(shape)
    draws = jnp.zeros(size, widest(float))
    if size == 0:
        return draws.reshape(shape)
    fewer = _count_lanes(size)
    lanes, is_whole = fewer or size, fewer is None
    end, stride = _word(size), _word(lanes)

    def position_of(progress: Array) -> Array:
        return positions((lanes,)) + progress // _MAX_ATTEMPTS * stride

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        # A lane's progress counts its finished elements, and the attempts at the present one. XLA
        # compiles a kernel for each array of the state, and for each scalar that it can hoist.
        draws, (own_key, progress) = state[0], lax.optimization_barrier((key, state[1]))
        running, attempts = progress != _FINISHED, progress % _MAX_ATTEMPTS
        position = jnp.where(running, position_of(progress), end)
        # An element's draws follow from its own position, however the lanes are laid out.
        u, v = uniform_at(own_key, position, 2 * attempts + positions((2, 1)))
        own = [_elements(p, shape, None if is_whole else position) for p in params]
        candidate, rejected = propose(u, v, *own)
        # One array for both results: XLA would compute the proposal again for a second one.
        candidate = computed_once(jnp.where(rejected, -jnp.inf, candidate))
        if is_whole:
            draws = jnp.where(running, candidate, draws)
        else:
            draws = draws.at[position].set(candidate, mode="drop")
        after = jnp.where(candidate == -jnp.inf, progress, progress | (_MAX_ATTEMPTS - 1)) + 1
        return draws, jnp.where(running & (position_of(after) < end), after, _FINISHED)

    start = jnp.where(jnp.any(needed) & (positions((lanes,)) < end), np.uint32(0), _FINISHED)
    state = varying.while_loop(lambda state: state[1].min() < _FINISHED, attempt, (draws, start))
    return state[0].reshape(shape)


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
            index += position // _word(step) % _word(length) * _word(stride)
        step, stride = step * length, stride * own_length
    # Stored, because a gather would keep XLA from vectorising the whole proposal.
    return computed_once(param.ravel().at[index].get(mode="clip"))


def _word(size: int) -> Array:
    return jnp.asarray(size, np.uint32)


def _count_lanes(size: int) -> int | None:
    """Return the number of lanes, or None if each element has its own."""
    if not on_cpu():  # On an accelerator a round costs about the same whatever its width.
        return None
    if jax.export.is_symbolic_dim(size):  # The rounds then end with the true size, not the padded.
        return _LANE_BLOCK
    lanes = _LANE_BLOCK * math.ceil(size / (_LANE_BLOCK * _MAX_ELEMENTS_PER_LANE))
    return None if size <= lanes else lanes
