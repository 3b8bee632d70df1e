"""Operators that rearrange elements. In a functional graph a view is a value like any other."""

import math
from operator import getitem

import numpy as np
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_or_false

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.gradients import stop_gradient
from jaxlinker.ops.nn import Pad
from jaxlinker.torch.translate.effects import assert_that
from jaxlinker.torch.translate.fx import Values, first_argument, first_example
from jaxlinker.torch.translate.registry import Integer, Numeric, Sizes, aten, prims, translates
from jaxlinker.torch.translate.types import axis, cast, declared_type, dtype, ndim, size, sizes

WHOLE = slice(None)


def along(x: Tensor, dim: int, entry: Integer | slice) -> Tensor:
    """Return `x` indexed along one dimension."""
    return x[*[WHOLE] * axis(x, dim), entry]


def put_along(x: Tensor, dim: int, index: Integer, values: Tensor) -> Tensor:
    """Return `x` with values written along one dimension."""
    return ops.index_put(x, [*[None] * axis(x, dim), index], values)


@translates(aten.clone, aten.alias, aten.lift_fresh_copy, aten.lift_fresh, aten.lift, prims.view_of)
def identity(x: Tensor) -> Tensor:
    return x


translates(aten.detach)(stop_gradient)
translates(aten.permute, prims.transpose)(ops.transpose)
translates(aten.unsqueeze)(ops.expand_dims)
translates(aten.select.int)(along)


@translates(aten.view.default, aten._unsafe_view, aten._reshape_copy, aten._reshape_alias)
def view(x: Tensor, shape: Sizes, *strides: Sizes) -> Tensor:
    return ops.reshape(x, shape)


@translates(aten.expand)
def expand(x: Tensor, shape: Sizes, *, implicit: bool) -> Tensor:
    kept = [isinstance(n, int) and n == -1 for n in shape]
    lengths = [size(x, i - len(shape)) if kept[i] else n for i, n in enumerate(shape)]
    return ops.broadcast_to(x, lengths)


@translates(prims.broadcast_in_dim)
def broadcast_in_dim(x: Tensor, shape: Sizes, dims: list[int]) -> Tensor:
    new = [dim for dim in range(len(shape)) if dim not in dims]
    return ops.broadcast_to(ops.expand_dims(x, new), shape)


@translates(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, prims.squeeze)
def squeeze(x: Tensor, dims: int | list[int] | None = None, *, node: Node) -> Tensor:
    chosen = range(ndim(x)) if dims is None else np.atleast_1d(dims).tolist()
    lengths = first_example(node).shape
    # Comparing a symbolic length adds a guard. A data-dependent one is taken not to be 1.
    ones = [dim for dim in chosen if lengths and guard_or_false(lengths[dim] == 1)]
    for dim in (dim for dim in chosen if lengths and declared_type(x).shape[dim] is None):
        assert_that(
            ops.equal(ops.equal(size(x, dim), 1), dim in ones),
            "squeeze meets a length of 1 that the export took for 2 or more: compile the module "
            "itself, or use reshape",
        )
        if dim in ones:  # A symbolic length may be 1 only by the program's guards.
            x = along(x, dim, slice(0, 1))
    return ops.squeeze(x, ones)


def _slice(start: Integer | None, end: Integer | None, step: Integer) -> slice:
    return slice(start, None if isinstance(end, int) and end >= 2**62 else end, step)


@translates(aten.slice.Tensor)
def slice_of(
    x: Tensor, dim: int, start: Integer | None, end: Integer | None, step: Integer
) -> Tensor:
    return along(x, dim, _slice(start, end, step))


@translates(aten.select_scatter)
def select_scatter(x: Tensor, source: Tensor, dim: int, index: Integer) -> Tensor:
    return put_along(x, dim, index, cast(source, dtype(x)))


@translates(aten.slice_scatter)
def slice_scatter(
    x: Tensor, source: Tensor, dim: int, start: Integer | None, end: Integer | None, step: Integer
) -> Tensor:
    positions = ops.arange(size(x, dim))[_slice(start, end, step)]
    return put_along(x, dim, positions, cast(source, dtype(x)))


@translates(aten.split_with_sizes)
def split_with_sizes(x: Tensor, lengths: Sizes, dim: int) -> list[Tensor]:
    ends = [sum(lengths[: i + 1]) for i in range(len(lengths))]
    return [along(x, dim, slice(end - length, end)) for length, end in zip(lengths, ends)]


@translates(aten.cat.default, prims.cat)
def cat(parts: list[Tensor], dim: int, *, out: TensorType) -> Tensor:
    # An empty vector may be joined to tensors of any rank.
    kept = [x for x in parts if declared_type(x).shape != (0,)]
    return ops.concatenate([cast(x, out.dtype) for x in kept], dim) if kept else parts[0]


@translates(aten.flip, prims.rev)
def flip(x: Tensor, dims: list[int]) -> Tensor:
    flipped = [axis(x, dim) for dim in dims]
    return x[tuple(slice(None, None, -1) if i in flipped else WHOLE for i in range(ndim(x)))]


@translates(aten.repeat)
def repeat(x: Tensor, counts: Sizes) -> Tensor:
    lengths = [1] * (len(counts) - ndim(x)) + sizes(x)
    spaced = ops.reshape(x, [n for length in lengths for n in (1, length)])
    tiled = ops.broadcast_to(spaced, [n for pair in zip(counts, lengths) for n in pair])
    return ops.reshape(tiled, [count * length for count, length in zip(counts, lengths)])


@translates(aten.constant_pad_nd)
def constant_pad(x: Tensor, widths: Sizes, value: Numeric) -> Tensor:
    padded = [*widths, *[0] * (2 * ndim(x) - len(widths))]
    sides = [n for i in reversed(range(ndim(x))) for n in padded[2 * i : 2 * i + 2]]
    return Pad()(x, value, *sides)


@translates(aten.unfold)
def unfold(x: Tensor, dim: int, length: int, step: int) -> Tensor:
    if ndim(x) == 0:
        return x[None][:length]
    starts = ops.arange(0, size(x, dim) - length + 1, step)
    windows = along(x, dim, starts[:, None] + ops.arange(length))
    inner = axis(x, dim) + 1
    return ops.transpose(windows, [*(i for i in range(ndim(x) + 1) if i != inner), inner])


def _diagonal(x: Tensor, offset: int, dims: list[int]) -> tuple[list[int], list[Tensor]]:
    """Return the order of axes that puts two dimensions last, and their diagonal's indices."""
    last = [axis(x, dim) for dim in dims]
    row, column = max(-offset, 0), max(offset, 0)
    steps = ops.arange(ops.minimum(size(x, last[0]) - row, size(x, last[1]) - column))
    return [*(i for i in range(ndim(x)) if i not in last), *last], [steps + row, steps + column]


@translates(aten.diagonal.default)
def diagonal(x: Tensor, offset: int, *dims: int) -> Tensor:
    order, indices = _diagonal(x, offset, list(dims))
    return ops.transpose(x, order)[..., *indices]


@translates(aten.diagonal_scatter)
def diagonal_scatter(x: Tensor, source: Tensor, offset: int, *dims: int) -> Tensor:
    order, indices = _diagonal(x, offset, list(dims))
    key = [*[None] * (ndim(x) - 2), *indices]
    written = ops.index_put(ops.transpose(x, order), key, cast(source, dtype(x)))
    return ops.transpose(written, np.argsort(order).tolist())


@translates(aten.resize, aten.resize_.default)
def resize(x: Tensor, shape: Sizes) -> Tensor:
    return ops.reshape(Pad()(x.ravel(), 0, 0, math.prod(shape) - math.prod(sizes(x))), shape)


def base_of(node: Node) -> Node:
    """Return the node that owns the memory of a view, or of a view of views."""
    # An item counts as a view if the operator that made the list is one.
    while getattr(
        (first_argument(node) if node.target is getitem else node).target, "is_view", False
    ):
        node = first_argument(node)
    return node


def _addresses(shape: Sizes, strides: Sizes, offset: Integer) -> Tensor:
    """Return the position in the storage of each element of a strided view."""
    addresses = ops.full([], offset, "int64")
    for length, stride in zip(shape, strides):
        addresses = addresses[..., None] + stride * ops.arange(length)
    return addresses


def _flat_positions(
    x: Tensor, example: torch.Tensor, shape: Sizes, strides: Sizes, offset: Integer | torch.SymInt
) -> Tensor | None:
    """Return where a strided view of the storage of `x` lies in ``x.ravel()``.

    Return None if that depends on symbolic strides or offsets.
    """
    start = example.storage_offset()
    if isinstance(offset, torch.SymInt) or not isinstance(start, int):
        return None
    addresses = _addresses(shape, strides, offset)
    if example.is_contiguous():
        positions = addresses - start
    elif all(isinstance(n, int) for n in (*example.shape, *example.stride())):
        own = _addresses(example.shape, example.stride(), start).ravel()
        unknown = ops.full(example.untyped_storage().nbytes() // example.itemsize, -1)
        positions = ops.index_put(unknown, [own], ops.arange(example.numel()))[addresses]
    else:
        return None
    inside = (positions >= 0) & (positions < math.prod(sizes(x)))
    assert_that(inside, "as_strided reaches memory outside of the tensor that it views")
    return positions


@translates(aten.as_strided, aten.as_strided_copy, prims.as_strided)
def as_strided(
    x: Tensor, shape: Sizes, strides: Sizes, offset: Integer | None, *, node: Node, values: Values
) -> Tensor:
    base = base_of(first_argument(node))
    if dtype(values[base]) != dtype(x):
        return NotImplemented
    start = first_example(node).storage_offset() if offset is None else offset
    positions = _flat_positions(values[base], base.meta["val"], shape, strides, start)
    return NotImplemented if positions is None else values[base].ravel()[positions]


@translates(aten.as_strided_scatter, prims.as_strided_scatter)
def as_strided_scatter(
    x: Tensor, source: Tensor, shape: Sizes, strides: Sizes, offset: Integer | None, *, node: Node
) -> Tensor:
    start = first_example(node).storage_offset() if offset is None else offset
    positions = _flat_positions(x, first_example(node), shape, strides, start)
    if positions is None:
        return NotImplemented
    return ops.index_put(x.ravel(), [positions], cast(source, dtype(x))).reshape(sizes(x))
