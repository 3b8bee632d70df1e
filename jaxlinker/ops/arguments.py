"""Turning a value that a user passes into an array of a declared type, or refusing it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.graph import TensorType


def coerce(value: object, declared: TensorType, label: str) -> Any:
    """Return `value` as a NumPy or JAX array of the declared type.

    An array may be cast where no value can change. Python numbers have no dtype of their own, so
    they may also be rounded to a narrower float.
    """
    dtype = jax.dtypes.canonicalize_dtype(declared.dtype)
    if is_masked(value):
        raise TypeError(f"{label} is a masked array, whose mask would be lost: use .filled()")
    if isinstance(value, jax.Array):
        value = _words(value, declared, label) if is_key(value) else value
        array = _cast_on_device(value, dtype, label)
    else:
        array = _cast_on_host(value, np.dtype(declared.dtype), dtype, label)
    require_shape(array, declared, label)
    return array


def require_shape(
    array: np.ndarray | jax.Array | jax.ShapeDtypeStruct, declared: TensorType, label: str
) -> None:
    """Refuse an array whose rank or lengths are not the declared ones."""
    if array.ndim != len(declared.shape):
        raise TypeError(
            f"{label} has rank {array.ndim} (shape {array.shape}), "
            f"expected rank {len(declared.shape)} ({declared})"
        )
    if any(n is not None and n != m for n, m in zip(declared.shape, array.shape)):
        raise ValueError(f"{label} has shape {array.shape}, expected {declared.shape}")


def is_masked(value: object) -> bool:
    """Whether `value` is a masked array, or a list with one in it."""
    if not isinstance(value, list | tuple):
        return isinstance(value, np.ma.MaskedArray)
    return not set(map(type, value)) <= {bool, int, float} and any(map(is_masked, value))


def is_key(value: object) -> bool:
    """Whether `value` is a typed key, as ``jax.random.key`` makes."""
    is_extended = isinstance(value, jax.Array) and not isinstance(value.dtype, np.dtype)
    return is_extended and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)  # type: ignore[attr-defined]


def _words(key: jax.Array, declared: TensorType, label: str) -> jax.Array:
    words = jax.random.key_data(key)
    if declared.dtype != "uint32" or declared.shape[-1:] not in (words.shape, (None,)):
        raise TypeError(
            f"{label} is a {key.dtype} of shape {key.shape}, whose uint32 words have shape "
            f"{words.shape}, but {declared} is expected"
        )
    return words


def _lossy(label: str, found: np.dtype, dtype: np.dtype) -> TypeError:
    return TypeError(f"{label} has dtype {found}, expected {dtype}: the cast could lose data")


def _cast_on_device(value: jax.Array, dtype: np.dtype, label: str) -> np.ndarray | jax.Array:
    if value.dtype == dtype and not value.weak_type:
        return value
    if not isinstance(value, jax.core.Tracer):
        host = np.asarray(value)
        return _cast_on_host(host.tolist() if value.weak_type else host, dtype, dtype, label)
    if jnp.result_type(value, dtype) != dtype:
        raise _lossy(label, value.dtype, dtype)
    return value.astype(dtype)


def _cast_on_host(value: object, declared: np.dtype, dtype: np.dtype, label: str) -> np.ndarray:
    try:
        array = np.asarray(value)
        if array.dtype == object:  # A pandas table with nullable or mixed columns gives this.
            array = np.array(array.tolist()).reshape(array.shape)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{label} is not an array: {error}") from error
    if array.dtype == dtype:
        return array
    if not (jnp.issubdtype(array.dtype.newbyteorder("="), jnp.number) or array.dtype == bool):
        found = f"a {type(value).__name__} of dtype {array.dtype}"
        raise TypeError(f"{label} is {found}, expected numbers of dtype {declared}")
    untyped = type(value) in (bool, int, float, complex, list, tuple, range)
    if array.dtype.kind == "c" and dtype.kind != "c":
        raise _lossy(label, array.dtype, declared)
    if not (untyped or np.can_cast(array.dtype, declared)):
        raise _lossy(label, array.dtype, declared)
    with np.errstate(all="ignore"):
        result = array.astype(dtype)
        if array.dtype.kind in "fc" and jnp.issubdtype(dtype, jnp.inexact):
            kept = np.isfinite(result) == np.isfinite(array)
        else:
            kept = (result.real.astype(array.dtype) == array) & ((result.real < 0) == (array < 0))
    if not kept.all():
        lost = array[~kept].flat[0]
        raise TypeError(f"{label} holds the {array.dtype} {lost}, which {dtype} cannot represent")
    return result
