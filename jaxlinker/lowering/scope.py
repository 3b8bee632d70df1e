"""What a running lowering can ask of the linker: checks, and sizes that depend on data."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxlinker.lowering.checks import FailedCheck, lesser, passed, renumbered, status_of
from jaxlinker.lowering.values import Array, Operand, Value, eagerly, is_known, is_traced, to_device


class Signal(Exception):
    """An exception that asks the linker to trace differently. A lowering must not catch it."""


class NeedsValue(Signal):
    """The lowering needs concrete values of the inputs at `positions`, or of all if it is empty."""

    def __init__(self, positions: Collection[int] = (), reason: str = "") -> None:
        super().__init__(reason)
        self.positions = positions


class NeedsSize(Signal):
    """`read_size` met a size that must be computed in an earlier stage."""

    def __init__(self, size: Operand) -> None:
        self.size = size


@dataclass(frozen=True)
class Scope:
    """The state of one trace, or of the body of one loop or branch inside it.

    `table` lists the run-time checks, and is None where no status can be returned. `statuses` holds
    their outcomes. `concrete` means that there is no trace, and lowerings get real arrays.
    `transformed` marks a trace with a table that may yet be differentiated, as a sampler's is.
    `repeated` marks a second trace that is made only for its checks. `stepwise` marks a
    gradient that is taken outside any compilation, where only derivatives are traced.
    """

    table: list[FailedCheck] | None = None
    checking: bool = False
    concrete: bool = False
    statuses: list[jax.Array] = field(default_factory=list)
    transformed: bool = False
    repeated: bool = False
    stepwise: bool = False

    @property
    def direct(self) -> bool:
        """Whether this is a direct call, which can end a stage and is never differentiated."""
        return self.table is not None and not self.transformed

    def status(self) -> Any:
        """Return the statuses of all recorded checks, combined into one."""
        return functools.reduce(lesser, self.statuses) if self.statuses else passed()

    def record(self, condition: Operand, check: FailedCheck, value: Operand | None = None) -> None:
        """Fail with `check` at run time unless all of `condition` holds."""
        if self.table is None:
            _note_dropped()
        else:
            self.statuses.append(status_of(condition, len(self.table), value))
            self.table.append(replace(check, where=check.where or current_step().describe()))

    def adopt(self, status: jax.Array, table: list[FailedCheck]) -> None:
        """Take over the status of a program that was compiled with a table of its own."""
        if self.table is not None:
            self.statuses.append(renumbered(status, len(self.table)))
            self.table.extend(table)


@dataclass(frozen=True)
class StepScope:
    """The state of one call of a lowering.

    `sizes` holds the results for its remaining calls of `read_size`, and is None where no stage can
    end. `measuring` means that it is called only to compute the next size. `may_mask` lets it
    return a `Masked` value. `describe` names its node. `resolve` turns a traced value into an array
    of symbolic sizes, if it was computed from those.
    """

    sizes: list[int] | None = None
    measuring: bool = False
    may_mask: bool = False
    describe: Callable[[], str] = str
    resolve: Callable[[Value], Value] = lambda value: value

    @property
    def is_measured(self) -> bool:
        """Whether the lowering must call `read_size`: if it did in one stage, it must in all."""
        return self.measuring or bool(self.sizes)


_NO_STEP = StepScope()
_current: ContextVar[tuple[Scope | None, StepScope]] = ContextVar("scope", default=(None, _NO_STEP))
_dropped: ContextVar[list[None] | None] = ContextVar("dropped", default=None)


def is_linked() -> bool:
    """Whether the linker called the running code."""
    return _current.get()[0] is not None


def current_scope() -> Scope:
    """Return the scope of the running lowering, or an empty one if the linker did not call it."""
    return _current.get()[0] or Scope()


def current_step() -> StepScope:
    return _current.get()[1]


@contextmanager
def entering(scope: Scope, step: StepScope = _NO_STEP) -> Iterator[Scope]:
    """Make `scope` and `step` the current ones."""
    token = _current.set((scope, step))
    try:
        yield scope
    finally:
        _current.reset(token)


@contextmanager
def counting_dropped() -> Iterator[list[None]]:
    """Yield a list that gets an item for each run-time check that is left out."""
    dropped: list[None] = []
    token = _dropped.set(dropped)
    try:
        yield dropped
    finally:
        _dropped.reset(token)


def _note_dropped() -> None:
    if (dropped := _dropped.get()) is not None:
        dropped.append(None)


def keeps_checks() -> bool:
    """Whether a lowering that has a run-time check should make it."""
    checking = current_scope().checking
    if not checking:
        _note_dropped()
    return checking


def is_concrete() -> bool:
    """Whether the lowering runs outside any trace, on concrete values."""
    return current_scope().concrete


def has_values() -> bool:
    """Whether the lowering's inputs have values, so that Python can loop and branch on them."""
    return current_scope().concrete or current_scope().stepwise


def require(
    condition: Operand,
    error: Callable[[str], BaseException] = AssertionError,
    message: str = "a check failed",
    value: Operand | None = None,
) -> None:
    """Raise `error(message)` unless all of `condition` is true, even if it is traced.

    A condition that is known at compile time is checked then, and any other in each call. Call this
    in the function that a lowering returns, and not inside a `jax.jit`, `jax.vmap` or `lax` loop of
    your own.

    Args:
        condition: A boolean array.
        error: The class of the exception.
        message: The message of the exception.
        value: An integer array that broadcasts with `condition`. One of its elements for which the
            condition is false replaces `{value}` in the message.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Half(jl.Op):
        ...     pass
        >>> @jl.jax_funcify.register(Half)
        ... def lower_half(op):
        ...     def half(n):
        ...         jl.require(n % 2 == 0, ValueError, "{value} is odd", n)
        ...         return n // 2
        ...     return half
        >>> n = jl.tensor("n", "int64", (None,))
        >>> jl.function([n], Half()(n))([4, 7])
        Traceback (most recent call last):
        ValueError: 7 is odd
        ...
    """
    check = FailedCheck(error, message, value is not None)
    if not (is_known(condition) or keeps_checks()):
        return
    if is_traced(condition):
        current_scope().record(condition, check, value)
    elif not np.all(condition):
        if value is not None:
            failed, values = np.broadcast_arrays(np.logical_not(condition), value)
            value = values[failed][0]
        raise check.failure(value)


def as_size(value: Value) -> Any:
    """Return an integer scalar as an int or a symbolic size, or else as the tracer that it is."""
    value = current_step().resolve(value)
    return value if is_traced(value) else np.asarray(value).item()


def read_size(measure: Callable[..., Array], *arrays: Value) -> int:
    """Compute a size from data, so that a lowering can use it in a shape.

    If the arrays are traced, the linker cuts the program in two: one jitted stage computes the
    size, and the next is compiled for it. List the arrays as `peek` inputs of a `jl.Lowering`, so
    that those known at compile time need no cut.

    Args:
        measure: A JAX function of the arrays that returns an integer scalar.
        *arrays: The data on which the size depends.

    Returns:
        `measure(*arrays)`, as a Python integer.

    Examples:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class DropZeros(jl.Op):
        ...     pass
        >>> @jl.jax_funcify.register(DropZeros)
        ... def lower_drop_zeros(op):
        ...     def drop_zeros(x):
        ...         size = jl.read_size(jnp.count_nonzero, x)
        ...         return jnp.extract(x != 0, x, size=size)
        ...     return jl.Lowering(drop_zeros, peek=[0])
        >>> x = jl.tensor("x", "float64", (None,))
        >>> print(jl.function([x], DropZeros()(x))([3, 0, 5]))
        [3. 5.]
    """
    step = current_step()
    if step.sizes:
        return step.sizes.pop(0)
    if current_scope().stepwise:
        arrays = jax.lax.stop_gradient(to_device(arrays))
    if is_traced(arrays):
        raise NeedsValue() if step.sizes is None else NeedsSize(measure(*to_device(arrays)))
    with eagerly():
        size = int(measure(*to_device(arrays)))
    if step.measuring:
        raise NeedsSize(np.int64(size))
    return size
