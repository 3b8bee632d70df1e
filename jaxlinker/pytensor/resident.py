"""Large shared variables without a copy in each call. Their cells still hold NumPy arrays."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import jax
import numpy as np

from jaxlinker.linker.compile.placement import runs_on_cpu
from jaxlinker.linker.compile.transfer import ALIGNMENT, aligned_zeros, is_cheap_to_copy
from jaxlinker.linker.trace.settings import standard
from jaxlinker.pickles import Portable


class Resident(Portable):
    """Reads the cell of a dense shared variable in the form that is cheapest to compute with.

    On the CPU that is the cell's own array, so edits in place are seen. On another device, or over
    a mesh, it is a copy that lasts until the cell's contents change. Other modes update them in
    place and leave no trace, so each read compares them, unless the array is read-only.
    """

    def __init__(self, cell: list[Any]) -> None:
        self.cell = cell
        self.sharding: Any = None
        self._latest: tuple[Any, jax.Array | None, bytearray | None] = (lambda: None), None, None

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, (self.cell,)

    def read(self) -> Any:
        """Return the current value."""
        source, copy, contents = self._latest
        if source() is self.cell[0] and (contents is None or contents == _bytes(self.cell[0])):
            return self.cell[0] if copy is None else copy
        if type(self.cell[0]) is not np.ndarray:
            return self.cell[0]
        if self.sharding is None and (is_cheap_to_copy(self.cell[0]) or runs_on_cpu(())):
            self._align()
            self.stand_for(None)
            return self.cell[0]
        with jax.enable_x64(True), jax.core.eval_context(), standard():
            self.stand_for(copy := jax.device_put(self.cell[0].copy(), self.sharding))
        return copy

    def stand_for(self, copy: jax.Array | None) -> None:
        """Let `copy` take the place of the array that the cell holds now."""
        data = self.cell[0]
        is_fixed = copy is None or (data.flags.owndata and not data.flags.writeable)
        self._latest = weakref.ref(data), copy, None if is_fixed else bytearray(_bytes(data))

    def _align(self) -> None:
        """Move the array to where XLA can read it in place, if no one else could tell."""
        alone = sys.getrefcount(self.cell[0]) == 2  # The cell and this call.
        data = self.cell[0]
        misplaced = data.ctypes.data % ALIGNMENT or not data.flags.c_contiguous
        if alone and data.flags.owndata and misplaced and not is_cheap_to_copy(data):
            moved = aligned_zeros(data.shape, data.dtype)
            moved[...] = data
            self.cell[0] = moved


def _bytes(array: np.ndarray) -> memoryview:
    """Return an array's memory, which a ``bytearray`` compares itself to with ``memcmp``."""
    return array.ravel("K").view(np.uint8).data
