"""Loops whose steps may need values at compile time, shared by the front ends."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.dispatch import checked
from jaxlinker.dispatch.scope import NeedsValue, is_eager
from jaxlinker.dispatch.values import is_known, to_device, to_host

Step = Callable[[Any, Sequence[Any]], tuple[Any, Sequence[Any]]]


def scan(
    step: Step, init: Any, sequences: Sequence[Any], length: int, reverse: bool = False
) -> tuple[Any, list[Any]]:
    """Run ``carry, ys = step(carry, xs)`` along sequences of the given length, and stack the ys.

    Steps whose shapes depend on the position (a growing window) are traced one by one, which
    works if that position comes from a known sequence or carry.
    """
    if not (is_eager() and length):
        try:
            xs = to_device(list(sequences))
            return checked.scan(step, to_device(init), xs, length=length, reverse=reverse)
        except NeedsValue:
            if not length or not any(map(is_known, [*sequences, *jax.tree.leaves(init)])):
                raise
    if is_eager():
        sequences = to_host(list(sequences))
    carry, rows = init, []
    for i in reversed(range(length)) if reverse else range(length):
        carry, ys = step(carry, [sequence[i] for sequence in sequences])
        rows.append(ys)
    return carry, stack_steps(rows[::-1] if reverse else rows)


def stack_steps(rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Turn the outputs of each step into one array for each output."""
    stack = np.stack if is_eager() else jnp.stack
    return [stack(column) for column in zip(*rows)]


def same_shapes(before: Any, after: Any) -> Any:
    """Return the carry `after` a step. If a shape changed, no compiled loop can hold it."""
    if not is_eager() and jax.tree.map(np.shape, before) != jax.tree.map(np.shape, after):
        raise NeedsValue(reason="a carry changes its shape from step to step")
    return after
