"""Hashable descriptions of arguments, which key the cache of compiled stages."""

import weakref
from collections.abc import Hashable, Sequence
from operator import call, is_
from typing import Any

import jax
import numpy as np

from jaxlinker.lowering.values import Value, to_device, to_host

# One entry for each argument: ``(shape, dtype)`` for a NumPy array, those with ``weak_type`` and
# the sharding for a JAX array, and ``(structure, signature of the leaves)`` for a pytree.
Signature = tuple[Any, ...]


def signature(values: Sequence[Value]) -> Signature:
    """Return the shapes, dtypes and placements of arrays or of pytrees of them."""
    return tuple([(x.shape, x.dtype) if type(x) is np.ndarray else _entry(x) for x in values])


class LastSignature:
    """Caches the signature of many unchanged arrays, such as weights, by weak references."""

    def __init__(self) -> None:
        self._last: tuple[list[weakref.ref[jax.Array]], Signature] = [], ()

    def of(self, values: Sequence[Value]) -> Signature:
        references, found = self._last
        if len(references) != len(values) or not all(map(is_, map(call, references), values)):
            found = signature(values)
            if all(isinstance(x, jax.Array) for x in values):  # Others could change in place.
                self._last = [*map(weakref.ref, values)], found
        return found


def array_signature(values: Sequence[Value]) -> Signature:
    """Like `signature`, with None for whatever is not a plain and concrete array."""
    return tuple([(x.shape, x.dtype) if type(x) is np.ndarray else _concrete(x) for x in values])


def _concrete(value: Value) -> Hashable:
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    return _entry(value) if is_concrete else None


def _entry(value: Value) -> Hashable:
    if isinstance(value, jax.Array):
        sharding = value.sharding if value.committed else None
        return value.shape, value.dtype, value.weak_type, sharding
    if isinstance(value, np.ndarray | np.generic):
        return value.shape, value.dtype
    if np.isscalar(value):
        return _entry(to_device(value))
    leaves, structure = jax.tree.flatten(value)
    if leaves and leaves[0] is value:
        raise TypeError(f"a {type(value).__name__} cannot be passed to compiled code")
    return structure, signature(leaves)


def is_numpy(entry: Any) -> bool:
    """Whether an entry of a signature describes a NumPy array."""
    return len(entry) == 2 and isinstance(entry[0], tuple)


def abstract(entry: Any) -> Any:
    """Return the ``ShapeDtypeStruct``, or the pytree of those, for one entry of a signature."""
    if not isinstance(entry[0], tuple):
        return jax.tree.unflatten(entry[0], map(abstract, entry[1]))
    shape, dtype, weak_type, sharding = (*entry, False, None)[:4]
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    return jax.ShapeDtypeStruct(shape, dtype, weak_type=weak_type, sharding=sharding)


class Frozen:
    """A private copy of a value that is compiled in, which compares by its contents."""

    def __init__(self, value: Value) -> None:
        if type(value) is np.ndarray:
            self.value = value.copy()
            self._key: Hashable = value.shape, value.dtype, value.tobytes()
        else:
            self.value = jax.tree.map(np.copy, to_host(value))
            leaves, structure = jax.tree.flatten(self.value)
            self._key = structure, *((x.shape, x.dtype, x.tobytes()) for x in leaves)

    def __repr__(self) -> str:
        return f"Frozen{self._key}"

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Frozen) and self._key == other._key
