"""Rules for the Ops that read, write and find elements."""

from collections.abc import Sequence
from dataclasses import replace
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from jaxlinker.dispatch.indexing import key_of, require_writable
from jaxlinker.graph import Node
from jaxlinker.linker.infer.nodes import Types, rule, shape
from jaxlinker.linker.infer.shapes import broadcast, require_fit
from jaxlinker.ops import indexing as ops
from jaxlinker.ops.inferred import Inferred, Shape

# A slice's bounds are `Inferred` or None.
_Entry: TypeAlias = Inferred | slice | EllipsisType | None
_INT64 = np.dtype("int64")


def _width(entry: _Entry) -> int:
    """Return the number of axes that an entry of a key consumes."""
    if isinstance(entry, Inferred):
        return len(shape(entry)) if entry.dtype == bool else 1
    return int(isinstance(entry, slice))


def _known(entry: slice) -> slice | None:
    """Return a slice with numbers for its bounds, if they are all known."""
    bounds = entry.start, entry.stop, entry.step
    for bound in filter(None, bounds):
        if bound.dtype.kind not in "biu" or bound.shape:
            raise TypeError(f"the bound of a slice must be an integer scalar, got {bound}")
    if any(bound and None in (bound.values or [None]) for bound in bounds):
        return None
    return slice(*(bound and bound.values[0] for bound in bounds))


def _index_shape(index: Inferred, covered: Shape, axis: int) -> Shape:
    """Return the shape that an integer array or a mask has as an index of these axes."""
    if index.dtype.kind not in "biu":
        raise IndexError(f"an index must be an integer or a boolean, got {index.dtype}")
    if index.dtype == bool:
        if any(None not in (n, m) and n != m for n, m in zip(shape(index), covered)):
            raise IndexError(
                f"a mask of shape {index.shape} does not match the axes {covered} that it indexes"
            )
        return (None,)
    position: Any = index.values[0] if index.values and index.shape == () else None
    if None not in (position, n := covered[0]) and n is not None and not -n <= position < n:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {n}")
    return shape(index)


def _indexed_shape(lengths: Shape, key: Sequence[_Entry]) -> Shape:
    """Return the shape of ``x[key]``, by NumPy's rules."""
    if (spare := len(lengths) - sum(map(_width, key))) < 0:
        rank = len(lengths)
        raise IndexError(f"too many indices: the array has {rank} axes, got {rank - spare}")
    if key.count(...) > 1:
        raise IndexError("an index can only have a single ellipsis")
    at = key.index(...) if ... in key else len(key)
    entries = [*key[:at], *[slice(None)] * spare, *key[at + 1 :]]
    kept: list[int | None] = []
    arrays: dict[int, Shape] = {}
    axis = 0
    for position, entry in enumerate(entries):
        covered = lengths[axis : axis + _width(entry)]
        if isinstance(entry, Inferred):
            arrays[position] = _index_shape(entry, covered, axis)
        elif isinstance(entry, slice):
            known, n = _known(entry), covered[0]
            kept.append(None if known is None or n is None else len(range(n)[known]))
        else:
            kept.append(1)
        axis += _width(entry)
    try:
        picked = broadcast(*arrays.values())
    except ValueError:
        shapes = list(arrays.values())
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together") from None
    is_adjacent = arrays and max(arrays) - min(arrays) + 1 == len(arrays)
    start = min(arrays) if is_adjacent and not min(arrays) < at <= max(arrays) else 0
    return (*kept[:start], *picked, *kept[start:])


@rule(ops.Index)
def infer_index(node: Node, x: Inferred, *inputs: Inferred) -> Inferred:
    key = key_of(node.op, inputs, slice)
    result = Inferred(x.dtype, _indexed_shape(shape(x), key), x.weak and x.shape != ())
    if x.values is None or len(shape(x)) != 1 or len(key) != 1:
        return result
    entry = key[0]  # As in ``x.shape[0]`` and ``x.shape[:-1]``.
    if isinstance(entry, slice) and (known := _known(entry)):
        return replace(result, values=x.values[known])
    if isinstance(entry, Inferred) and result.shape == () and None not in (entry.values or [None]):
        return replace(result, values=(x.values[entry.values[0]],))  # type: ignore[index]
    return result


@rule(ops.IndexPut)
def infer_index_put(node: Node, x: Inferred, values: Inferred, *indices: Inferred) -> Inferred:
    require_writable(values.dtype, values.weak, x.dtype)
    if len(indices) > 1 or not all(shape(x)):  # An index that selects nothing is not checked.
        indices = tuple(replace(i, values=None) for i in indices)
    key: list[_Entry] = [
        replace(i, dtype=np.dtype(bool)) if i.dtype == "uint8" else i for i in indices
    ]
    for position in node.op.whole:
        key.insert(position, slice(None))
    target = _indexed_shape(shape(x), key)
    require_fit(shape(values), (1,) * (len(shape(values)) - len(target)) + target)
    return Inferred(x.dtype, x.shape, doubtful=x.weak)


@rule(ops.ArgWhere)
def infer_argwhere(node: Node, x: Inferred) -> Inferred:
    return Inferred(_INT64, (None, len(shape(x))))


@rule(ops.Unique)
def infer_unique(node: Node, x: Inferred) -> Types:
    lengths: Shape = (None,)
    inverse = shape(x)
    if node.op.axis is not None:
        axis = normalize_axis_index(node.op.axis, len(shape(x)))
        lengths, inverse = (
            (*shape(x)[:axis], None, *shape(x)[axis + 1 :]),
            shape(x)[axis : axis + 1],
        )
    counts = Inferred(_INT64, (None,))
    return [Inferred(x.dtype, lengths, doubtful=x.weak), counts, Inferred(_INT64, inverse), counts]
