"""Reads large shared variables without copying them in each call."""

import sys
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxlinker.linker.compile.placement import runs_on_cpu
from jaxlinker.linker.compile.transfer import ALIGNMENT, aligned_zeros, is_cheap_to_copy
from jaxlinker.linker.trace.settings import standard
from jaxlinker.lowering.values import Array
from jaxlinker.pickles import Portable


class Resident(Portable):
    """Reads the storage cell of a dense shared variable, which keeps holding a NumPy array.

    On the CPU it returns the cell's own array, so edits in place are seen. On another device, or
    over a mesh, it returns a cached device copy. Other modes update the array in place without
    notice, so each read compares it with a snapshot of its bytes, unless it is read-only.
    """

    def __init__(self, cell: list[Any]) -> None:
        self.cell = cell
        self.sharding: jax.sharding.Sharding | None = None
        # A weak reference to the array last read, its device copy, and the snapshot.
        self._latest: tuple[Callable[[], Any], jax.Array | None, bytearray | None]
        self._latest = (lambda: None), None, None

    def __reduce__(self) -> tuple[object, ...]:
        return Resident, (self.cell,)

    def read(self) -> Array:
        """Return the current value."""
        if self.sharding is None and _is_small(self.cell[0]):
            return self.cell[0]
        source, copy, contents = self._latest
        if source() is self.cell[0] and (contents is None or contents == _bytes(self.cell[0])):
            return self.cell[0] if copy is None else copy
        if type(self.cell[0]) is not np.ndarray:
            return self.cell[0]
        if self.sharding is None and runs_on_cpu(()):
            self._align()
            self.remember(None)
            return self.cell[0]
        with jax.enable_x64(True), jax.core.eval_context(), standard():
            copy = jax.device_put(self.cell[0].copy(), self.sharding)
        self.remember(copy)
        return copy

    def remember(self, copy: jax.Array | None) -> None:
        """Record `copy` as the device copy of the cell's array, or None to use the array itself."""
        data = self.cell[0]
        is_fixed = copy is None or (data.flags.owndata and not data.flags.writeable)
        self._latest = weakref.ref(data), copy, None if is_fixed else bytearray(_bytes(data))

    def _align(self) -> None:
        """Move the array to aligned memory, which XLA reads in place, if only the cell holds it."""
        alone = sys.getrefcount(self.cell[0]) == 2  # The cell and this call.
        data = self.cell[0]
        misplaced = data.ctypes.data % ALIGNMENT or not data.flags.c_contiguous
        if alone and data.flags.owndata and misplaced:
            moved = aligned_zeros(data.shape, data.dtype)
            moved[...] = data
            self.cell[0] = moved


def _is_small(data: object) -> bool:
    return type(data) is np.ndarray and is_cheap_to_copy(data)


def _bytes(array: np.ndarray) -> memoryview:
    """Return a view of an array's bytes. Comparing a ``bytearray`` with it uses ``memcmp``."""
    return array.ravel("K").view(np.uint8).data
