"""Loops whose steps may need values at compile time, shared by the front ends."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlinker.lowering import control
from jaxlinker.lowering.scope import NeedsValue, is_concrete
from jaxlinker.lowering.values import canonical, is_known, to_device, to_host

Step = Callable[[Any, Sequence[Any]], tuple[Any, Sequence[Any]]]
MOST_STEPS = 2**31 - 1


def scan(
    step: Step, init: Any, sequences: Sequence[Any], length: int, reverse: bool = False
) -> tuple[Any, list[Any]]:
    """Run ``carry, ys = step(carry, xs)`` along sequences of the given length, and stack the ys.

    Steps whose shapes change (a growing carry, or a window that ends at a position from a known
    sequence or carry) are traced one by one.
    """
    if not (is_concrete() and length):
        try:
            xs = to_device(list(sequences))
            return control.scan(step, to_device(init), xs, length=length, reverse=reverse)
        except NeedsValue:
            if not length:
                raise
    if is_concrete():
        sequences = to_host(list(sequences))
    carry, rows = init, []
    for i in reversed(range(length)) if reverse else range(length):
        carry, ys = step(carry, [sequence[i] for sequence in sequences])
        rows.append(ys)
    return carry, stack_steps(rows[::-1] if reverse else rows)


def scan_tails(
    step: Step, init: Any, sequences: Sequence[Any], length: int, kept: Sequence[int]
) -> tuple[Any, list[Any]]:
    """Like `scan`, but return only the last ``kept[i]`` of each y, and store no others."""
    short = [i for i, count in enumerate(kept) if 0 < count < length]
    if short and not is_concrete():
        with suppress(NeedsValue):
            return _scan_into_rings(step, init, sequences, length, kept, short)
    carry, stacked = scan(step, init, sequences, length)
    return carry, [ys[max(length - count, 0) :] for ys, count in zip(stacked, kept)]


def _scan_into_rings(
    step: Step,
    init: Any,
    sequences: Sequence[Any],
    length: int,
    kept: Sequence[int],
    short: list[int],
) -> tuple[Any, list[Any]]:
    ys = _first_layouts(step, init, sequences)
    rings = {i: jnp.zeros((kept[i], *ys[i].shape), ys[i].dtype) for i in short}

    def ring_step(state: Any, xs: Sequence[Any]) -> Any:
        carry, rings, left = state
        carry, ys = step(carry, xs)
        # Counting down leaves the newest row at the end of each ring.
        rings = {
            i: lax.dynamic_update_index_in_dim(ring, ys[i], kept[i] - 1 - left % kept[i], 0)
            for i, ring in rings.items()
        }
        return (carry, rings, left - 1), [None if i in rings else y for i, y in enumerate(ys)]

    start, xs = to_device([(init, rings, length - 1), list(sequences)])
    (carry, rings, _), stacked = control.scan(ring_step, start, xs, length=length)
    return carry, [rings[i] if i in rings else ys[: kept[i]] for i, ys in enumerate(stacked)]


def _first_layouts(step: Step, init: Any, sequences: Sequence[Any]) -> Any:
    """Return the shapes and dtypes of one step's ys."""
    xs = [jax.ShapeDtypeStruct(x.shape[1:], canonical(x.dtype)) for x in sequences]
    return control.layouts(lambda *args: list(step(*args)[1]), to_device(init), xs)


def scan_until(
    step: Step,
    init: Any,
    sequences: Sequence[Any],
    length: Any,
    fronts: Sequence[Any],
    sizes: Sequence[int],
) -> tuple[Any, list[Any], Any]:
    """Run steps until the last y of one is true, or for `length`, which may be traced.

    Return the carry, a buffer for each other y, and the number of steps. Buffer i holds the rows
    of ``fronts[i]`` (or None) and then those of the steps, fitted to ``sizes[i]`` by `last_rows`.
    """
    if is_concrete():
        carry, rows, sequences = init, list[Any](), to_host(list(sequences))
        while len(rows) < length and not (rows and rows[-1][-1]):
            carry, ys = step(carry, [sequence[len(rows)] for sequence in sequences])
            rows.append(ys)
        return carry, list(map(last_rows, fronts, stack_steps(rows), sizes)), len(rows)

    sequences = to_device(list(sequences))
    offsets = [0 if front is None else len(front) for front in fronts]
    blank = [jnp.zeros((0, *y.shape), y.dtype) for y in _first_layouts(step, init, sequences)]

    def advance(state: Any) -> Any:
        carry, rings, count, _ = state
        xs = [lax.dynamic_index_in_dim(x, count, keepdims=False) for x in sequences]
        carry, (*ys, stop) = step(carry, xs)
        rings = [
            lax.dynamic_update_index_in_dim(ring, y, (count + offset) % size, 0)
            for ring, y, offset, size in zip(rings, ys, offsets, sizes)
        ]
        return to_device((carry, rings, count + 1, stop))

    limit = min([int(length) if is_known(length) else MOST_STEPS, *map(len, sequences)])
    start = init, list(map(last_rows, fronts, blank, sizes)), jnp.zeros((), int), np.False_
    carry, rings, count, _ = control.while_loop(
        lambda state: (state[2] < length) & ~state[3], advance, to_device(start), limit
    )
    for i, (offset, size) in enumerate(zip(offsets, sizes)):
        if 1 < size < limit + offset:
            rings[i] = jnp.roll(rings[i], -jnp.maximum(count + offset, size), 0)
    return carry, rings, count


def last_rows(front: Any, rows: Any, size: int) -> Any:
    """Return the last `size` rows of `front` (or None) and `rows`. Zeros follow if they lack."""
    missing = size - rows.shape[0]
    if missing <= 0:
        return rows[-missing:]
    parts = [rows] if front is None else [front[-missing:], rows]
    missing = size - sum(part.shape[0] for part in parts)
    parts.append(jnp.zeros((missing, *rows.shape[1:]), rows.dtype))
    return jnp.concatenate([part for part in parts if part.shape[0]])


def stack_steps(rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Turn the outputs of each step into one array for each output."""
    stack = np.stack if is_concrete() else jnp.stack
    return [stack(column) for column in zip(*rows)]


def same_shapes(before: Any, after: Any) -> Any:
    """Return the carry `after` a step. If a shape changed, no compiled loop can hold it."""
    if not is_concrete() and jax.tree.map(np.shape, before) != jax.tree.map(np.shape, after):
        raise NeedsValue(reason="a carry changes its shape from step to step")
    return after
