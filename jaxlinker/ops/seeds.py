"""Ops on random keys, which are the two uint32 words of a Threefry key."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class FoldIn(Op):
    """Inputs: a key, and the number of one of the keys that it gives rise to."""
