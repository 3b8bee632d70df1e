"""Lowerings of Ops that read, write and find elements."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.lowering import subscripts
from jaxlinker.lowering.bounds import Slicing
from jaxlinker.lowering.masked import Masked, NoFixedShape
from jaxlinker.lowering.registry import EVERY_INPUT, Lowering, from_position, jax_funcify
from jaxlinker.lowering.scope import read_size
from jaxlinker.lowering.values import Array, Value, cast, is_traced
from jaxlinker.ops.indexing import ArgWhere, Index, IndexPut, Unique


def key_of(op: Index, inputs: Sequence[Any], make_slice: Callable[..., slice]) -> list[Any]:
    """Return the key that an `Index` makes of its inputs after the first."""
    rest = iter(inputs)
    key: list[object] = []
    for entry in op.pattern:
        if ":" in entry:
            key.append(make_slice(*(next(rest) if given else None for given in entry.split(":"))))
        elif entry == "array":
            key.append(next(rest))
        else:
            key.append(None if entry == "new" else ...)
    return key


def _adds_axes(entry: Any) -> bool:
    is_mask = isinstance(entry, bool) or getattr(entry, "dtype", None) == "bool"
    return is_mask or np.ndim(entry) > 0


def parts_arrays(pattern: Sequence[str]) -> bool:
    """Whether an ellipsis stands between the arrays of a key."""
    return bool(re.search(r"array.*\.\.\..*array", " ".join(pattern)))


@jax_funcify.register(Index)
def lower_index(op: Index) -> Lowering:
    # What each input after `x` is: "array", or the letter of a slice's bound.
    with_inputs = [entry for entry in op.pattern if entry not in ("new", "...")]
    roles = [role for entry in with_inputs for role in entry.split(":") if role]

    def index(x: Array, *inputs: Array) -> Value:
        key = key_of(op, inputs, subscripts.make_slice)
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        if not parts_arrays(op.pattern) or not any(map(_adds_axes, key)):
            return subscripts.take(x, key)
        # The arrays' axes come first even if the ellipsis stands for none, so give it one.
        at = op.pattern.index("...")
        later = sum(entry != "array" for entry in op.pattern[at + 1 :])
        return subscripts.take(x, [*key[: at + 1], None, *key[at + 1 :]]).squeeze(-1 - later)

    bounds = [position for position, role in enumerate(roles, 1) if role != "array"]
    return Slicing(index, static=bounds, peek=EVERY_INPUT)


def require_writable(given: np.dtype, is_weak: bool, target: np.dtype) -> None:
    """Refuse to write values into an array of a lower kind, unless they are real Python numbers."""
    kinds: list[Any] = [jnp.bool, jnp.integer, jnp.floating, jnp.complexfloating]
    have, want = (
        next(i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind))
        for dtype in (given, target)
    )
    if have > want and not (is_weak and have < 3):
        raise TypeError(f"cannot write {given} values into a {target} array")


def _as_dtype_of(x: jax.Array, values: jax.Array) -> jax.Array:
    require_writable(values.dtype, values.weak_type, x.dtype)
    return cast(values, x.dtype)


def _as_slice(index: subscripts.Entry, length: int) -> subscripts.Entry:
    """Return known, evenly rising indices as a slice, which XLA writes without a scatter."""
    if not (isinstance(index, np.ndarray) and index.ndim == 1 and index.dtype.kind == "i"):
        return index
    if index.size < 2 or not isinstance(length, int):
        return index
    start, step, last = int(index[0]), int(index[1] - index[0]), int(index[-1])
    even = step > 0 and (np.diff(index) == step).all()
    return slice(start, last + 1, step) if even and 0 <= start and last < length else index


def _unchecked_if_unused(x: jax.Array, indices: Sequence[Array]) -> list[Array]:
    """Return indices that raise only if they select an element, as in PyTorch.

    NumPy also checks a scalar beside an empty index, and an index into an empty array.
    """
    has_axes = any(map(np.ndim, indices))
    result = []
    for index in indices:
        index = index if is_traced(index) else np.asarray(index)
        if index.dtype.kind in "iu":
            index = index * 0 if x.size == 0 else index
            index = index.reshape(1) if has_axes and index.ndim == 0 else index
        result.append(index)
    return result


def masked_put(put: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """Return the masked form of ``put(x, values, *indices)``: only the values may be `Masked`."""

    def masked(x: Array | Masked, values: Array | Masked, *indices: Array | Masked) -> jax.Array:
        if any(isinstance(other, Masked) for other in (x, *indices)):
            raise NoFixedShape
        return put(x, values, *indices)

    return masked


@jax_funcify.register(IndexPut)
def lower_index_put(op: IndexPut) -> Lowering:
    def index_put(x: jax.Array, values: jax.Array | Masked, *indices: Array) -> jax.Array:
        # PyTorch reads a uint8 index as a mask.
        arrays = [i != 0 if getattr(i, "dtype", None) == np.uint8 else i for i in indices]
        key: list[subscripts.Entry] = [*_unchecked_if_unused(x, arrays)]
        for position in op.whole:
            key.insert(position, subscripts.WHOLE)
        if len(indices) == 1 and len(key) <= x.ndim:
            key = [_as_slice(entry, length) for entry, length in zip(key, x.shape)]
        if isinstance(values, Masked):
            values = replace(values, data=_as_dtype_of(x, values.data))
        else:
            values = _as_dtype_of(x, values)
        return subscripts.put(x, key, values, op.accumulate)

    return Lowering(index_put, peek=from_position(2), masked=masked_put(index_put))


def nonzero(x: Array) -> tuple[jax.Array, ...]:
    """``numpy.nonzero``."""
    return jnp.nonzero(x, size=read_size(jnp.count_nonzero, x))


@jax_funcify.register(ArgWhere)
def lower_argwhere(op: ArgWhere) -> Lowering:
    def argwhere(x: Array) -> jax.Array:
        return jnp.stack(nonzero(np.reshape(x, np.shape(x) or 1)), axis=1)[:, : np.ndim(x)]

    return Lowering(argwhere, peek=[0])


def _sorted_runs(rows: jax.Array, equal_nan: bool) -> tuple[jax.Array, jax.Array]:
    """Return the stable sort order of the rows, and which then differ from the row before."""
    order = jnp.lexsort(rows.T[::-1]) if rows.size else jnp.arange(rows.shape[0])
    before, after = rows[order][:-1], rows[order][1:]
    same = (before == after) | (equal_nan & jnp.isnan(before) & jnp.isnan(after))
    return order, jnp.ones(rows.shape[0], bool).at[1:].set(~same.all(axis=1))


def unique(x: Any, axis: int | None, equal_nan: bool = True) -> tuple[jax.Array, ...]:
    """``numpy.unique`` with the first positions, the inverse and the counts."""
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    lines = x.ravel() if axis is None else np.moveaxis(x, axis, 0)
    rows = lines.reshape(lines.shape[0], math.prod(lines.shape[1:]))
    equal_nan &= axis is None or x.ndim == 1
    size = read_size(lambda rows: _sorted_runs(rows, equal_nan)[1].sum(), rows)
    order, starts = _sorted_runs(jnp.asarray(rows), equal_nan)
    order = cast(order, "int64")
    (first,) = jnp.nonzero(starts, size=size)
    inverse = jnp.zeros_like(order).at[order].set(jnp.cumsum(starts) - 1)
    values = jnp.asarray(lines)[order[first]]
    return (
        values if axis is None else jnp.moveaxis(values, 0, axis),
        order[first],
        inverse.reshape(x.shape) if axis is None else inverse,
        jnp.diff(first, append=rows.shape[0]),
    )


@jax_funcify.register(Unique)
def lower_unique(op: Unique) -> Lowering:
    return Lowering(lambda x: unique(x, op.axis), peek=[0])
