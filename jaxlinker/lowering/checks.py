"""Run-time checks, and the one word in which a compiled function reports them.

A status is one int64: PASSED, or a check's number above the offending value. The least wins.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.errors import with_context
from jaxlinker.lowering.values import Operand

PASSED = np.iinfo(np.int64).max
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


def status_of(condition: Operand, number: int, value: Operand | None) -> jax.Array:
    """Return the status of the check at place `number` of a table."""
    code: Operand = np.int64((number << _VALUE_BITS) + _VALUE_OFFSET)
    if value is not None:
        clipped = jnp.clip(jnp.asarray(value).astype("int64"), -_VALUE_OFFSET, _VALUE_OFFSET - 1)
        code = clipped + code
    return jnp.min(jnp.where(condition, PASSED, code), initial=PASSED)


def renumbered(status: jax.Array, offset: int) -> jax.Array:
    """Return a status for a table that has `offset` more checks in front."""
    return jnp.where(status == PASSED, PASSED, status + np.int64(offset << _VALUE_BITS))


def check_number(status: jax.Array) -> jax.Array:
    """Return the place in its table of the check that a status other than PASSED stands for."""
    return status >> _VALUE_BITS


def failure_of(status: int, table: list[FailedCheck]) -> BaseException:
    """Return the exception that a status other than PASSED stands for."""
    number, value = divmod(status, 1 << _VALUE_BITS)
    check = table[number]
    return with_context(check.failure(value - _VALUE_OFFSET), check.where)
