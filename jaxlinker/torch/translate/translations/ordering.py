"""Sorting, order statistics, searching, distinct values and histograms."""

import math
from collections.abc import Callable
from typing import Any

import torch

from jaxlinker import ops
from jaxlinker.ops import Tensor, counting, ordering
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import assert_that
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.translate.translations.operands import wide

aten = torch.ops.aten


@translates(aten.sort.default, aten.sort.stable)
def sort(x: Tensor, dim: int, descending: bool, *, stable: Any = None) -> list[Tensor]:
    return ordering.Sort(dim, descending)(x)


@translates(aten.topk)
def topk(x: Tensor, k: Any, dim: int, largest: bool, ordered: bool) -> list[Tensor]:
    return ordering.TopK(dim, largest)(x, k)


def _kept(results: list[Tensor], x: Tensor, dim: int, keepdim: bool) -> list[Tensor]:
    return results if keepdim or not types.ndim(x) else [ops.squeeze(y, dim) for y in results]


@translates(aten.kthvalue)
def kthvalue(x: Tensor, k: Any, dim: int, keepdim: bool) -> list[Tensor]:
    return _kept(ordering.KthSmallest(dim)(x, k), x, dim, keepdim)


def _statistic(name: str) -> Callable[..., list[Tensor]]:
    return lambda x, dim, keepdim: _kept(ordering.Statistic(dim, name)(x), x, dim, keepdim)


for _name in ("max", "min", "median", "nanmedian"):
    translates(getattr(aten, _name).dim)(_statistic(_name))
translates(aten.mode)(_statistic("mode"))


def _overall(name: str) -> Callable[..., Tensor]:
    def translate(x: Any) -> Tensor:
        if 0 in x.type.shape:
            return ops.constant(math.nan if types.kind(x.type.dtype) == "f" else -(2**63))
        found = ordering.Statistic(0, name)(x.ravel())[0][0]
        if types.kind(x.type.dtype) != "f":
            return found
        # Autograd shares the gradient among all elements that equal the result.
        return ordering.SharedAmongTies()(found, x)

    return translate


translates(aten.median.default)(_overall("median"))
translates(aten.nanmedian.default)(_overall("nanmedian"))
translates(aten.cummax)(lambda x, dim: ordering.RunningExtreme(dim, True)(x))
translates(aten.cummin)(lambda x, dim: ordering.RunningExtreme(dim, False)(x))


@translates(aten.searchsorted)
def searchsorted(
    rows: Tensor, x: Any, *, out_int32: bool, right: bool, side: Any = None, sorter: Any = None
) -> Tensor:
    rows, x = types.promote(rows, x)
    if sorter is not None:
        inside = (sorter >= 0) & (sorter < types.size(rows, -1))
        assert_that(inside, "searchsorted: an index of the sorter is out of range")
    return ordering.SearchSorted(right or side == "right")(
        rows, x, *([] if sorter is None else [sorter])
    )


@translates(aten.bucketize)
def bucketize(x: Any, boundaries: Tensor, *, out_int32: bool, right: bool) -> Tensor:
    return searchsorted(boundaries, x, out_int32=out_int32, right=right)


def _distinct(x: Tensor, dim: int | None, consecutive: bool, out: Any) -> list[Tensor]:
    """Return as many results as `out` has. Those that export expects to be empty are."""
    results = counting.Distinct(dim, consecutive)(x)
    return [
        ops.zeros(0) if t.shape == (0,) and i else y for i, (y, t) in enumerate(zip(results, out))
    ]


@translates(aten._unique, aten._unique2)
def unique(x: Tensor, *flags: bool, out: Any) -> list[Tensor]:
    return _distinct(x, None, False, out)


@translates(aten.unique_dim)
def unique_dim(x: Tensor, dim: int, *flags: bool, out: Any) -> list[Tensor]:
    return _distinct(x, dim, False, out)


@translates(aten.unique_dim_consecutive)
def unique_dim_consecutive(x: Tensor, dim: int, *flags: bool, out: Any) -> list[Tensor]:
    return _distinct(x, dim, True, out)


@translates(aten.unique_consecutive)
def unique_consecutive(
    x: Tensor, inverse: bool, counts: bool, dim: Any, *, out: Any
) -> list[Tensor]:
    return _distinct(x, dim, True, out)


@translates(aten.bincount)
def bincount(x: Tensor, weights: Tensor | None, least: Any, *, out: Any) -> Tensor:
    return counting.BinCount()(x, types.cast(1 if weights is None else weights, out.dtype), least)


@translates(aten.histc)
def histc(x: Tensor, bins: int, low: float, high: float) -> Tensor:
    edges = counting.BinEdges(1)(wide(x), bins, *([] if low == high else [low, high]))
    return counting.Histogram(linear=True)(wide(x).reshape(-1, 1), 1, edges)


@translates(aten._histogramdd_bin_edges)
def bin_edges(x: Tensor, bins: list[int], *, range: Any, **unused: Any) -> list[Tensor]:
    ends = range or []
    return [
        counting.BinEdges(0.5)(x[..., i], count, *ends[2 * i : 2 * i + 2])
        for i, count in enumerate(bins)
    ]


@translates(aten._histogramdd_from_bin_tensors)
def from_edges(x: Tensor, edges: list[Tensor], *, weight: Any, density: bool) -> Tensor:
    weights = 1 if weight is None else weight.ravel()
    return counting.Histogram(density)(x.reshape(-1, len(edges)), weights, *edges)


@translates(aten._histogramdd_from_bin_cts)
def from_counts(x: Tensor, bins: list[int], *, range: Any, weight: Any, density: bool) -> Tensor:
    return from_edges(x, bin_edges(x, bins, range=range), weight=weight, density=density)


@translates(aten.histogram)
def histogram(x: Tensor, bins: Any, *, range: Any = None, weight: Any, density: bool) -> list[Any]:
    points = x.reshape(-1, 1)
    edges = bin_edges(points, [bins], range=range) if types.is_number(bins) else [bins]
    return [from_edges(points, edges, weight=weight, density=density), *edges]


@translates(aten.segment_reduce)
def segment_reduce(
    x: Tensor, name: str, *, lengths: Any, offsets: Any, axis: int, unsafe: bool, initial: Any
) -> Tensor:
    if offsets is None:
        ends = ops.cumsum(lengths, -1)
        if not unsafe:
            assert_that(ends[..., -1] == types.size(x, axis), "the lengths do not fill the axis")
        offsets = ops.concatenate([ends[..., :1] * 0, ends], -1)
    return counting.SegmentReduce(name, types.axis(x, axis), initial)(wide(x), offsets)
