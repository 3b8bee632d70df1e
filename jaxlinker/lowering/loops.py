"""Loops whose steps may need values at compile time, shared by the front ends."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxlinker.lowering import bounds, control
from jaxlinker.lowering.scope import NeedsValue, has_values, is_concrete
from jaxlinker.lowering.values import Array, Value, canonical, is_known, to_device, to_host

Carry = TypeVar("Carry")
Step = Callable[[Carry, Sequence[Array]], tuple[Carry, list[Value]]]
_Rings = dict[int, jax.Array]
# The carry, the ring buffers, the number of steps so far, and whether to stop.
_UntilState = tuple[Carry, list[Array], jax.Array, jax.Array]
MAX_STEPS = 2**31 - 1
# Up to so many copies of a body compile quickly, and work on less data than masks do.
MAX_UNROLLED = 8


def scan(
    step: Step[Carry], init: Carry, sequences: Sequence[Array], length: int, reverse: bool = False
) -> tuple[Carry, list[Array]]:
    """Run ``carry, ys = step(carry, xs)`` along sequences of the given length, and stack the ys.

    A slice that ends at a position from a sequence or a carry becomes a mask if it can. Otherwise
    steps whose shapes change are traced one by one.
    """

    def rolled() -> tuple[Carry, list[Array]]:
        xs = to_device(list(sequences))
        return control.scan(step, to_device(init), xs, length=length, reverse=reverse)

    if not (has_values() and length):
        try:
            return rolled()
        except NeedsValue:
            if not length:
                raise
        if length > MAX_UNROLLED:
            with suppress(NeedsValue), bounds.allowed(windows=False):
                return rolled()
    if is_concrete():
        sequences = to_host(list(sequences))
    carry, rows = init, []
    for i in reversed(range(length)) if reverse else range(length):
        carry, ys = step(carry, [sequence[i] for sequence in sequences])
        rows.append(ys)
    return carry, stack_steps(rows[::-1] if reverse else rows)


def scan_tails(
    step: Step[Carry], init: Carry, sequences: Sequence[Array], length: int, kept: Sequence[int]
) -> tuple[Carry, list[Array]]:
    """Like `scan`, but return only the last ``kept[i]`` of each y, and store no others."""
    short = [i for i, count in enumerate(kept) if 0 < count < length]
    if short and not is_concrete():
        with suppress(NeedsValue):
            return _scan_into_ring_buffers(step, init, sequences, length, kept, short)
    carry, stacked = scan(step, init, sequences, length)
    return carry, [ys[max(length - count, 0) :] for ys, count in zip(stacked, kept)]


def _scan_into_ring_buffers(
    step: Step[Carry],
    init: Carry,
    sequences: Sequence[Array],
    length: int,
    kept: Sequence[int],
    short: list[int],
) -> tuple[Carry, list[Array]]:
    ys = _output_shapes(step, init, sequences)
    rings = {i: jnp.zeros((kept[i], *ys[i].shape), ys[i].dtype) for i in short}

    def ring_step(
        state: tuple[Carry, _Rings, jax.Array], xs: Sequence[Array]
    ) -> tuple[tuple[Carry, _Rings, jax.Array], list[Value]]:
        carry, rings, left = state
        carry, ys = step(carry, xs)
        # Counting down leaves the newest row at the end of each ring buffer.
        rings = {
            i: lax.dynamic_update_index_in_dim(ring, ys[i], kept[i] - 1 - left % kept[i], 0)
            for i, ring in rings.items()
        }
        return (carry, rings, left - 1), [None if i in rings else y for i, y in enumerate(ys)]

    start, xs = to_device([(init, rings, length - 1), list(sequences)])
    (carry, rings, _), stacked = control.scan(ring_step, start, xs, length=length)
    return carry, [rings[i] if i in rings else ys[: kept[i]] for i, ys in enumerate(stacked)]


def _output_shapes(
    step: Step[Carry], init: Carry, sequences: Sequence[Array]
) -> list[jax.ShapeDtypeStruct]:
    """Return the shapes and dtypes of one step's ys."""
    xs = [jax.ShapeDtypeStruct(x.shape[1:], canonical(x.dtype)) for x in sequences]
    return control.eval_shape(lambda *args: list(step(*args)[1]), to_device(init), xs)


def scan_until(
    step: Step[Carry],
    init: Carry,
    sequences: Sequence[Array],
    length: Array | int,
    fronts: Sequence[Array | None],
    sizes: Sequence[int],
) -> tuple[Carry, list[Array], jax.Array | int]:
    """Run steps until a step's last y is true, or `length` of them, which may be traced.

    Return the carry, a buffer for each other y, and the number of steps. Buffer i holds the initial
    rows ``fronts[i]``, if any, and then those of the steps, fitted to ``sizes[i]`` by `last_rows`.
    """
    if is_concrete():
        carry, sequences = init, to_host(list(sequences))
        rows: list[Sequence[Value]] = []
        while len(rows) < length and not (rows and rows[-1][-1]):
            carry, ys = step(carry, [sequence[len(rows)] for sequence in sequences])
            rows.append(ys)
        return carry, list(map(last_rows, fronts, stack_steps(rows), sizes)), len(rows)

    sequences = to_device(list(sequences))
    offsets = [0 if front is None else len(front) for front in fronts]
    blank = [jnp.zeros((0, *y.shape), y.dtype) for y in _output_shapes(step, init, sequences)]

    def advance(state: _UntilState[Carry]) -> _UntilState[Carry]:
        carry, rings, count, _ = state
        xs = [lax.dynamic_index_in_dim(x, count, keepdims=False) for x in sequences]
        carry, (*ys, stop) = step(carry, xs)
        rings = [
            lax.dynamic_update_index_in_dim(ring, y, (count + offset) % size, 0)
            for ring, y, offset, size in zip(rings, ys, offsets, sizes)
        ]
        return to_device((carry, rings, count + 1, stop))

    limit = min([int(length) if is_known(length) else MAX_STEPS, *map(len, sequences)])
    start = init, list(map(last_rows, fronts, blank, sizes)), jnp.zeros((), int), np.False_
    carry, rings, count, _ = control.while_loop(
        lambda state: (state[2] < length) & ~state[3], advance, to_device(start), limit
    )
    for i, (offset, size) in enumerate(zip(offsets, sizes)):
        if 1 < size < limit + offset:
            rings[i] = jnp.roll(rings[i], -jnp.maximum(count + offset, size), 0)
    return carry, rings, count


def last_rows(front: Array | None, rows: Array, size: int) -> Array:
    """Return the last `size` rows of `front` (or None) and `rows`, padded at the end with zeros."""
    missing = size - rows.shape[0]
    if missing <= 0:
        return rows[-missing:]
    parts = [rows] if front is None else [front[-missing:], rows]
    missing = size - sum(part.shape[0] for part in parts)
    parts.append(jnp.zeros((missing, *rows.shape[1:]), rows.dtype))
    return jnp.concatenate([part for part in parts if part.shape[0]])


def stack_steps(rows: Sequence[Sequence[Array]]) -> list[Array]:
    """Turn the outputs of each step into one array for each output."""
    stack = np.stack if is_concrete() else jnp.stack
    return [stack(column) for column in zip(*rows)]


def same_shapes(before: Carry, after: Carry) -> Carry:
    """Return `after`, the carry after a step. Raise `NeedsValue` if one of its shapes changed."""
    if not has_values() and jax.tree.map(np.shape, before) != jax.tree.map(np.shape, after):
        raise NeedsValue(reason="a carry changes its shape from step to step")
    return after
