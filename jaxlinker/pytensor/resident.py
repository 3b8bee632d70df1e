"""Large shared variables without a copy in each call. Their cells still hold NumPy arrays."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import jax
import numpy as np

from jaxlinker.linker.placement import runs_on_cpu
from jaxlinker.linker.transfer import ALIGNMENT, aligned_zeros, is_cheap_to_copy


class Resident:
    """Reads the cell of a dense shared variable in the form that is cheapest to compute with.

    On the CPU that is the cell's own array, so edits in place are seen. On another device, or over
    a mesh, it is a copy that lasts until the cell holds another array.
    """

    def __init__(self, cell: list[Any]) -> None:
        self.cell = cell
        self.sharding: Any = None
        self._latest: tuple[Any, jax.Array | None] = (lambda: None), None

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, (self.cell,)

    def read(self) -> Any:
        """Return the current value."""
        source, copy = self._latest
        if source() is self.cell[0]:
            return self.cell[0] if copy is None else copy
        if type(self.cell[0]) is not np.ndarray:
            return self.cell[0]
        if self.sharding is None and (is_cheap_to_copy(self.cell[0]) or runs_on_cpu(())):
            self._align()
            self.stand_for(None)
        else:
            with jax.enable_x64(True), jax.core.eval_context():
                self.stand_for(jax.device_put(self.cell[0].copy(), self.sharding))
        return self.read()

    def stand_for(self, copy: jax.Array | None) -> None:
        """Let `copy` take the place of the array that the cell holds now."""
        self._latest = weakref.ref(self.cell[0]), copy

    def _align(self) -> None:
        """Move the array to where XLA can read it in place, if no one else could tell."""
        alone = sys.getrefcount(self.cell[0]) == 2  # The cell and this call.
        data = self.cell[0]
        misplaced = data.ctypes.data % ALIGNMENT or not data.flags.c_contiguous
        if alone and data.flags.owndata and misplaced and not is_cheap_to_copy(data):
            moved = aligned_zeros(data.shape, data.dtype)
            moved[...] = data
            self.cell[0] = moved
