"""Ops that order or search along an axis, as PyTorch does: NaN is the largest value.

A scalar counts as a vector of one element.
"""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class Pick(Op):
    """Base of the Ops that return some elements along `axis`, and their indices."""

    axis: int

    n_outputs = 2


@dataclass(frozen=True)
class Sort(Pick):
    """A stable sort."""

    descending: bool = False


@dataclass(frozen=True)
class TopK(Pick):
    """The `k` largest or smallest elements, in order. Inputs: the array and `k`."""

    largest: bool = True


@dataclass(frozen=True)
class KthSmallest(Pick):
    """``torch.kthvalue`` with ``keepdim``. Inputs: the array and `k`, which counts from one."""


@dataclass(frozen=True)
class Statistic(Pick):
    """PyTorch's "max", "min", "median", "nanmedian" or "mode" along `axis`, with ``keepdim``."""

    name: str


@dataclass(frozen=True)
class RunningExtreme(Pick):
    """``torch.cummax`` or ``torch.cummin``. Of equal elements, the latest wins."""

    largest: bool = True


@dataclass(frozen=True)
class RunningLogSumExp(Op):
    """``torch.logcumsumexp``."""

    axis: int


@dataclass(frozen=True)
class SearchSorted(Op):
    """``torch.searchsorted``. Inputs: sorted rows, the values, and optionally ``sorter``."""

    right: bool = False


@dataclass(frozen=True)
class SharedAmongTies(Op):
    """Its first input, an element of the second. All equal elements share its gradient evenly."""
