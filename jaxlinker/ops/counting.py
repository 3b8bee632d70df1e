"""Ops that group elements, and count or combine each group."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class Distinct(Op):
    """``torch.unique``: the values, or slices along `axis`, the inverse and the counts.

    No two NaNs are equal. With `consecutive` nothing is sorted, so only neighbours are merged.
    """

    axis: int | None = None
    consecutive: bool = False

    n_outputs = 3


@dataclass(frozen=True)
class BinCount(Op):
    """``numpy.bincount``. Inputs: the bins of the items, their weights and ``minlength``."""


@dataclass(frozen=True)
class BinEdges(Op):
    """The edges of equal bins. Inputs: the data, the number of bins, and optionally both ends.

    Ends that coincide are moved apart by `margin` each.
    """

    margin: float


@dataclass(frozen=True)
class Histogram(Op):
    """Inputs: points as rows, their weights, and the edges for each coordinate.

    With `linear` the edges are evenly spaced, and a point's bin is found by scaling it.
    """

    density: bool = False
    linear: bool = False


@dataclass(frozen=True)
class SegmentReduce(Op):
    """``torch.segment_reduce`` by `name`. Inputs: the data and the offsets of the segments."""

    name: str
    axis: int
    initial: float | None = None


@dataclass(frozen=True)
class XorReduce(Op):
    """The exclusive or, over `axes`, of the bits of each element as a 64-bit number."""

    axes: tuple[int, ...]
    keepdims: bool = False
