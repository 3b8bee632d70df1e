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
    """Give an array another shape.

    Args:
        x: The array.
        shape: The new lengths. One may be -1, for whatever is left.

    Examples:
        >>> x = jl.tensor("x", "float32", (None, 1, 6))
        >>> jl.reshape(x, (x.shape[0], 2, 3)).static_shape
        (None, 2, 3)
    """
    return Reshape()(x, *as_lengths(shape))


def broadcast_to(x: TensorLike, shape: TensorLike) -> Tensor:
    """Repeat an array to fill a shape.

    Args:
        x: The array.
        shape: The new lengths.

    Examples:
        >>> x = jl.tensor("x", "float32", (None, 1, 6))
        >>> jl.broadcast_to(x, (4, 5, 6)).static_shape
        (4, 5, 6)
    """
    return BroadcastTo()(x, *as_lengths(shape))


def transpose(x: TensorLike, axes: Axes | None = None) -> Tensor:
    """Permute the axes of an array.

    Args:
        x: The array.
        axes: The old axes in their new order. None reverses them.

    Examples:
        >>> x = jl.tensor("x", "float32", (None, 1, 6))
        >>> jl.transpose(x).static_shape
        (6, 1, None)
    """
    return Transpose(None if axes is None else as_axes(axes))(x)


def expand_dims(x: TensorLike, axis: Axes) -> Tensor:
    """Insert axes of length one.

    Args:
        x: The array.
        axis: Their positions in the result.

    Examples:
        >>> x = jl.tensor("x", "float32", (None, 1, 6))
        >>> jl.expand_dims(x, -1).static_shape
        (None, 1, 6, 1)
    """
    return ExpandDims(as_axes(axis))(x)


def squeeze(x: TensorLike, axis: Axes | None = None) -> Tensor:
    """Drop axes of length one.

    Args:
        x: The array.
        axis: Which to drop. None drops all, so the rank is static only if every length is.

    Examples:
        >>> x = jl.tensor("x", "float32", (None, 1, 6))
        >>> jl.squeeze(x, 1).static_shape
        (None, 6)
    """
    return Squeeze(None if axis is None else as_axes(axis))(x)


def concatenate(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join arrays along an axis that they have.

    Args:
        arrays: Arrays whose other lengths are equal.
        axis: The axis.

    Examples:
        >>> x = jl.tensor("x", "float32", (None, 1, 6))
        >>> jl.concatenate([x, x], 2).static_shape
        (None, 1, 12)
    """
    return Concatenate(axis)(*arrays)


def stack(arrays: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join arrays along a new axis.

    Args:
        arrays: Arrays of one shape.
        axis: The position of the new axis.

    Examples:
        >>> x = jl.tensor("x", "float32", (None, 1, 6))
        >>> jl.stack([x, x]).static_shape
        (2, None, 1, 6)
    """
    return Stack(axis)(*arrays)
