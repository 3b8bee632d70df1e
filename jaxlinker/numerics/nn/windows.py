"""Sliding windows, as tables with a row of positions for each, or as shifted images."""

from collections.abc import Sequence
from itertools import product
from types import ModuleType
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Window(NamedTuple):
    """A sliding window. With `ceil` the last one may stick out beyond the padding."""

    size: int
    stride: int
    padding: int
    dilation: int
    ceil: bool

    def number(self, length: int) -> int:
        """Return how many windows an axis has, whose length may be symbolic."""
        room = length + 2 * self.padding - self.dilation * (self.size - 1) - 1
        count = (room + self.ceil * (self.stride - 1)) // self.stride + 1
        count -= int(self.ceil and (count - 1) * self.stride >= length + self.padding)
        if count < 1:
            raise ValueError(f"a window of {self.size} does not fit a length of {length}")
        return count

    def positions(self, length: int) -> Array | np.ndarray:
        """Return the positions, which in the padding lie outside of ``range(length)``."""
        arange = np.arange if isinstance(length, int) else jnp.arange
        starts = self.stride * arange(self.number(length)) - self.padding
        return starts[:, None] + self.dilation * np.arange(self.size)

    def sides(self, length: int) -> tuple[int, int]:
        """Return the padding that the windows need before and after the axis."""
        if not self.ceil:
            return self.padding, self.padding
        end = self.stride * (self.number(length) - 1) + self.dilation * (self.size - 1) + 1
        return self.padding, max(end - self.padding - length, 0)


def adaptive(length: int, count: int) -> Array | np.ndarray:
    """Return `count` windows that cover an axis. A short row is filled up with -1."""
    xp: ModuleType = np if isinstance(length, int) else jnp
    numbers = xp.arange(count)[:, None]
    starts, ends = numbers * length // max(count, 1), -(-(numbers + 1) * length // max(count, 1))
    longest = (ends - starts).max(initial=1) if xp is np else length // max(count, 1) + 2
    positions = starts + xp.arange(longest)
    return xp.where(positions < ends, positions, -1)


def shifted(
    padded: Array, taps: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> list[Array]:
    """Return for each tap of a window the pixels that it meets. The channels are last."""
    axes = zip(padded.shape[-len(taps) - 1 :], taps, stride, dilation)
    cuts = (
        [slice(i * gap, length - (size - 1 - i) * gap, step) for i in range(size)]
        for length, size, step, gap in axes
    )
    return [padded[..., *cut, :] for cut in product(*cuts)]
