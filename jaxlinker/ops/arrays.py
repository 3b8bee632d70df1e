"""NumPy's and SciPy's functions that pick, pad or normalise the elements of an array."""

import operator
from dataclasses import dataclass, field

from jaxlinker.ops.base import Op, Tensor, TensorLike
from jaxlinker.ops.indexing import as_index
from jaxlinker.ops.shape import Axes, as_axes

__all__ = [
    "diag", "diagonal", "log_softmax", "pad", "softmax", "take", "take_along_axis", "trace", "tril",
    "triu",
]  # fmt: skip

_PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


@dataclass(frozen=True)
class ArrayFunction(Op):
    """The NumPy or SciPy function `name` of its inputs and the keywords `options`."""

    name: str
    options: tuple[tuple[str, object], ...] = ()
    results: int = field(default=1, repr=False)

    @property
    def n_outputs(self) -> int:
        return self.results

    def __repr__(self) -> str:
        return self.name


def applied(name: str, *inputs: TensorLike, **options: object) -> Tensor:
    """Return the one output of an `ArrayFunction`."""
    return ArrayFunction(name, tuple(options.items()))(*inputs)


def softmax(x: TensorLike, axis: Axes | None = None) -> Tensor:
    """Return exponentials that sum to one, as `scipy.special.softmax` does.

    Args:
        x: The scores.
        axis: The axes to normalise over. None means all, and not the last as in `jax.nn`.

    Examples:
        >>> print(jl.function([], jl.softmax([[0.0, 0.0], [9.0, 9.0]], axis=1))())
        [[0.5 0.5]
         [0.5 0.5]]
    """
    return applied("softmax", x, axis=None if axis is None else as_axes(axis))


def log_softmax(x: TensorLike, axis: Axes | None = None) -> Tensor:
    """Return the logarithm of `softmax`, without overflow or underflow.

    Args:
        x: The scores.
        axis: The axes to normalise over, or None for all.

    Examples:
        >>> print(jl.function([], jl.log_softmax([0.0, 1000.0]))())
        [-1000.     0.]
    """
    return applied("log_softmax", x, axis=None if axis is None else as_axes(axis))


def take(x: TensorLike, indices: TensorLike, axis: int | None = None) -> Tensor:
    """Return the elements at some positions of an axis. One out of range raises `IndexError`.

    Args:
        x: The array to read.
        indices: Integers of any shape. Negative ones count from the end.
        axis: The axis, or None to read the flattened array.

    Examples:
        >>> print(jl.function([], jl.take([[1, 2, 3]], [-1, 0], axis=1))())
        [[3 1]]
    """
    return applied(
        "take", x, as_index(indices), axis=None if axis is None else operator.index(axis)
    )


def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """Read each line along an axis at positions of its own. One out of range raises `IndexError`.

    Args:
        x: The array to read.
        indices: Integers with the rank of `x`, which broadcast with it along the other axes.
        axis: The axis, or None to read the flattened array.

    Examples:
        >>> print(jl.function([], jl.take_along_axis([[1, 2], [3, 4]], [[1], [0]], 1).ravel())())
        [2 3]
    """
    given = None if axis is None else operator.index(axis)
    return applied("take_along_axis", x, indices, axis=given)


def pad(
    x: TensorLike, pad_width: TensorLike, mode: str = "constant", constant_values: TensorLike = 0
) -> Tensor:
    """Add elements before and after each axis.

    Args:
        x: The array to pad.
        pad_width: One number, a pair `(before, after)`, or a pair for each axis; perhaps symbolic.
        mode: "constant", "edge", "reflect", "symmetric" or "wrap".
        constant_values: What the mode "constant" writes, in one of the forms of `pad_width`.

    Examples:
        >>> print(jl.function([], jl.pad([1, 2], (1, 2), mode="edge"))())
        [1 1 2 2 2]
    """
    if mode not in _PAD_MODES:
        raise ValueError(f"mode must be one of {_PAD_MODES}, got {mode!r}: use jl.lift(jnp.pad)")
    return applied("pad", x, pad_width, constant_values, mode=mode)


def tril(x: TensorLike, k: TensorLike = 0) -> Tensor:
    """Return matrices with zeros above a diagonal.

    Args:
        x: An array whose last two axes are matrices.
        k: The last diagonal to keep: 0 is the main one, and 1 lies above it. It may be symbolic.

    Examples:
        >>> print(jl.function([], jl.tril([[1, 2], [3, 4]]))())
        [[1 0]
         [3 4]]
    """
    return applied("tril", x, k)


def triu(x: TensorLike, k: TensorLike = 0) -> Tensor:
    """Return matrices with zeros below a diagonal.

    Args:
        x: An array whose last two axes are matrices.
        k: The first diagonal to keep: 0 is the main one, and 1 lies above it. It may be symbolic.

    Examples:
        >>> print(jl.function([], jl.triu([[1, 2], [3, 4]], 1))())
        [[0 2]
         [0 0]]
    """
    return applied("triu", x, k)


def diag(x: TensorLike, k: TensorLike = 0) -> Tensor:
    """Return a diagonal of a matrix, or the matrix that has a vector on a diagonal.

    Args:
        x: A matrix or a vector.
        k: The diagonal: 0 is the main one, and 1 lies above it. It may be symbolic.

    Examples:
        >>> print(jl.function([], jl.diag([1, 2]))())
        [[1 0]
         [0 2]]
    """
    return applied("diag", x, k)


def diagonal(x: TensorLike, offset: TensorLike = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return the diagonals of the matrices in an array, along a new last axis.

    Args:
        x: An array of two or more axes.
        offset: The diagonal: 0 is the main one, and 1 lies above it. It may be symbolic.
        axis1: The axis of the rows.
        axis2: The axis of the columns.

    Examples:
        >>> print(jl.function([], jl.diagonal([[1, 2], [3, 4]]))())
        [1 4]
    """
    return applied("diagonal", x, offset, axis1=operator.index(axis1), axis2=operator.index(axis2))


def trace(x: TensorLike, offset: TensorLike = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Return the sums of the diagonals that `diagonal` gives.

    Args:
        x: An array of two or more axes.
        offset: The diagonal: 0 is the main one, and 1 lies above it. It may be symbolic.
        axis1: The axis of the rows.
        axis2: The axis of the columns.

    Examples:
        >>> print(jl.function([], jl.trace([[1, 2], [3, 4]]))())
        5
    """
    return diagonal(x, offset, axis1, axis2).sum(-1)
