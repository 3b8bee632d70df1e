"""Which failures end a fit, and which only make the sampler reject a position.

While it tunes, a sampler tries extreme positions, at which a factorisation or an assertion may well
fail. If the log density is not finite there anyway, the position is only rejected. A bad index is
always fatal.
"""

from __future__ import annotations

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlinker.lowering.checks import PASSED, check_number
from jaxlinker.lowering.scope import Scope

# The status of one evaluation. engines/nutpie/adapter.ll knows these by their numbers.
OK, REJECTED, FATAL = range(3)


def status_of_checks(scope: Scope, logp: Array) -> Array | None:
    """Return the status of a traced evaluation, or None if `scope` has recorded no check."""
    if not scope.statuses:
        return None
    checks = scope.status()
    is_index = np.array([check.error is IndexError for check in scope.table or ()])
    is_fatal = jnp.take(is_index, check_number(checks), mode="clip") | jnp.isfinite(logp)
    return jnp.where(checks == PASSED, OK, jnp.where(is_fatal, FATAL, REJECTED)).astype("int64")


def status_of_error(
    error: Exception, position: np.ndarray, unchecked_logp: Callable[[], np.ndarray]
) -> int:
    """Return the status of a direct call of the log density that has raised."""
    if isinstance(error, IndexError):
        return FATAL
    # What an extreme position does to Python code.
    if isinstance(error, ArithmeticError | np.linalg.LinAlgError):
        return REJECTED
    # One of JAX's callbacks has raised, as Diffrax's do where a solver gives up. XLA keeps only the
    # text of such an error. PyMC's default backend rejects the position too.
    if "CpuCallback error" in str(error):
        return REJECTED
    # So far out, a positive parameter is zero or infinite.
    if not (abs(position) < np.log(np.finfo("float64").max)).all():
        return REJECTED
    try:
        return FATAL if np.isfinite(unchecked_logp()) else REJECTED
    except Exception:
        return FATAL
