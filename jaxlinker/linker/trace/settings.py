"""Keeping JAX's strict settings, which are meant for the caller's own code, out of a graph's.

A graph promotes and broadcasts by its front end's rules, takes NumPy arrays, and may make a NaN
that it then drops.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import jax

from jaxlinker.linker.trace import nans

_RANK, _DTYPE = jax.numpy_rank_promotion, jax.numpy_dtype_promotion
_NANS, _INFS = jax.debug_nans, jax.debug_infs
_INWARD, _OUTWARD = jax.transfer_guard_host_to_device, jax.transfer_guard_device_to_host
_ACROSS = jax.transfer_guard_device_to_device
_OPEN = (None, "allow")


def are_strict() -> bool:
    """Whether `lenient` would change anything. Asking costs far less than entering it."""
    return (
        _NANS.value
        or _INFS.value
        or _RANK.value != "allow"
        or _DTYPE.value != "standard"
        or _INWARD.value not in _OPEN
        or _OUTWARD.value not in _OPEN
        or _ACROSS.value not in _OPEN
    )


@contextmanager
def standard() -> Iterator[None]:
    """Put JAX's defaults for promotion and transfers back."""
    with _RANK("allow"), _DTYPE("standard"), jax.transfer_guard("allow"):
        yield


@contextmanager
def lenient(search: bool = True) -> Iterator[None]:
    """Like `standard`, and turn ``jax.debug_nans`` and ``jax.debug_infs`` off.

    With `search`, those of them that were on still apply to the results of a call.
    """
    tests = [test for test, setting in (("isnan", _NANS), ("isinf", _INFS)) if setting.value]
    with standard(), _NANS(False), _INFS(False), nans.looking_for(*tests if search else ()):
        yield
