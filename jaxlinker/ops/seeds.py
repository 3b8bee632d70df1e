"""Ops on random keys, which are the two uint32 words of a Threefry key."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class FoldIn(Op):
    """``jax.random.fold_in``. Inputs: a key, and the integer to fold in."""
