"""Ops that draw random values. The first input of each is the raw data of a key, used once."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class Draw(Op):
    """Draws from the distribution `name`. Inputs: the key, the shape, then the parameters."""

    name: str
    dtype: str


@dataclass(frozen=True)
class Permutation(Op):
    """The integers below `n` in random order. Inputs: the key and `n`."""


@dataclass(frozen=True)
class Choice(Op):
    """Positions along the last axis, by weight. Inputs: the key, the weights and how many."""

    replacement: bool
