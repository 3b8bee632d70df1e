"""A linear change of variables between nutpie and a posterior's C functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources

import numpy as np

from jaxlinker.linker.cfunc import compile_ir
from jaxlinker.pymc.engines.nutpie.adapter import Adapter

MAX_SIZE = 1 << 16  # coordinates.ll keeps a position on the chain's stack.


@dataclass(frozen=True)
class Coordinates:
    """The sampler's *point* z stands for the position ``center + scales * stretched(z)``.

    That stretches z by each of `stretches` along a row of `directions`, which are orthonormal. The
    Jacobian is constant, so the log density stays the model's own.
    """

    center: np.ndarray
    scales: np.ndarray
    directions: np.ndarray
    stretches: np.ndarray

    @property
    def seconds(self) -> float:
        """A guess at the time that they add to one gradient."""
        return 4e-10 * self.directions.size

    def positions(self, points: np.ndarray) -> np.ndarray:
        return self.center + self.scales * self._stretched(points, self.stretches)

    def points(self, positions: np.ndarray) -> np.ndarray:
        return self._stretched((positions - self.center) / self.scales, 1 / self.stretches)

    def gradients(self, at_points: np.ndarray) -> np.ndarray:
        """Return the gradients with respect to positions, given those with respect to points."""
        return self._stretched(at_points, 1 / self.stretches) / self.scales

    def _stretched(self, vectors: np.ndarray, stretches: np.ndarray) -> np.ndarray:
        # Not by BLAS, whose rounding depends on its number of threads.
        lengths = np.einsum("...i,ki->...k", vectors, self.directions)
        return vectors + np.einsum("...k,ki->...i", lengths * (stretches - 1), self.directions)


@functools.cache
def _native_functions() -> Callable[[str], int]:
    source = resources.files(__package__).joinpath("coordinates.ll").read_text()
    return compile_ir(source, optimize=True)


class Changed:
    """An adapter's function, "logp" or "expand", as a function of a point of `coordinates`."""

    def __init__(self, adapter: Adapter, coordinates: Coordinates) -> None:
        self._adapter = adapter
        arrays = (
            coordinates.center,
            coordinates.scales,
            coordinates.directions,
            coordinates.stretches,
        )
        self._arrays = [np.ascontiguousarray(x, "float64") for x in arrays]
        center, scales, directions, stretches = (array.ctypes.data for array in self._arrays)
        inner, count = (adapter.address, adapter.user_data), len(coordinates.stretches)
        self._fields = np.array([*inner, center, scales, count, directions, stretches], "uint64")
        self.address = _native_functions()(adapter.name)
        self.user_data = self._fields.ctypes.data


def in_coordinates(coordinates: Coordinates | None, adapter: Adapter) -> Adapter | Changed:
    return adapter if coordinates is None else Changed(adapter, coordinates)
