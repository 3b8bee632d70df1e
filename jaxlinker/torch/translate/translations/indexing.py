"""Operators that read and write at positions that tensors give."""

import math
from functools import partial

import torch
from torch.fx import Node

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.base import as_tensor
from jaxlinker.ops.gradients import KeepGradient, stop_gradient
from jaxlinker.ops.nn import Pad
from jaxlinker.ops.scatter import Gather, InRange, Scatter
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import assert_that
from jaxlinker.torch.translate.fx import Values, first_argument
from jaxlinker.torch.translate.operands import present
from jaxlinker.torch.translate.registry import Integer, Numeric, Sizes, Types, aten, translates
from jaxlinker.torch.translate.translations.views import WHOLE, along, put_along
from jaxlinker.torch.translate.types import axis, cast, dtype, is_number, kind, ndim, size, sizes

# The modes of an embedding bag.
_SUM, _MEAN, _MAX = range(3)
_COMBINE = {
    None: "set",
    "sum": "add",
    "add": "add",
    "mean": "add",
    "prod": "multiply",
    "multiply": "multiply",
    "amax": "max",
    "amin": "min",
}


def _atleast_1d(x: Tensor) -> Tensor:
    """These operators treat a scalar as a vector of one element."""
    return x if ndim(x) else x[None]


def _in_range(index: Tensor, x: Tensor, dim: int, error: type[Exception] = IndexError) -> Tensor:
    """Return indices into `x` that raise `error` if they are negative or too large."""
    if index.type and 0 in index.type.shape:  # Eager takes an empty index of any dtype.
        index = cast(index, "int64")
    if dtype(index) not in ("int32", "int64"):
        raise RuntimeError(f"expected indices of dtype int32 or int64, got {dtype(index)}")
    return InRange(axis(x, dim), error)(index, _atleast_1d(x))


def _require_same_dtype(x: Tensor, values: Numeric) -> None:
    if not is_number(values) and dtype(values) != dtype(x):
        raise RuntimeError(f"cannot write {dtype(values)} values into a {dtype(x)} tensor")


def _as_key(indices: list[Tensor | None]) -> list[Tensor | None]:
    for entry in indices:
        if entry is not None and dtype(entry) not in ("int64", "int32", "uint8", "bool"):
            raise IndexError(f"an index must be int64, int32, uint8 or bool, got {dtype(entry)}")
    return [i != 0 if i is not None and dtype(i) == "uint8" else i for i in indices]


@translates(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(x: Tensor, indices: list[Tensor | None]) -> Tensor:
    key = _as_key(indices)
    # Unlike NumPy, PyTorch checks only the indices that select an element.
    has_axes = any(map(ndim, present(*indices)))
    for at, given in enumerate(indices):
        if given is not None and dtype(given) in ("int32", "int64"):
            positions = given * 0 if 0 in types.declared_type(x).shape else given
            key[at] = positions[None] if has_axes and not ndim(given) else positions
    return x[tuple(WHOLE if entry is None else entry for entry in key)]


@translates(aten.index_put.default, aten._unsafe_index_put, aten._index_put_impl)
def index_put(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool, *_: bool
) -> Tensor:
    key = _as_key(indices)
    given = present(*indices)
    if len(indices) > 1 and any(dtype(i) in ("bool", "uint8") and not ndim(i) for i in given):
        return (
            NotImplemented  # Beside other indices, PyTorch writes even if a scalar mask is False.
        )
    # PyTorch runs ``x[mask] = one_value`` as masked_fill, which casts the value.
    is_mask = len(given) == 1 and dtype(given[0]) in ("bool", "uint8")
    if accumulate or not (is_mask and all(n == 1 for n in types.declared_type(values).shape)):
        _require_same_dtype(x, values)
    elif dtype(given[0]) == "uint8":
        raise RuntimeError("masked_fill_ only supports boolean masks, but got one of uint8")
    return ops.index_put(x, key, cast(values, dtype(x)), accumulate)


@translates(aten.index_select.default)
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    checked = _in_range(index, x, dim).ravel()
    return along(x, dim, checked) if ndim(x) else x[None][checked].reshape([])


@translates(aten.index_copy.default)
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor, add: bool = False) -> Tensor:
    _require_same_dtype(x, source)
    key = [*[None] * axis(x, dim), _in_range(index, x, dim).ravel()]
    return ops.index_put(_atleast_1d(x), key, _atleast_1d(source), add).reshape(sizes(x))


@translates(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Tensor, dim: int, index: Tensor, value: Numeric) -> Tensor:
    key = [*[None] * axis(x, dim), index.ravel()]
    return ops.index_put(_atleast_1d(x), key, cast(value, dtype(x))).reshape(sizes(x))


@translates(aten.index_add.default)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Numeric) -> Tensor:
    scaled = source * cast(alpha, dtype(source))
    scaled.type = source.type
    return index_copy(x, dim, index, scaled, add=True)


@translates(aten.put.default)
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    _require_same_dtype(x, source)
    assert_that(index.size == source.size, "put needs one value for each index", IndexError)
    return ops.index_put(x.ravel(), [index.ravel()], source.ravel(), accumulate).reshape(sizes(x))


@translates(aten.take)
def take(x: Tensor, index: Tensor) -> Tensor:
    return x.ravel()[index]


@translates(aten.gather.default)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    checked = _in_range(index, x, dim, RuntimeError)
    positions = checked if ndim(index) else checked[None]
    return Gather(axis(x, dim))(_atleast_1d(x), positions).reshape(sizes(index))


def _identity(combine: str, name: str) -> float:
    """Return the value of the dtype `name` that the reduction `combine` starts from."""
    if combine in ("add", "multiply"):
        return int(combine == "multiply")
    if kind(name) == "i":
        bounds = torch.iinfo(getattr(torch, name))
        return bounds.min if combine == "max" else bounds.max
    if kind(name) == "b":
        return combine == "min"
    return -math.inf if combine == "max" else math.inf


def _scatter(
    x: Tensor, dim: int, index: Tensor, values: Numeric, reduce: str | None, include_self: bool
) -> Tensor:
    """Scatter at indices that are already checked, and have the rank of ``_atleast_1d(x)``."""
    at, name = axis(x, dim), dtype(x)
    start = _atleast_1d(x)
    combine = _COMBINE[reduce]
    if not include_self:
        start = Scatter(at, "set")(start, index, cast(_identity(combine, name), name))
    result = Scatter(at, combine)(start, index, values)
    if reduce == "mean":
        own = ops.full(start.shape, int(include_self))
        counts = cast(ops.maximum(Scatter(at, "add")(own, index, 1), 1), name)
        result = result // counts if kind(name) == "i" else result / counts
    return result.reshape(sizes(x))


@translates(aten.scatter_reduce.two)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Numeric, reduce: str | None, *, include_self: bool
) -> Tensor:
    _require_same_dtype(x, source)
    checked = _in_range(index, x, dim, RuntimeError)
    values = cast(source, dtype(x)) if is_number(source) else _atleast_1d(as_tensor(source))
    return _scatter(x, dim, checked if ndim(index) else checked[None], values, reduce, include_self)


translates(aten.scatter)(partial(scatter_reduce, reduce=None, include_self=True))
translates(aten.scatter_add.default)(partial(scatter_reduce, reduce="sum", include_self=True))


@translates(aten.index_reduce.default)
def index_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool
) -> Tensor:
    _require_same_dtype(x, source)
    column = _in_range(index, x, dim).reshape(-1, *[1] * (ndim(x) - axis(x, dim) - 1))
    values = _atleast_1d(source)
    return _scatter(x, dim, ops.broadcast_to(column, values.shape), values, reduce, include_self)


@translates(aten.max_unpool2d.default, aten.max_unpool3d.default)
def max_unpool(x: Tensor, indices: Tensor, lengths: Sizes, *_: object) -> Tensor:
    """Overlapping windows can write to one position, and each of them then gets its gradient."""
    outer, inner = sizes(x)[: -len(lengths)], sizes(x)[-len(lengths) :]
    values, places = (y.reshape([*outer, math.prod(inner)]) for y in (x, indices))
    zeros = ops.zeros([*outer, math.prod(lengths)], dtype(x))
    last = len(outer)
    places = InRange(last, RuntimeError)(places, zeros)
    written, added = (Scatter(last, how)(zeros, places, values) for how in ("set", "add"))
    return KeepGradient()(written, added).reshape([*outer, *lengths])


@translates(aten.masked_select)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = ops.where(mask, x, x).shape
    return ops.broadcast_to(x, shape).ravel()[ops.broadcast_to(mask, shape).ravel()]


@translates(aten.masked_scatter)
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    _require_same_dtype(x, source)
    shape = ops.where(mask, x, x).shape
    hits = ops.broadcast_to(mask, shape).ravel()
    assert_that(hits.sum() <= source.size, "the source has fewer elements than the mask has hits")
    values = Pad()(source.ravel(), 0, 1, 0)[ops.minimum(hits.cumsum(), source.size)]
    return ops.where(mask, values.reshape(shape), x)


@translates(aten.masked_scatter_backward)
def masked_scatter_backward(gradient: Tensor, mask: Tensor, shape: Sizes) -> Tensor:
    hits, count = ops.broadcast_to(mask, sizes(gradient)).ravel(), math.prod(shape)
    spare = ops.zeros(count + 1, dtype(gradient))
    written = ops.index_put(spare, [ops.where(hits, hits.cumsum(), 0)], gradient.ravel())
    return written[1:].reshape(shape)


translates(aten.nonzero)(ops.argwhere)


@translates(aten.nonzero_static)
def nonzero_static(x: Tensor, *, size: Integer, fill_value: int) -> Tensor:
    hits = (x != 0).ravel()
    slots = ops.where(hits, ops.minimum(hits.cumsum() - 1, size), size)
    flat = ops.index_put(ops.full(size + 1, -1), [slots], ops.arange(hits.size))[:-1, None]
    lengths = ops.maximum(x.shape, 1)
    strides = lengths[::-1].cumprod()[::-1] // lengths
    return ops.where(flat < 0, fill_value, flat // strides % lengths)


def _segment_ids(starts: Tensor, length: Integer) -> Tensor:
    """Return the segment of each of `length` positions, given where each segment starts."""
    begun = ops.index_put(ops.zeros(length + 1, "int64"), [starts], 1, accumulate=True)
    return begun[:-1].cumsum() - 1


@translates(aten.repeat_interleave.Tensor)
def repeat_interleave(counts: Tensor, *, output_size: Integer | None) -> Tensor:
    counts = ops.check(counts, counts >= 0, "repeats can not be negative", RuntimeError)
    total = counts.sum()
    if output_size is not None:
        assert_that(total == output_size, "output_size is not the sum of the repeats")
        total = output_size
    return _segment_ids(ops.minimum(counts.cumsum() - counts, total), total)


@translates(aten.embedding)
def embedding(
    weight: Tensor, indices: Tensor, padding: Integer, by_frequency: bool, sparse: bool
) -> Tensor:
    checked = _in_range(indices, weight, 0)
    rows = weight[checked]
    if by_frequency:
        counts = ops.index_put(ops.zeros(size(weight, 0), dtype(weight)), [checked], 1, True)
        fixed = stop_gradient(rows)
        rows = fixed + (rows - fixed) / counts[checked][..., None]
    if isinstance(padding, int) and padding < 0:
        return rows
    return ops.where((checked == padding)[..., None], stop_gradient(rows), rows)


@translates(aten.embedding_renorm)
def embedding_renorm(
    weight: Tensor, indices: Tensor, limit: float, order: float, *, node: Node, values: Values
) -> Tensor:
    # Eager writes through a detached alias, and the weight itself keeps its gradient.
    if first_argument(node).target is aten.detach.default:
        weight = values[first_argument(first_argument(node))]
    rows = stop_gradient(weight[indices.ravel()])
    norms = abs(rows).max(1) if order == math.inf else (abs(rows) ** order).sum(1) ** (1 / order)
    scales = ops.where(norms > limit, limit / (norms + 1e-7), 1)[:, None]
    change = put_along(weight, 0, indices.ravel(), rows * scales) - weight
    return weight + stop_gradient(change)


@translates(aten._embedding_bag, aten._embedding_bag_forward_only)
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    has_end: bool,
    padding: int,
    *,
    out: Types,
) -> list[Tensor]:
    assert_that(offsets[:1] == 0, "the first offset must be zero")
    assert_that(offsets <= size(indices, 0), "an offset is greater than the number of indices")
    assert_that(offsets[1:] >= offsets[:-1], "the offsets must not decrease")
    name = dtype(weight)
    n_bags = size(offsets, 0) - has_end
    bags = _segment_ids(offsets, size(indices, 0))
    # Rows at the padding index go to one extra bag, which is dropped.
    slots = ops.where(indices == padding, n_bags, bags)
    counts = ops.index_put(ops.zeros(n_bags + 1, "int64"), [slots], 1, True)[:-1]
    rows = embedding(weight, indices, -1, by_frequency, sparse)
    rows = rows if factors is None else rows * factors[:, None]
    shape = [n_bags + 1, size(weight, 1)]
    if mode == _MAX:
        spread = ops.broadcast_to(slots[:, None], rows.shape)
        last = size(indices, 0)
        top = Scatter(0, "max")(ops.full(shape, -math.inf, name), spread, rows)
        places = ops.where(rows < top[slots], last, ops.arange(last)[:, None])
        first = Scatter(0, "min")(ops.full(shape, last, "int64"), spread, places)[:-1]
        result = Gather(0)(Pad()(rows, 0, 0, 1, 0, 0), first)
        max_indices = Pad()(indices, 0, 0, 1)[first]
    else:
        result = ops.index_put(ops.zeros(shape, name), [slots], rows, True)[:-1]
        result = result / cast(ops.maximum(counts, 1), name)[:, None] if mode == _MEAN else result
        max_indices = counts
    # Only the backward pass reads the others, whose lengths depend on PyTorch's choice of kernel.
    return [result, *map(_with_length, (bags, counts, max_indices), out[1:])]


def _with_length(x: Tensor, declared: TensorType) -> Tensor:
    length = declared.shape[0]
    return x if length is None or len(declared.shape) > 1 else Pad()(x, 0, 0, length - x.shape[0])


@translates(aten._embedding_bag_backward)
def embedding_bag_backward(
    gradient: Tensor,
    indices: Tensor,
    offsets: Tensor,
    bags: Tensor,
    counts: Tensor,
    max_indices: Tensor,
    n_rows: Integer,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    factors: Tensor | None,
    padding: int,
) -> Tensor:
    if by_frequency or sparse:
        return NotImplemented
    name = dtype(gradient)
    zeros = ops.zeros([n_rows, size(gradient, 1)], name)
    counts = cast(counts, name)[: size(gradient, 0), None]
    if mode == _MAX:
        return Scatter(0, "add")(zeros, max_indices, ops.where(counts > 0, gradient, 0))
    shares = gradient / ops.maximum(counts, 1) if mode == _MEAN else gradient
    rows = Pad()(shares, 0, 0, 1, 0, 0)[_segment_ids(offsets, size(indices, 0))]
    rows = rows if factors is None else rows * factors[:, None]
    return ops.index_put(zeros, [indices], ops.where((indices == padding)[:, None], 0, rows), True)
