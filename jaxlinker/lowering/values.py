"""Telling values that are known at compile time from those that live on the device."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any, TypeAlias, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, get_abstract_mesh, use_abstract_mesh
from numpy.typing import DTypeLike

# What is known at compile time, what may be traced, and either. A Python number is weakly typed.
Known: TypeAlias = np.ndarray
Traced: TypeAlias = jax.Array
Array: TypeAlias = Known | Traced
Operand: TypeAlias = Array | np.number | np.bool_ | bool | int | float | complex
# What a slot can hold: an operand, a `Masked` value, or a pytree such as a list or a sparse matrix.
Value: TypeAlias = Any

_HOST_TYPES = (np.ndarray, np.generic, bool, int, float, complex)


def is_known(value: object) -> bool:
    """Whether `value`, which may be a pytree, holds no JAX array."""
    if isinstance(value, _HOST_TYPES):
        return True
    if isinstance(value, jax.Array):
        return False
    return not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def is_traced(value: object) -> bool:
    """Whether `value`, which may be a pytree, holds a tracer."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


@contextmanager
def eagerly() -> Iterator[None]:
    """Compute on concrete arrays during a trace. JAX cannot on the mesh of a ``shard_map``."""
    is_mapped = get_abstract_mesh().manual_axes
    no_mesh = use_abstract_mesh(AbstractMesh((), ())) if is_mapped else nullcontext()
    with jax.core.eval_context(), no_mesh:
        yield


def to_host(value: Value) -> Value:
    """Return `value`, which holds no tracer, with NumPy arrays for its arrays and numbers."""
    arrays = (jax.Array, *_HOST_TYPES)
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, arrays) else x, value)


def to_device(value: Value) -> Value:
    """Return `value` with JAX arrays for its arrays and numbers."""
    if isinstance(value, jax.Array):
        return value
    return jax.tree.map(lambda x: jnp.asarray(x) if isinstance(x, _HOST_TYPES) else x, value)


def as_operand(value: Value) -> Value:
    """Like `to_device`, inside a trace. An array of one repeated element becomes a broadcast.

    JAX passes a large constant as an argument, which XLA can neither simplify nor leave unstored.
    """
    if type(value) is np.ndarray and value.size > 1 and value.dtype.kind in "biuf":
        bits = value.view(f"u{value.itemsize}")
        if bits.flat[0] == bits.flat[-1] == bits.flat[bits.size // 2] and bits.min() == bits.max():
            return jnp.full(value.shape, _guard_constant(value.flat[0]))
    return _guard_constant(value)


def _guard_constant(value: Value) -> Value:
    """Like `to_device`, with an optimization barrier on a constant whose square is out of range.

    Before JAX 0.12, XLA multiplies constant factors together first, so ``x * c * c`` overflows.
    """
    operand = to_device(value)
    is_float = isinstance(value, _HOST_TYPES) and jnp.issubdtype(operand.dtype, jnp.floating)
    if jax.__version_info__ >= (0, 12) or not is_float:
        return operand
    limit = jnp.finfo("float32" if operand.weak_type else operand.dtype).maxexp // 2 - 1
    is_extreme = (abs(np.frexp(value)[1]) >= limit).any()
    return jax.lax.optimization_barrier(operand) if is_extreme else operand


def namespace(*values: object) -> ModuleType:
    """Return NumPy if all values are known, so that the result is too, and else ``jax.numpy``."""
    return np if all(map(is_known, values)) else jnp


def canonical(dtype: DTypeLike) -> np.dtype:
    """Return `dtype`, or its 32-bit form if the caller of ``jax_fn`` has 64 bits off."""
    return jax.dtypes.canonicalize_dtype(dtype)


@overload
def cast(x: Traced, dtype: DTypeLike) -> Traced: ...
@overload
def cast(x: Known | np.generic | complex, dtype: DTypeLike) -> Known: ...
def cast(x: Operand | np.generic, dtype: DTypeLike) -> Array:
    """Convert an array as NumPy's ``astype`` does. A known value stays known."""
    if not isinstance(x, jax.Array):
        return np.asarray(x).astype(dtype, copy=False)
    target = canonical(dtype)
    if x.dtype == target and not x.weak_type:
        return x
    if x.dtype.kind == "c" and target.kind != "c":
        x = x != 0 if target.kind == "b" else x.real
    if x.dtype == bool and jnp.issubdtype(target, jnp.inexact):
        # XLA would turn a product with a converted boolean into a selection, and lose a NaN.
        x = x.astype("uint8")
    return jax.lax.convert_element_type(x, target)


def as_shape(parts: Sequence[Operand]) -> tuple[int, ...]:
    """Return known integer scalars and vectors as one tuple of lengths.

    In an export with a symbolic batch size, an array of objects holds symbolic lengths.
    """
    arrays = [np.asarray(part) for part in parts]
    for array in arrays:
        if array.ndim > 1 or (array.size and array.dtype.kind not in "iuO"):
            raise TypeError(f"a length must be an integer, got {array.dtype} {array}")
    return tuple(n for array in arrays for n in array.ravel().tolist())


def as_new_shape(parts: Sequence[Operand]) -> tuple[int, ...]:
    """Like `as_shape`, for an array to be made: no length may be negative."""
    shape = as_shape(parts)
    if any(n < 0 for n in shape):
        raise ValueError(f"negative dimensions are not allowed, got shape {shape}")
    return shape
