"""Which sizes have varied between calls, and when to stop compiling for exact sizes."""

from collections.abc import Hashable, Mapping
from typing import Generic, TypeVar

from jaxlinker.pickles import Portable

Axis = TypeVar("Axis", bound=Hashable)

# This many shapes get exact programs. A data set's batches have two, since the last is shorter.
EXACT_SHAPES = 2


class SizeHistory(Portable, Generic[Axis]):
    """The sizes of a sequence of calls. An `Axis` is whatever names one size of a call."""

    def __init__(self) -> None:
        self._exact: list[Mapping[Axis, int]] = []
        self.varied: set[Axis] = set()

    def record(self, sizes: Mapping[Axis, int]) -> None:
        """Add the sizes of one call."""
        if len(self._exact) < EXACT_SHAPES and sizes not in self._exact:
            self._exact.append(sizes)
        first = self._exact[0]
        self.varied.update(axis for axis, size in sizes.items() if size != first.get(axis))

    def is_exact(self, sizes: Mapping[Axis, int]) -> bool:
        """Whether these sizes come early enough for a program of their own, recorded or not."""
        return len(self._exact) < EXACT_SHAPES or sizes in self._exact
