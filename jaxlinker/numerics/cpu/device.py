"""Which kind of device a program is traced for, and which arrays the CPU's tunings apply to."""

import jax
from jax import Array

_TUNED_DTYPES = frozenset({"float32", "float64", "complex64", "complex128"})
LONG = 256


def platform() -> str:
    """Return the platform of JAX's default device, such as "cpu" or "gpu".

    Unlike ``jax.default_backend()``, this follows ``jax.default_device``.
    """
    device = jax.default_device.value or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def on_cpu() -> bool:
    """Whether JAX's default device is a CPU."""
    return platform() == "cpu"


def tunable(*arrays: Array) -> bool:
    """Whether these are unsharded arrays of known, non-zero size and full precision on a CPU."""
    return on_cpu() and all(
        array.dtype.name in _TUNED_DTYPES
        and all(isinstance(size, int) and size > 0 for size in array.shape)
        and jax.typeof(array).sharding.mesh.empty
        for array in arrays
    )


def is_long(array: Array) -> bool:
    """Whether this is a tunable array for which a kernel's arithmetic costs more than its start."""
    return tunable(array) and array.size >= LONG
