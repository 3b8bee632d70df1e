"""Conversions between PyTensor's values and those that lowerings take, by PyTensor `Type`."""

import sys
from collections.abc import Sequence
from functools import singledispatch
from typing import TYPE_CHECKING, Any, TypeGuard

import jax
import numpy as np
from pytensor.graph import Type
from pytensor.scalar import ScalarType
from pytensor.tensor.random.type import AbstractRandomGeneratorType
from pytensor.tensor.type import DenseTensorType, TensorType
from pytensor.typed_list import TypedListType

from jaxlinker.lowering.values import Array, Value
from jaxlinker.pytensor import generators

if TYPE_CHECKING:
    from pytensor.xtensor.type import XTensorType


def is_xtensor(type: Type) -> TypeGuard["XTensorType"]:
    """Whether a Type is an `XTensorType`. Avoids importing its module, which loads xarray."""
    module = sys.modules.get("pytensor.xtensor.type")
    return module is not None and isinstance(type, module.XTensorType)


def is_dense(type: Type) -> bool:
    """Whether values of a Type are plain arrays."""
    return isinstance(type, DenseTensorType | ScalarType) or is_xtensor(type)


@jax.tree_util.register_static
class Opaque:
    """Wraps a value of a user's own Type, such as a string, as a static pytree node."""

    def __init__(self, data: object) -> None:
        self.data = data
        self._key = (type(data), data) if isinstance(data, str | bytes) else id(data)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and self._key == other._key


def _is_numeric(leaf: object) -> bool:
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind not in "OSU"
    if isinstance(leaf, int):
        return -(1 << 63) <= leaf < 1 << 63
    return isinstance(leaf, jax.Array | float | complex)


def unwrapped(value: Value) -> Value:
    """Return what an `Opaque` holds, and any other value as it is."""
    return value.data if isinstance(value, Opaque) else value


@singledispatch
def to_value(type: Type, data: object) -> Value:
    """Convert PyTensor's `data` to an array or a pytree of arrays, or else to an `Opaque`."""
    if is_xtensor(type):
        return _dense_to_value(type, data)
    try:
        return data if all(map(_is_numeric, jax.tree.leaves(data))) else Opaque(data)
    except ValueError:  # JAX cannot flatten a dict whose keys cannot be sorted.
        return Opaque(data)


def is_object(type: Type) -> bool:
    """Whether values of a Type are arbitrary Python objects, with no registered conversion."""
    return to_value.dispatch(type.__class__) is to_value.dispatch(object) and not is_xtensor(type)


@singledispatch
def from_value(type: Type, value: Value) -> Any:
    """Convert a concrete value back to PyTensor's form. Arrays are copied."""
    return _tensor_from_value(type, value) if is_xtensor(type) else unwrapped(value)


@to_value.register(TensorType)
@to_value.register(ScalarType)
def _dense_to_value(type: "TensorType | ScalarType | XTensorType", data: object) -> Array:
    return data if isinstance(data, jax.Array) else np.asarray(data, type.dtype)


@from_value.register(TensorType)
def _tensor_from_value(type: "TensorType | XTensorType", value: Array) -> np.ndarray:
    return np.array(value, type.dtype)


@from_value.register(ScalarType)
def _scalar_from_value(type: ScalarType, value: Array) -> object:
    return np.asarray(value, type.dtype)[()]


@to_value.register(TypedListType)
def _list_to_value(type: TypedListType, data: Sequence[object]) -> list[Value]:
    return [to_value(type.ttype, item) for item in data]


@from_value.register(TypedListType)
def _list_from_value(type: TypedListType, value: Sequence[Value]) -> list[object]:
    return [from_value(type.ttype, item) for item in value]


@to_value.register(AbstractRandomGeneratorType)
def _generator_to_value(
    type: AbstractRandomGeneratorType, data: np.random.Generator | Array
) -> Array:
    return generators.to_key(data) if isinstance(data, np.random.Generator) else data


@from_value.register(AbstractRandomGeneratorType)
def _generator_from_value(type: AbstractRandomGeneratorType, value: Array) -> np.random.Generator:
    return generators.from_key(np.asarray(value))


def from_update(type: Type, value: Value, previous: object) -> Any:
    """Like `from_value`, but a new generator gets the bit generator class of `previous`."""
    if isinstance(previous, np.random.Generator):
        return generators.from_key(np.asarray(value), previous)
    return from_value(type, value)
