"""Ops that read or rearrange shapes."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from jaxlinker.graph import TensorType
from jaxlinker.ops.base import Op, Stack, Tensor, TensorLike, as_tensor

__all__ = [
    "broadcast_to", "concatenate", "expand_dims", "reshape", "shape_of", "squeeze", "stack",
    "transpose",
]  # fmt: skip

Axes = int | Sequence[int]


@dataclass(frozen=True)
class Shape(Op):
    """The shape of its input, as a vector."""


@dataclass(frozen=True)
class Reshape(Op):
    """Inputs: an array, then the new lengths as scalars or vectors."""


@dataclass(frozen=True)
class BroadcastTo(Op):
    """Inputs: an array, then the new lengths as scalars or vectors."""


@dataclass(frozen=True)
class Transpose(Op):
    """A permutation of the axes; None reverses them."""

    axes: tuple[int, ...] | None = None


@dataclass(frozen=True)
class ExpandDims(Op):
    """New axes of length one."""

    axes: tuple[int, ...]


@dataclass(frozen=True)
class Squeeze(Op):
    """Drops axes of length one; None drops them all."""

    axes: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Concatenate(Op):
    """Joins its inputs along an axis that they have."""

    axis: int = 0


def as_axes(axis: Axes) -> tuple[int, ...]:
    """Return one axis or several as a tuple."""
    return tuple(map(operator.index, axis if isinstance(axis, Sequence) else [axis]))


def as_lengths(shape: TensorLike) -> Sequence[TensorLike]:
    """Return a shape as inputs of a node: the items of a list or tuple, or else one vector."""
    return shape if isinstance(shape, list | tuple) else [shape]


def shape_of(x: TensorLike) -> Tensor:
    """Return the shape of `x` as a symbolic vector."""
    x = as_tensor(x)
    result = Shape()(x)
    if x.type is not None:
        result.type = TensorType("int64", (len(x.type.shape),))
    return result


def reshape(x: TensorLike, shape: TensorLike) -> Tensor:
    """Give `x` another shape, whose lengths may be symbolic; one may be -1."""
    return Reshape()(x, *as_lengths(shape))


def broadcast_to(x: TensorLike, shape: TensorLike) -> Tensor:
    """Broadcast `x` to a shape whose lengths may be symbolic."""
    return BroadcastTo()(x, *as_lengths(shape))


def transpose(x: TensorLike, axes: Axes | None = None) -> Tensor:
    """Permute the axes of `x`, or reverse them."""
    return Transpose(None if axes is None else as_axes(axes))(x)


def expand_dims(x: TensorLike, axis: Axes) -> Tensor:
    """Insert axes of length one."""
    return ExpandDims(as_axes(axis))(x)


def squeeze(x: TensorLike, axis: Axes | None = None) -> Tensor:
    """Drop axes of length one."""
    return Squeeze(None if axis is None else as_axes(axis))(x)


def concatenate(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join arrays along an axis that they have."""
    return Concatenate(axis)(*arrays)


def stack(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join arrays along a new axis."""
    return Stack(axis)(*arrays)
