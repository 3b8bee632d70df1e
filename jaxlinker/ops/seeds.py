"""Ops on random keys, which are the two uint32 words of a Threefry key."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class FoldIn(Op):
    """The key numbered `number` among those that its input gives rise to."""

    number: int
