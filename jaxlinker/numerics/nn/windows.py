"""The windows of a pooling along one axis, as tables with a row of positions for each."""

from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """A sliding window. With `ceil` the last one may stick out beyond the padding."""

    size: int
    stride: int
    padding: int
    dilation: int
    ceil: bool

    def positions(self, length: int) -> np.ndarray:
        """Return the positions, which in the padding lie outside of ``range(length)``."""
        room = length + 2 * self.padding - self.dilation * (self.size - 1) - 1
        count = (room + self.ceil * (self.stride - 1)) // self.stride + 1
        count -= self.ceil and (count - 1) * self.stride >= length + self.padding
        if count < 1:
            raise ValueError(f"a window of {self.size} does not fit a length of {length}")
        starts = self.stride * np.arange(count) - self.padding
        return starts[:, None] + self.dilation * np.arange(self.size)

    def sides(self, length: int) -> tuple[int, int]:
        """Return how far the windows reach before and after the axis."""
        return self.padding, max(int(self.positions(length)[-1, -1]) + 1 - length, 0)


def adaptive(length: int, count: int) -> np.ndarray:
    """Return `count` windows that cover an axis. A short row is filled up with -1."""
    numbers = np.arange(count)[:, None]
    starts, ends = numbers * length // max(count, 1), -(-(numbers + 1) * length // max(count, 1))
    positions = starts + np.arange((ends - starts).max(initial=1))
    return np.where(positions < ends, positions, -1)
