"""The loss of connectionist temporal classification, with PyTorch's gradient."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics import varying


def ctc(
    log_probs: Array, targets: Array, steps: Array, counts: Array, blank: int, zero_infinity: bool
) -> Array:
    """Return each sequence's loss. `log_probs` has the axes time, batch and class.

    A sequence has `steps` frames and `counts` labels. `targets` has a row for each, or is all their
    labels in one vector.
    """
    if targets.ndim == 1:  # A target with more labels than frames has no alignment anyway.
        width = jax.core.min_dim(targets.shape[0], log_probs.shape[0])
        starts = jnp.cumsum(counts) - counts
        targets = targets.at[starts[:, None] + jnp.arange(width)].get(mode="clip")
    rows, width = targets.shape
    labels = jnp.where(jnp.arange(width) < counts[:, None], targets, blank)
    # The states of an alignment are the labels, with a blank before, between and after them.
    states = jnp.stack([jnp.full_like(labels, blank), labels], -1).reshape(rows, 2 * width)
    states = jnp.pad(states, ((0, 0), (0, 1)), constant_values=blank)
    is_frame = (jnp.arange(log_probs.shape[0])[:, None] < steps)[..., None]
    return _losses(*varying.alike((log_probs, states, is_frame, counts)), zero_infinity)


def _log_sum(terms: Array) -> Array:
    """``logsumexp`` over the first axis. Where all terms are -inf its gradient is zero."""
    peak = jax.lax.stop_gradient(terms.max(0))
    peak = jnp.where(jnp.isfinite(peak), peak, 0)
    total = jnp.exp(terms - peak).sum(0)
    return jnp.where(total == 0, -jnp.inf, jnp.log(jnp.where(total == 0, 1, total)) + peak)


def _shifted(x: Array, by: int, fill: float) -> Array:
    return jnp.pad(x, ((0, 0), (by, 0)), constant_values=fill)[:, : x.shape[1]]


def _over_alignments(log_probs: Array, states: Array, is_frame: Array, counts: Array) -> Array:
    """Return the negative logarithm of the total probability of all alignments."""
    emitted = jnp.where(is_frame, jnp.take_along_axis(log_probs, states[None], 2), 0)
    position, last = jnp.arange(states.shape[1]), 2 * counts[:, None]
    may_skip = states != _shifted(states, 2, -1)

    def step(reached: Array, frame: tuple[Array, Array]) -> tuple[Array, None]:
        skipping = jnp.where(may_skip, _shifted(reached, 2, -jnp.inf), -jnp.inf)
        arrived = _log_sum(jnp.stack([reached, _shifted(reached, 1, -jnp.inf), skipping]))
        return jnp.where(frame[1], arrived + frame[0], reached), None

    start = jnp.broadcast_to(jnp.where(position == 0, 0, -jnp.inf), states.shape)
    reached = varying.scan(step, start.astype(log_probs.dtype), (emitted, is_frame))[0]
    return -_log_sum(jnp.where((position == last) | (position == last - 1), reached, -jnp.inf).T)


@partial(jax.custom_jvp, nondiff_argnums=(4,))
def _losses(
    log_probs: Array, states: Array, is_frame: Array, counts: Array, zero_infinity: bool
) -> Array:
    losses = _over_alignments(log_probs, states, is_frame, counts)
    return jnp.where(zero_infinity & (losses == jnp.inf), 0, losses)


@_losses.defjvp
def _losses_jvp(
    zero_infinity: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """PyTorch adds the probabilities, which the gradient of a preceding ``log_softmax`` removes."""
    log_probs, states, is_frame, counts = primals
    losses, pull = jax.vjp(lambda x: _over_alignments(x, states, is_frame, counts), log_probs)
    slopes = pull(jnp.ones_like(losses))[0] + jnp.exp(log_probs)
    is_infinite = losses == jnp.inf
    slopes = jnp.where(is_infinite[:, None] | (log_probs == -jnp.inf), jnp.nan, slopes)
    is_zeroed = zero_infinity & is_infinite
    slopes = jnp.where(is_frame & ~is_zeroed[:, None], slopes, 0)
    return jnp.where(is_zeroed, 0, losses), (slopes * tangents[0]).sum((0, 2))
