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


def has_plain_shape(array: Array) -> bool:
    """Whether `array` is unsharded, not empty, and has no symbolic size."""
    is_sized = all(isinstance(size, int) and size > 0 for size in array.shape)
    return is_sized and jax.typeof(array).sharding.mesh.empty


def tunable(*arrays: Array) -> bool:
    """Whether the workarounds apply: on a CPU, to full-precision floats of a plain shape."""
    return on_cpu() and all(x.dtype.name in _TUNED_DTYPES and has_plain_shape(x) for x in arrays)


def is_long(array: Array) -> bool:
    """Whether `array` is `tunable`, and large enough that work on it outweighs a kernel launch."""
    return tunable(array) and array.size >= LONG
