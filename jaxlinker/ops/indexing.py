"""Ops that read, write and find elements."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxlinker.ops.base import Op, Tensor, TensorLike

__all__ = ["IndexPut", "argwhere", "index", "index_put", "unique"]


@dataclass(frozen=True)
class Index(Op):
    """NumPy's ``x[key]``. Inputs: `x`, then the key's arrays and slice bounds in order.

    Each entry of `pattern` is "array", "new", "..." or a slice such as "a::c", in which a letter
    marks a bound that is given.
    """

    pattern: tuple[str, ...]


@dataclass(frozen=True)
class IndexPut(Op):
    """``torch.index_put``. Inputs: `x`, the values, then the indices that are not None.

    `whole` lists the positions, among all indices, of those that are None.
    """

    accumulate: bool = False
    whole: tuple[int, ...] = ()


@dataclass(frozen=True)
class ArgWhere(Op):
    """``numpy.argwhere``."""


@dataclass(frozen=True)
class Unique(Op):
    """``numpy.unique``: the sorted values, their first indices, the inverse and the counts."""

    axis: int | None = None

    n_outputs = 4


def as_index(entry: TensorLike) -> TensorLike:
    """Return an index, with integers as the dtype of an empty list."""
    return np.zeros(0, "int64") if isinstance(entry, list | tuple) and not entry else entry


def index(x: TensorLike, key: Any) -> Tensor:
    """Return ``x[key]`` by NumPy's rules; any part of the key may be symbolic."""
    pattern: list[str] = []
    inputs: list[TensorLike] = []
    for entry in key if isinstance(key, tuple) else (key,):
        if entry is None or entry is Ellipsis:
            pattern.append("new" if entry is None else "...")
        elif isinstance(entry, slice):
            bounds = {"a": entry.start, "b": entry.stop, "c": entry.step}
            pattern.append(":".join("" if v is None else k for k, v in bounds.items()))
            inputs.extend(v for v in bounds.values() if v is not None)
        else:
            pattern.append("array")
            inputs.append(as_index(entry))
    return Index(tuple(pattern))(x, *inputs)


def index_put(
    x: TensorLike,
    indices: Sequence[TensorLike | None],
    values: TensorLike,
    accumulate: bool = False,
) -> Tensor:
    """Return a copy of an array with values written to it, as `torch.index_put` does.

    It builds a `jl.ops.IndexPut`. Every form has a fixed shape, so it works under `jax.jit` with
    traced masks.

    Args:
        x: The array.
        indices: A tuple of integer arrays, boolean masks of any rank, or None for a whole axis. A
            `uint8` array counts as a mask.
        values: They broadcast to what is indexed, and are cast to the dtype of `x` unless they are
            an array of a higher kind.
        accumulate: Whether to add the values, once for each time that a position is named.

    Examples:
        >>> print(jl.function([], jl.index_put(jl.zeros(3), ([0, 0, 2],), 1, accumulate=True))())
        [2. 0. 1.]
    """
    if not isinstance(indices, list | tuple):
        raise TypeError("indices must be a tuple with one entry for each axis, such as (rows,)")
    if any(isinstance(entry, slice) or entry is Ellipsis for entry in indices):
        raise TypeError("indices are arrays, masks or None for a whole axis, not slices")
    whole = tuple(i for i, entry in enumerate(indices) if entry is None)
    given = [as_index(entry) for entry in indices if entry is not None]
    return IndexPut(bool(accumulate), whole)(x, values, *given)


def argwhere(x: TensorLike) -> Tensor:
    """Return the positions of the elements that are not zero, one row for each.

    Args:
        x: The array to search.

    Examples:
        >>> print(jl.function([], jl.argwhere([[0, 5]]))())
        [[0 1]]
    """
    return ArgWhere()(x)


def unique(x: TensorLike, axis: int | None = None) -> Tensor:
    """Return the sorted distinct values.

    Args:
        x: The array to search.
        axis: If given, whole slices along this axis are compared.

    Examples:
        >>> print(jl.function([], jl.unique([3, 1, 3]))())
        [1 3]
    """
    return Unique(axis)(x)[0]
