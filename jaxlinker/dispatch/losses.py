"""Lowerings of losses."""

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.dispatch.registry import Lowering, jax_funcify
from jaxlinker.dispatch.scope import require
from jaxlinker.ops.losses import CtcLoss


def _log_sum(terms: list[Array]) -> Array:
    """logsumexp, with a gradient of zero and not NaN where every term is impossible."""
    stacked = jnp.stack(terms)
    top = lax.stop_gradient(stacked.max(0))
    impossible = top == -jnp.inf
    total = jnp.exp(stacked - jnp.where(impossible, 0, top)).sum(0)
    return jnp.log(jnp.where(impossible, 1, total)) + top


def _shifted(x: Array, places: int, fill: float) -> Array:
    return jnp.pad(x, [(0, 0), (places, 0)], constant_values=fill)[:, :-places]


def _ctc(log_probs: Array, labels: Array, steps: Array, lengths: Array, blank: int) -> Array:
    """The forward recursion of Graves et al. (2006), over labels with blanks around each."""
    count, longest = labels.shape
    path = jnp.full((count, 2 * longest + 1), blank, labels.dtype).at[:, 1::2].set(labels)
    may_skip = path != _shifted(path, 2, blank)
    running = jnp.arange(len(log_probs))[:, None] < steps
    log_probs = jnp.where(running[..., None], log_probs, 0)

    def step(alpha: Array, row: tuple[Array, Array]) -> tuple[Array, None]:
        skipped = jnp.where(may_skip, _shifted(alpha, 2, -jnp.inf), -jnp.inf)
        arrived = _log_sum([alpha, _shifted(alpha, 1, -jnp.inf), skipped])
        return jnp.where(
            row[1][:, None], arrived + jnp.take_along_axis(row[0], path, 1), alpha
        ), None

    start = jnp.full(path.shape, -jnp.inf, log_probs.dtype).at[:, 0].set(0)
    alpha = lax.scan(step, start, (log_probs, running))[0]
    ends = [x[jnp.arange(count), 2 * lengths] for x in (alpha, _shifted(alpha, 1, -jnp.inf))]
    # PyTorch's gradient includes that of the total probability, which log_softmax then cancels.
    total = jnp.where(running[..., None], jnp.exp(log_probs), 0).sum((0, 2))
    return total - lax.stop_gradient(total) - _log_sum(ends)


@jax_funcify.register(CtcLoss)
def lower_ctc_loss(op: CtcLoss) -> Lowering:
    def ctc_loss(log_probs: Array, targets: Array, steps: Array, lengths: Array) -> Array:
        times, count, classes = log_probs.shape
        steps, lengths, room = steps.ravel(), lengths.ravel(), targets.shape[-1]
        if not (0 <= op.blank < classes and len(steps) == len(lengths) == count):
            raise RuntimeError("blank must be a class, and each sequence needs both its lengths")
        require((steps >= 0) & (steps <= times), RuntimeError, "bad input length {value}", steps)
        used = lengths.sum() == room if targets.ndim == 1 else lengths <= room
        require((lengths >= 0) & used, RuntimeError, "the target lengths do not fit the targets")
        # No input can spell a target that is longer than itself.
        places = jnp.arange(min(room, times))
        if targets.ndim == 1:
            labels = targets[(jnp.cumsum(lengths) - lengths)[:, None] + places]
        else:
            labels = targets[:, : len(places)]
        labels = jnp.where(places < lengths[:, None], labels.astype(int), op.blank)
        require((labels >= 0) & (labels < classes), RuntimeError, "bad label {value}", labels)
        losses = _ctc(log_probs, labels, steps, jnp.minimum(lengths, len(places)), op.blank)
        return jnp.where(lengths > times, jnp.inf, losses)

    return Lowering(ctc_loss)
