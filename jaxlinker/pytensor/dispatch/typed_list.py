"""Lowerings of Ops on typed lists, which are Python lists of values.

A list's length and the shapes of its items are fixed at compile time.
"""

import operator
from collections.abc import Callable
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.typed_list import basic

from jaxlinker.lowering.registry import EVERY_INPUT, Lowering, jax_funcify
from jaxlinker.lowering.scope import NeedsValue, read_size, require
from jaxlinker.lowering.values import Array, Value, is_traced, namespace
from jaxlinker.numerics import sparse


def _stacked(items: list[Value]) -> Value:
    """Stack items of one shape and dtype along a new axis, so that an index may be traced."""
    layouts = [jax.tree.map(lambda leaf: (leaf.shape, leaf.dtype), item) for item in items]
    if not items or any(layout != layouts[0] for layout in layouts):
        raise NeedsValue([1], "the items of the list have different shapes")
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *items)


def _item(stacked: Value, position: Array) -> Value:
    return jax.tree.map(lambda leaf: leaf[position], stacked)


def get_item(items: list[Value], index: Array | slice) -> Value:
    if isinstance(index, slice):
        return items[index]
    n = len(items)
    message = f"index {{value}} is out of range for a list of {n} items"
    require((index >= -n) & (index < n), IndexError, message, index)
    return _item(_stacked(items), index) if is_traced(index) else items[int(index)]


def insert(items: list[Value], index: Array, item: Value) -> list[Value]:
    if not is_traced(index):
        return [*items[: int(index)], item, *items[int(index) :]]
    n = len(items)
    stacked = _stacked([*items, item])
    at = jnp.clip(jnp.where(index < 0, index + n, index), 0, n)
    return [_item(stacked, jnp.where(i == at, n, i - (i > at))) for i in range(n + 1)]


def _equal(a: Value, b: Value) -> Array | bool:
    """PyTensor's ``values_eq``."""
    if isinstance(a, list):
        return len(a) == len(b) and reduce(operator.and_, map(_equal, a, b), True)
    if a.shape != b.shape:
        return False
    if isinstance(a, sparse.SparseMatrix):
        return (sparse.combine(operator.sub, a, b, exact=False).data == 0).all()
    # Once there is a NaN, PyTensor compares only where the NaNs are.
    missing = a != a
    return (a == b).all() | (missing.any() & (missing == (b != b)).all())


def _matches(items: list[Value], item: Value) -> Array:
    """Return whether each of `items` equals `item`, followed by one True as a sentinel."""
    flags = [*(_equal(x, item) for x in items), True]
    return namespace(flags).asarray(flags)


def index_of(items: list[Value], item: Value) -> Array | np.integer:
    position = _matches(items, item).argmax()
    require(position < len(items), ValueError, "the item is not in the list")
    return position


def remove(items: list[Value], item: Value) -> list[Value]:
    position = read_size(jnp.argmax, _matches(items, item))
    return [*items[:position], *items[position + 1 :]]


_FUNCTIONS: dict[type, Callable[..., object]] = {
    basic.Append: lambda items, item: [*items, item],
    basic.Count: lambda items, item: _matches(items, item).sum() - 1,
    basic.Extend: lambda items, more: [*items, *more],
    basic.GetItem: get_item,
    basic.Index: index_of,
    basic.Insert: insert,
    basic.MakeList: lambda *items: list(items),
    basic.Remove: remove,
    basic.Reverse: lambda items: items[::-1],
}


for _cls, _function in _FUNCTIONS.items():
    jax_funcify.register(_cls, lambda op, fn=_function: Lowering(fn, peek=EVERY_INPUT))


@jax_funcify.register(basic.Length)
def lower_length(op: basic.Length) -> Lowering:
    return Lowering(lambda items: np.array(len(items), "int64"), shape_only=[0])
