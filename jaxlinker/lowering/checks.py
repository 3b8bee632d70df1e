"""Run-time checks, and the status in which a compiled function reports them.

A status is one int64: PASSED, or a check's number in the high bits and the offending value in the
low ones. So the minimum of several is the first failure. Without ``jax_enable_x64`` it is the same
number as two uint32 words, the low one first.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.errors import with_context
from jaxlinker.lowering.values import Operand

PASSED = np.iinfo(np.int64).max
_PASSED_WORDS = np.array([PASSED], "<i8").view("<u4")
_VALUE_BITS = 44
_VALUE_OFFSET = 1 << (_VALUE_BITS - 1)


@dataclass(frozen=True)
class FailedCheck:
    """What to raise if a run-time check fails, and the description of its node."""

    error: Callable[[str], BaseException]
    message: str
    shows_value: bool = False
    where: str = ""

    def failure(self, value: object) -> BaseException:
        """Return the exception for an offending value."""
        shown = self.message.replace("{value}", str(value)) if self.shows_value else self.message
        return self.error(shown)


def passed() -> np.ndarray | np.int64:
    """Return the status that says that no check has failed."""
    return np.int64(PASSED) if jax.enable_x64.value else _PASSED_WORDS


def has_passed(status: jax.Array) -> jax.Array:
    return status == PASSED if jax.enable_x64.value else status[1] == _PASSED_WORDS[1]


def least(statuses: jax.Array) -> jax.Array:
    """Return the minimum of an array of statuses, which is the first failure."""
    if jax.enable_x64.value:
        return jnp.min(statuses, initial=PASSED)
    low, high = statuses[..., 0], statuses[..., 1]
    lowest = jnp.min(high, initial=_PASSED_WORDS[1])
    return jnp.stack([jnp.min(low, where=high == lowest, initial=_PASSED_WORDS[0]), lowest])


def lesser(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.minimum(a, b) if jax.enable_x64.value else least(jnp.stack([a, b]))


def to_words(status: jax.Array) -> jax.Array:
    """Return a status as two uint32 words, whatever ``jax_enable_x64`` says."""
    return jax.lax.bitcast_convert_type(status, np.uint32)


def from_words(words: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(words, np.int64) if jax.enable_x64.value else words


def status_of(condition: Operand, number: int, value: Operand | None) -> jax.Array:
    """Return the status of the check at index `number` of a table."""
    base = (number << _VALUE_BITS) + _VALUE_OFFSET
    if not jax.enable_x64.value:
        shown = jnp.asarray(0 if value is None else value)
        high = np.uint32(base >> 32) - (shown < 0).astype("uint32")
        words = jnp.stack([shown.astype("int32").astype("uint32"), high], -1)
        return least(jnp.where(jnp.expand_dims(condition, -1), _PASSED_WORDS, words))
    code: Operand = np.int64(base)
    if value is not None:
        clipped = jnp.clip(jnp.asarray(value).astype("int64"), -_VALUE_OFFSET, _VALUE_OFFSET - 1)
        code = clipped + code
    return least(jnp.where(condition, PASSED, code))


def renumbered(status: jax.Array, offset: int) -> jax.Array:
    """Return a status for a table that has `offset` more checks in front."""
    shift = np.array([offset << _VALUE_BITS], "<i8")
    moved = status + (shift[0] if jax.enable_x64.value else shift.view("<u4"))
    return jnp.where(has_passed(status), status, moved)


def check_number(status: jax.Array) -> jax.Array:
    """Return the index in its table of the check that a failed status reports."""
    return status >> _VALUE_BITS


def failure_of(status: int, table: list[FailedCheck]) -> BaseException:
    """Return the exception that a failed status reports."""
    number, value = divmod(status, 1 << _VALUE_BITS)
    check = table[number]
    return with_context(check.failure(value - _VALUE_OFFSET), check.where)
