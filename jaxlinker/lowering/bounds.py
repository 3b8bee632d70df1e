"""Slices with traced bounds, which become a mask or a window of fixed length.

A mask is exact, so a loop or a batch tries masks before it is unrolled. A window that runs past the
end of its axis has no right value, so windows are the last resort under a caller's transformation.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.lowering.registry import Lowering
from jaxlinker.lowering.scope import NeedsValue, Scope, current_scope, entering, require
from jaxlinker.lowering.values import Value, as_operand, cast, eagerly, is_traced

# Test values for the scalars behind a slice's bounds, to see whether its length is constant.
_TRIALS = 0.3, 2.7, 9.1, 41.5, 1234.5, 987654.3
_INT32_MAX = 2**31 - 1


class Slicing(Lowering):
    """A lowering whose static inputs are bounds for `subscripts`, which may then be traced."""


class Bounds:
    """The slice masks of one trace, and how its integer scalars were computed.

    Tracers are keyed by ``id``, so each entry also holds its tracers to keep them alive.
    """

    def __init__(self, windows: bool) -> None:
        self._windows = windows
        self._masks: dict[Hashable, tuple[jax.Array, object]] = {}
        self._made: dict[int, tuple[Value, Callable[..., Value], Sequence[Value], int]] = {}

    def note(
        self,
        function: Callable[..., Value],
        inputs: Sequence[Value],
        arguments: Sequence[Value],
        outputs: Sequence[Value],
    ) -> None:
        """Record a step from scalars to integer scalars, so that `_bounds_at` can replay it.

        `arguments` are the `inputs` as `function` got them, where a known one may be a tracer.
        """
        if all(map(_is_scalar, arguments)):
            for x, argument in zip(inputs, arguments):
                if is_traced(argument) and not is_traced(x):
                    self._made[id(argument)] = argument, as_operand, [x], 0
            for position, y in enumerate(outputs):
                is_new = is_traced(y) and all(y is not x for x in arguments)
                if is_new and _is_scalar(y) and y.dtype.kind in "iu":
                    self._made.setdefault(id(y), (y, function, arguments, position))

    def mask(self, entry: slice, n: int) -> jax.Array:
        """Return the mask of a slice. Equal slices share one, so that `Masked` values combine."""
        scope, ends = current_scope(), (entry.start, entry.stop)
        key = id(scope), n, _step(entry), *((id(b),) if is_traced(b) else b for b in ends)
        if key not in self._masks:
            start, stop = _clamped(entry, n)
            at = jnp.arange(n)
            mask = (at >= start) & (at < stop) & ((at - start) % _step(entry) == 0)
            self._masks[key] = mask, (scope, ends)
        return self._masks[key][0]

    def window(self, x: jax.Array, entry: slice, axis: int) -> jax.Array:
        """Return a slice of constant length. It is all NaN if it runs past the end."""
        step, n = _step(entry), x.shape[axis]
        if not (self._windows and is_traced(entry.start) and is_traced(entry.stop)):
            raise NeedsValue
        starts, stops = zip(*(self._bounds_at(entry, trial) for trial in _TRIALS))
        spans = {
            (stop - start + _INT32_MAX) % 2**32 - _INT32_MAX for start, stop in zip(starts, stops)
        }
        if len(spans) > 1 or min(spans) < 1 or len(set(starts)) == 1:
            raise NeedsValue
        length = len(range(0, spans.pop(), step))
        start, stop = _clamped(entry, n)
        is_whole = jnp.maximum(stop - start + step - 1, 0) // step == length
        message = f"a traced slice must have its {length} elements, but that from {{value}} has not"
        require(is_whole, IndexError, message, entry.start)
        positions = jnp.where(is_whole, start + step * jnp.arange(length), n)
        return jnp.take(x, positions, axis, mode="fill")

    def _bounds_at(self, entry: slice, trial: float) -> tuple[int, int]:
        """Evaluate the bounds with test values for the traced scalars that they come from."""
        found: dict[int, Value] = {}

        def value(x: Value) -> Value:
            if not is_traced(x):
                return x
            if id(x) not in found and id(x) in self._made:
                _, function, arguments, position = self._made[id(x)]
                results = function(*map(value, arguments))
                found[id(x)] = results[position] if isinstance(results, list | tuple) else results
            if id(x) not in found:
                found[id(x)] = jnp.full(x.shape, trial * (1 + len(found) / 3)).astype(x.dtype)
            return found[id(x)]

        with eagerly(), entering(Scope(concrete=True)):
            return int(value(entry.start)), int(value(entry.stop))


current: ContextVar[Bounds | None] = ContextVar("bounds", default=None)


@contextmanager
def allowed(windows: bool = True) -> Iterator[None]:
    """Let the bounds of slices be traced. Without `windows`, a slice can only become a mask."""
    token = current.set(Bounds(windows))
    try:
        yield
    finally:
        current.reset(token)


def has_traced(entry: object) -> TypeGuard[slice]:
    """Whether an entry of a key is a slice with a traced bound."""
    return isinstance(entry, slice) and is_traced((entry.start, entry.stop, entry.step))


def _is_scalar(x: Value) -> bool:
    return np.isscalar(x) or (isinstance(x, jax.Array | np.ndarray) and x.shape in ((), (1,)))


def _step(entry: slice) -> int:
    if is_traced(entry.step) or (entry.step is not None and entry.step < 1):
        raise NeedsValue
    return entry.step or 1


def _clamped(entry: slice, n: int) -> tuple[jax.Array | int, jax.Array | int]:
    """Return the bounds as positions from 0 to `n`."""

    def position(bound: Any) -> jax.Array:
        # A known bound may stand for the end, and not fit 32 bits.
        bound = (
            cast(bound, "int64") if is_traced(bound) else max(min(bound, _INT32_MAX), -_INT32_MAX)
        )
        return jnp.clip(jnp.where(bound < 0, bound + n, bound), 0, n)

    start, stop = entry.start, entry.stop
    return 0 if start is None else position(start), n if stop is None else position(stop)
