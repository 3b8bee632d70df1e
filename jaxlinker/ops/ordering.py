"""Ops that order or search along an axis, as PyTorch does: NaN is the largest value.

A scalar counts as a line of one element.
"""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class Pick(Op):
    """Base of the Ops that return some elements of each line along `axis`, and their positions."""

    axis: int

    @property
    def n_outputs(self) -> int:
        return 2


@dataclass(frozen=True)
class Sort(Pick):
    """All elements in order. Equal ones keep their places."""

    descending: bool = False


@dataclass(frozen=True)
class TopK(Pick):
    """The `k` largest or smallest elements, in order. Inputs: the array and `k`."""

    largest: bool = True


@dataclass(frozen=True)
class KthSmallest(Pick):
    """The element of rank `k`, from one, on an axis of length one. Inputs: the array and `k`."""


@dataclass(frozen=True)
class Statistic(Pick):
    """The element `name` of each line, on an axis of length one.

    The names are "max", "min", "median", "nanmedian" and "mode".
    """

    name: str


@dataclass(frozen=True)
class RunningExtreme(Pick):
    """The largest or smallest element so far; of equal ones, the latest."""

    largest: bool = True


@dataclass(frozen=True)
class RunningLogSumExp(Op):
    """The logarithm of the running total of exponentials."""

    axis: int


@dataclass(frozen=True)
class SearchSorted(Op):
    """Where values belong in sorted rows.

    Inputs: the rows; the values for each row, or for the only one; optionally the rows' order.
    """

    right: bool = False


@dataclass(frozen=True)
class SharedAmongTies(Op):
    """Its first input, an element of the second, whose gradient all equal elements share."""
