"""Reading and writing ``x[key]`` by NumPy's rules, with checks, for every front end.

A key is a sequence of slices, None, Ellipsis, and known or traced integer arrays and masks. Bounds
are known, except as `bounds` allows.
"""

import operator
from collections.abc import Sequence
from contextlib import suppress
from types import EllipsisType
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.lowering import bounds, masked
from jaxlinker.lowering.masked import Masked, NoFixedShape
from jaxlinker.lowering.scope import NeedsValue, current_step, read_size, require
from jaxlinker.lowering.values import Array, Operand, Value, cast, is_known, is_traced
from jaxlinker.numerics import indexing

Key = Sequence[Operand | slice | EllipsisType | None]
Entry = Array | slice  # An entry of a key after `_normalise`.
WHOLE = slice(None)


def make_slice(*parts: Operand | None) -> slice:
    """Return a slice from scalars and None, with Python ints for the known ones."""
    return slice(*map(_as_bound, parts))


def _as_bound(bound: Any) -> jax.Array | int | None:
    if getattr(bound, "dtype", None) == np.dtype(object):  # A symbolic length, in an export.
        return bound.item()
    return bound if bound is None or is_traced(bound) else operator.index(bound)


def _is_mask(entry: Entry) -> TypeGuard[Array]:
    return not isinstance(entry, slice) and entry.dtype == bool


def _width(entry: Entry | EllipsisType | None) -> int:
    """Return the number of axes that an entry of a key consumes."""
    if entry is None or isinstance(entry, EllipsisType):
        return 0
    return entry.ndim if _is_mask(entry) else 1


def _as_entry(entry: Any) -> Any:
    if entry is None or entry is Ellipsis or isinstance(entry, slice):
        return entry
    array = entry if is_traced(entry) else np.asarray(entry)
    if array.dtype.kind not in "biu":
        raise IndexError(f"an index must be an integer or a boolean, got {array.dtype}")
    return array


def _normalise(x: Array, key: Key) -> tuple[Any, list[Any]]:
    """Return `x` with the key's new axes, and a key of slices, integer arrays and traced masks."""
    entries = [_as_entry(entry) for entry in key]
    spare = x.ndim - sum(map(_width, entries))
    if spare < 0:
        raise IndexError(f"too many indices: the array has {x.ndim} axes, got {x.ndim - spare}")
    ellipses = [i for i, entry in enumerate(entries) if entry is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis")
    at = ellipses[0] if ellipses else len(entries)
    entries[at : at + 1] = [WHOLE] * spare
    result: list[Entry] = []
    axis = 0
    is_measured = current_step().is_measured  # If so, even a known mask needs `read_size`.
    for entry in entries:
        if _width(entry) == 0:
            x = x.reshape(*x.shape[:axis], 1, *x.shape[axis:])
            entry = WHOLE if entry is None else entry.reshape(1)
        if not _is_mask(entry):
            result.append(entry)
        elif entry.shape != (covered := x.shape[axis : axis + entry.ndim]):
            raise IndexError(
                f"a mask of shape {entry.shape} does not match the axes {covered} that it indexes, "
                f"from axis {axis} of an array of shape {x.shape}"
            )
        elif entry.size == 0:
            result.extend(np.zeros(0, int) for _ in entry.shape)
        else:
            result.extend(np.nonzero(entry) if is_known(entry) and not is_measured else [entry])
        axis += _width(entry)
    return x, result


def _arrays(key: list[Entry]) -> dict[int, Array]:
    """Return the entries that are not slices, by position."""
    return {i: entry for i, entry in enumerate(key) if not isinstance(entry, slice)}


def _lone_mask(key: list[Entry]) -> int | None:
    """Return the axis of a mask that is the key's only entry besides whole axes."""
    others = [i for i, entry in enumerate(key) if not isinstance(entry, slice) or entry != WHOLE]
    return others[0] if len(others) == 1 and _is_mask(key[others[0]]) else None


def _index_shape(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"index arrays of shapes {shapes} do not broadcast together") from None


def _check_symbolic_axis(index: Array, n: Any, axis: int) -> None:
    """Check known indices against a symbolic length at compile time, if JAX can decide that."""
    with suppress(jax.errors.InconclusiveDimensionOperation):
        if int(index.max()) >= n or int(index.min()) < -n:
            raise IndexError(f"an index is out of bounds for axis {axis} with size {n}")


def _checked(
    shape: tuple[int, ...], key: list[Entry], used: jax.Array | bool = True
) -> tuple[Any, ...]:
    """Require the indices of a key without masks to be in range where `used`, and return it."""
    empty = 0 in _index_shape([index.shape for index in _arrays(key).values()])
    result = []
    index: Any
    for axis, (index, n) in enumerate(zip(key, shape)):
        if not isinstance(index, slice):
            if jax.export.is_symbolic_dim(n):
                if is_known(index) and index.size and not empty:
                    _check_symbolic_axis(index, n, axis)
                index = jnp.asarray(index)
            index = cast(index, "int64")
            if not empty or index.ndim == 0:
                inside = (index >= -n) & (index < n)
                message = f"index {{value}} is out of bounds for axis {axis} with size {n}"
                always = used is True or index.ndim == 0
                require(inside if always else inside | ~used, IndexError, message, index)
            if is_known(index):
                index = np.where(index < 0, index + n, index)
                index = int(index) if index.ndim == 0 else index
        result.append(index)
    return tuple(result)


def take(x: Array, key: Key) -> Value:
    """Return ``x[key]``. With a traced mask or bound the result may be `Masked`."""
    x, entries = _normalise(x, key)
    traced = bounds.current.get()
    if traced and any(map(bounds.has_traced, entries)):
        if current_step().may_mask and (found := _slice_as_mask(traced, x, entries)):
            return masked.select(*found[:3])
        return _take_windows(traced, x, entries)
    axis = _lone_mask(entries)
    if axis is not None and current_step().may_mask:
        return masked.select(jnp.asarray(x), entries[axis], axis)
    plain: list[Entry] = []
    for entry in entries:
        if _is_mask(entry):
            plain.extend(jnp.nonzero(entry, size=read_size(jnp.sum, entry)))
        else:
            plain.append(entry)
    # The positions of a lone mask's true entries are in range.
    checked = _checked(x.shape, plain) if axis is None else tuple(plain)
    if is_known((x, checked)):
        return np.asarray(x[checked])
    return indexing.gather(jnp.asarray(x), checked)


def put(x: jax.Array, key: Key, values: Array | Masked, accumulate: bool = False) -> jax.Array:
    """Return `x` after ``x[key] = values``, or after ``np.add.at``. Dtypes must agree."""
    target, entries = _normalise(x, key)
    traced = bounds.current.get()
    if traced and any(map(bounds.has_traced, entries)):
        if (found := _slice_as_mask(traced, target, entries)) is None:
            raise NeedsValue
        part = _put_by_mask(*found[:3], values, accumulate)
        return put(target, found[3], part).reshape(x.shape)
    axis = _lone_mask(entries)
    if axis is not None:
        result = _put_by_mask(target, entries[axis], axis, values, accumulate)
    elif isinstance(values, Masked):
        raise NoFixedShape
    else:
        mixed = any(map(_is_mask, entries))
        plain = _pad_masks(target, entries, values) if mixed else _checked(target.shape, entries)
        values = _fit(values, indexing.result_shape(target.shape, plain))
        result = indexing.scatter(target, plain, values, accumulate)
    return result.reshape(x.shape)


def _take_windows(traced: bounds.Bounds, x: Array, key: list[Entry]) -> Array:
    for axis, entry in enumerate(key):
        if bounds.has_traced(entry):
            x = traced.window(jnp.asarray(x), entry, axis)
    return take(x, [WHOLE if bounds.has_traced(entry) else entry for entry in key])


def _slice_as_mask(
    traced: bounds.Bounds, x: Array, key: list[Any]
) -> tuple[jax.Array, jax.Array, int, list[Entry]] | None:
    """Split a key of slices and scalars into its first traced slice and the rest.

    Return ``x[rest]``, the slice as a mask, the axis of ``x[rest]`` that it covers, and `rest`.
    """
    at = next(i for i, entry in enumerate(key) if bounds.has_traced(entry))
    if any(index.ndim for index in _arrays(key).values()) or x.shape[at] == 0:
        return None
    rest = [*key[:at], WHOLE, *key[at + 1 :]]
    part, mask = _take_windows(traced, x, rest), traced.mask(key[at], x.shape[at])
    return jnp.asarray(part), mask, at - len(_arrays(key[:at])), rest


def _fit(values: Array, shape: tuple[int, ...]) -> Any:
    """Return `values` with the rank of `shape`, to which it must broadcast."""
    extra = max(values.ndim - len(shape), 0)
    padded = (1,) * (len(shape) - values.ndim) + values.shape[extra:]
    if any(n not in (1, m) for n, m in zip(values.shape[:extra] + padded, (1,) * extra + shape)):
        raise ValueError(
            f"values of shape {values.shape} do not broadcast to the indexed shape {shape}"
        )
    return values.reshape(padded)


def _length_from_end(values: Array, trailing: int) -> int:
    return values.shape[-1 - trailing] if values.ndim > trailing else 1


def _require_hits(hits: jax.Array | int, length: int) -> None:
    require(hits == length, ValueError, f"cannot write {length} values to {{value}} places", hits)


def _put_by_mask(
    x: jax.Array, mask: jax.Array, axis: int, values: Array | Masked, accumulate: bool
) -> jax.Array:
    rows = Masked(masked.merge_axes(x, axis, mask), mask, axis)
    shape, trailing = rows.data.shape, rows.data.ndim - axis - 1
    if isinstance(values, Masked):
        if values.mask is not mask or values.data.ndim - values.axis - 1 != trailing:
            raise NoFixedShape
        spread = _fit(values.data, shape)
    else:
        length = _length_from_end(values, trailing)
        spread = _fit(values, (*shape[:axis], length, *shape[axis + 1 :]))
        if length != 1:
            _require_hits(rows.count, length)
            if length == 0:
                return x
            spread = jnp.take(spread, jnp.cumsum(mask) - 1, axis, mode="clip")
    return jnp.where(rows.valid, rows.data + spread if accumulate else spread, rows.data)


def _pad_masks(x: Array, key: list[Entry], values: Array) -> tuple[Any, ...]:
    """Replace the traced masks of a mixed key by index arrays of fixed length.

    The length comes from the other indices or from the values. Failing that it is the most that
    the masks could select, and the surplus points outside the array, where writes are dropped.
    """
    arrays = _arrays(key)
    masks = [x for x in arrays.values() if _is_mask(x)]
    given = _index_shape([(1,), *(x.shape for x in arrays.values() if not _is_mask(x))])[-1]
    counts = jnp.stack([mask.sum() for mask in masks])
    hits: jax.Array | int = given
    if given == 1:
        hits = jnp.where((counts == 1).all(), 1, jnp.where(counts == 1, 0, counts).max())
    message = "a mask with {value} true entries does not broadcast with the other indices"
    require((counts == hits) | (counts == 1), IndexError, message, counts)

    adjacent = max(arrays) - min(arrays) + 1 == len(arrays)
    wanted = _length_from_end(values, len(key) - (max(arrays) + 1 if adjacent else len(arrays)))
    if given == 1 and wanted != 1:
        _require_hits(hits, wanted)
    length = next((n for n in (given, wanted) if n != 1), max(mask.size for mask in masks))
    used = jnp.arange(length) < hits
    plain: list[Entry] = []
    first = None
    for entry in key:
        if _is_mask(entry):
            first = len(plain)
            found = jnp.nonzero(entry, size=length)
            plain.extend(jnp.where(entry.sum() == 1, index[:1], index) for index in found)
        else:
            plain.append(entry)
    checked = list(_checked(x.shape, plain, used))
    assert first is not None
    checked[first] = jnp.where(used, checked[first], x.shape[first])
    return tuple(checked)


def take_masked(x: Masked, key: Sequence[Array | slice]) -> Value:
    """Return ``x[key]`` for scalars and slices, where the mask is on the first axis."""
    first, *rest = key
    if x.axis != 0:
        raise NoFixedShape
    data, count = take(x.data, [WHOLE, *rest]), x.count
    ranks = jnp.cumsum(x.mask) - 1
    if not isinstance(first, slice):
        index = cast(first, "int64")
        message = "index {value} is out of bounds for axis 0"
        require((index >= -count) & (index < count), IndexError, message, index)
        row = jnp.argmax(ranks == jnp.where(index < 0, index + count, index))
        return jax.lax.dynamic_index_in_dim(data, row, keepdims=False)
    if first.step not in (None, 1):
        raise NoFixedShape
    mask = x.mask.ravel()
    for bound, keeps in ((first.start, operator.ge), (first.stop, operator.lt)):
        if bound is not None:
            mask &= keeps(ranks, bound + count if bound < 0 else bound)
    return masked.select(data, mask, 0)
