"""What a running lowering can ask of the linker: checks, and sizes that depend on data."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.dispatch.values import is_known, is_traced, to_device

# A status is one int64: PASSED, or a check's number above the offending value. The least wins.
PASSED = np.iinfo(np.int64).max
_VALUE_BITS = 44
_VALUE_OFFSET = 1 << (_VALUE_BITS - 1)


class Signal(Exception):
    """A request to the linker, not a failure. A lowering must let it pass."""


class NeedsValue(Signal):
    """The lowering cannot go on with tracers: for the inputs at `positions`, or for any."""

    def __init__(self, positions: Collection[int] = (), reason: str = "") -> None:
        super().__init__(reason)
        self.positions = positions


class NeedsSize(Signal):
    """`read_size` met a size that must be computed in an earlier stage."""

    def __init__(self, size: Any) -> None:
        self.size = size


@dataclass(frozen=True)
class Check:
    """What to raise if a run-time check fails, and the description of its node."""

    error: Callable[[str], BaseException]
    message: str
    shows_value: bool = False
    where: str = ""

    def failure(self, value: Any) -> BaseException:
        """Return the exception for an offending value."""
        shown = self.message.replace("{value}", str(value)) if self.shows_value else self.message
        return self.error(shown)


@dataclass
class Scope:
    """The linker's side of one trace, or of one body of a loop or branch inside it.

    `table` is None where no status can be returned. `sizes` holds the answers for the current
    node's calls of `read_size`, and is None where no stage can end. `measuring` means
    that the next size is all that is asked of it. `may_mask` lets it return a `Masked` value.
    """

    table: list[Check] | None = None
    checking: bool = False
    eager: bool = False
    statuses: list[jax.Array] = field(default_factory=list)
    sizes: list[int] | None = None
    measuring: bool = False
    may_mask: bool = False
    describe: Callable[[], str] = str

    def status(self) -> Any:
        """Return all that was recorded, folded into one value."""
        return functools.reduce(jnp.minimum, self.statuses) if self.statuses else np.int64(PASSED)

    def record(self, condition: Any, check: Check, value: Any = None) -> None:
        """Fail with `check` at run time unless all of `condition` holds."""
        if self.table is None:
            return
        code: Any = np.int64((len(self.table) << _VALUE_BITS) + _VALUE_OFFSET)
        self.table.append(replace(check, where=check.where or self.describe()))
        if value is not None:
            code += jnp.clip(jnp.asarray(value).astype("int64"), -_VALUE_OFFSET, _VALUE_OFFSET - 1)
        self.statuses.append(jnp.min(jnp.where(condition, PASSED, code), initial=PASSED))

    def adopt(self, status: Any, table: list[Check]) -> None:
        """Take over the status of a program that was compiled with a table of its own."""
        if self.table is not None:
            shifted = status + np.int64(len(self.table) << _VALUE_BITS)
            self.table.extend(table)
            self.statuses.append(jnp.where(status == PASSED, PASSED, shifted))


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


def current_scope() -> Scope:
    """Return the scope of the running lowering, or an idle one if the linker did not call it."""
    return _scope.get() or Scope()


@contextmanager
def entering(scope: Scope) -> Iterator[Scope]:
    """Make `scope` the current one."""
    token = _scope.set(scope)
    try:
        yield scope
    finally:
        _scope.reset(token)


def is_eager() -> bool:
    """Whether the lowering runs outside any trace, on concrete values."""
    return current_scope().eager


def failure_of(status: int, table: list[Check]) -> BaseException:
    """Return the exception that a status other than PASSED stands for."""
    check = table[status >> _VALUE_BITS]
    value = (status & ((1 << _VALUE_BITS) - 1)) - _VALUE_OFFSET
    return with_context(check.failure(value), check.where)


def with_context(error: BaseException, context: str) -> BaseException:
    """Add to an exception's message, and keep its class."""
    if context and len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{error}\n{context}",)
    if context not in str(error):
        error.add_note(context)
    return error


def require(
    condition: Any,
    error: Callable[[str], BaseException] = AssertionError,
    message: str = "a check failed",
    value: Any = None,
) -> None:
    """Raise ``error(message)`` unless all of `condition` is true.

    A known condition is checked at compile time, and a traced one when the function is called.
    `value` is an integer array that broadcasts with `condition`; an offending element of it takes
    the place of ``{value}`` in the message.
    """
    scope, check = current_scope(), Check(error, message, value is not None)
    if not (is_known(condition) or scope.checking):
        return
    if is_traced(condition):
        scope.record(condition, check, value)
    elif not np.all(condition):
        if value is not None:
            failed, values = np.broadcast_arrays(np.logical_not(condition), value)
            value = values[failed][0]
        raise check.failure(value)


def read_size(measure: Callable[..., Any], *arrays: Any) -> int:
    """Return ``measure(*arrays)``, an integer scalar that decides a shape, as a Python int.

    If the arrays are traced, the linker computes it in a stage of its own and calls the lowering
    again. Declare them as `peek` inputs, so that known ones need no stage.
    """
    scope = current_scope()
    if scope.sizes:
        return scope.sizes.pop(0)
    if is_traced(arrays):
        raise NeedsValue() if scope.sizes is None else NeedsSize(measure(*to_device(arrays)))
    with jax.core.eval_context():
        size = int(measure(*to_device(arrays)))
    if scope.measuring and scope.sizes is not None:
        raise NeedsSize(np.int64(size))
    return size
