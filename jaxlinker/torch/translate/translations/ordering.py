"""Sorting, order statistics, searching, distinct values and histograms."""

import math
from functools import partial
from typing import Any

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor, counting, ordering
from jaxlinker.ops.base import as_tensor
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import assert_that
from jaxlinker.torch.translate.operands import present, wide
from jaxlinker.torch.translate.registry import Integer, Numeric, Sizes, Types, aten, translates

# The lower and the upper end of a histogram, for each dimension in turn.
Ends = list[float] | None


@translates(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int, descending: bool, *, stable: bool | None = None) -> list[Tensor]:
    return ordering.Sort(dim, descending)(x)


@translates(aten.topk)
def topk(x: Tensor, k: Integer, dim: int, largest: bool, ordered: bool) -> list[Tensor]:
    return ordering.TopK(dim, largest)(x, k)


def _squeezed(results: list[Tensor], x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return results if keepdim or not types.ndim(x) else [ops.squeeze(y, dim) for y in results]


@translates(aten.kthvalue)
def kthvalue(x: Tensor, k: Integer, dim: int, keepdim: bool) -> list[Tensor]:
    return _squeezed(ordering.KthSmallest(dim)(x, k), x, dim, keepdim)


def _statistic(name: str, x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return _squeezed(ordering.Statistic(dim, name)(x), x, dim, keepdim)


def _median_of_all(name: str, x: Tensor) -> Tensor:
    is_float = types.kind(types.dtype(x)) == "f"
    if 0 in types.declared_type(x).shape:
        return ops.constant(math.nan if is_float else -(2**63))
    found = ordering.Statistic(0, name)(x.ravel())[0][0]
    # Autograd shares the gradient among all elements that equal the result.
    return ordering.SharedAmongTies()(found, x) if is_float else found


for _name in ("max", "min", "median", "nanmedian"):
    translates(getattr(aten, _name).dim)(partial(_statistic, _name))
translates(aten.mode)(partial(_statistic, "mode"))
translates(aten.median.default)(partial(_median_of_all, "median"))
translates(aten.nanmedian.default)(partial(_median_of_all, "nanmedian"))
translates(aten.cummax)(lambda x, dim: ordering.RunningExtreme(dim, True)(x))
translates(aten.cummin)(lambda x, dim: ordering.RunningExtreme(dim, False)(x))


@translates(aten.searchsorted)
def searchsorted(
    rows: Tensor,
    x: Numeric,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    rows, x = types.promote(rows, x)
    if sorter is not None:
        inside = (sorter >= 0) & (sorter < types.size(rows, -1))
        assert_that(inside, "searchsorted: an index of the sorter is out of range")
    return ordering.SearchSorted(right or side == "right")(rows, x, *present(sorter))


@translates(aten.bucketize)
def bucketize(x: Numeric, boundaries: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


def _unique(x: Tensor, dim: int | None, consecutive: bool, out: Types) -> list[Tensor]:
    """Return the values, inverse and counts. Export declares as empty those not asked for."""
    values, *others = counting.Distinct(dim, consecutive)(x)
    return [values, *(ops.zeros(0) if t.shape == (0,) else y for y, t in zip(others, out[1:]))]


translates(aten._unique, aten._unique2)(lambda x, *_, out: _unique(x, None, False, out))
translates(aten.unique_dim)(lambda x, dim, *_, out: _unique(x, dim, False, out))
translates(aten.unique_dim_consecutive)(lambda x, dim, *_, out: _unique(x, dim, True, out))
translates(aten.unique_consecutive)(lambda x, *rest, out: _unique(x, rest[-1], True, out))


@translates(aten.bincount)
def bincount(x: Tensor, weights: Tensor | None, least: Integer, *, out: TensorType) -> Tensor:
    return counting.BinCount()(x, types.cast(1 if weights is None else weights, out.dtype), least)


@translates(aten.histc)
def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    edges = counting.BinEdges(1)(wide(x), bins, *([] if low == high else [low, high]))
    return counting.Histogram(linear=True)(wide(x).reshape(-1, 1), 1, edges)


@translates(aten._histogramdd_bin_edges)
def bin_edges(x: Tensor, bins: Sizes, *, range: Ends, **unused: object) -> list[Tensor]:
    ends = range or []
    return [
        counting.BinEdges(0.5)(x[..., i], count, *ends[2 * i : 2 * i + 2])
        for i, count in enumerate(bins)
    ]


@translates(aten._histogramdd_from_bin_tensors)
def from_edges(x: Tensor, edges: list[Tensor], *, weight: Tensor | None, density: bool) -> Tensor:
    weights = 1 if weight is None else weight.ravel()
    return counting.Histogram(density)(x.reshape(-1, len(edges)), weights, *edges)


@translates(aten._histogramdd_from_bin_cts)
def from_counts(
    x: Tensor, bins: Sizes, *, range: Ends, weight: Tensor | None, density: bool
) -> Tensor:
    return from_edges(x, bin_edges(x, bins, range=range), weight=weight, density=density)


@translates(aten.histogram)
def histogram(
    x: Tensor, bins: int | Tensor, *, range: Ends = None, weight: Tensor | None, density: bool
) -> list[Tensor]:
    points = x.reshape(-1, 1)
    edges = bin_edges(points, [bins], range=range) if types.is_number(bins) else [as_tensor(bins)]
    return [from_edges(points, edges, weight=weight, density=density), *edges]


@translates(aten.segment_reduce)
def segment_reduce(
    x: Tensor,
    name: str,
    *,
    lengths: Any,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: float | None,
) -> Tensor:
    if offsets is None:
        ends = ops.cumsum(lengths, -1)
        if not unsafe:
            assert_that(ends[..., -1] == types.size(x, axis), "the lengths do not fill the axis")
        offsets = ops.concatenate([ends[..., :1] * 0, ends], -1)
    return counting.SegmentReduce(name, types.axis(x, axis), initial)(wide(x), offsets)
