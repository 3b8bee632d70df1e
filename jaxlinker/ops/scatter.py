"""Ops that read and write along one axis, at positions that an array gives."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class InRange(Op):
    """Inputs: indices and an array. Returns the indices, and raises unless ``0 <= index < n``."""

    axis: int
    error: type[Exception]


@dataclass(frozen=True)
class Gather(Op):
    """``torch.gather`` for indices in range. Inputs: an array and the indices."""

    axis: int


@dataclass(frozen=True)
class Scatter(Op):
    """``torch.scatter`` for indices in range. Inputs: an array, the indices and the values.

    `combine` is "set", "add", "multiply", "max" or "min".
    """

    axis: int
    combine: str
