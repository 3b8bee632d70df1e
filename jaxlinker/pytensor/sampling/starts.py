"""PyMC's initial points, as a sampler's vectors."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pymc.initial_point import make_initial_point_fn
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.compile import SharedVariable
from pytensor.tensor.random.type import RandomType

from jaxlinker.pytensor.sampling.graphs import Layout

_lock = threading.Lock()  # Copies of a function share its generators.


@dataclass(frozen=True)
class Starts:
    """`function` gives a value for each of `variables`, and takes its `generators` as shared."""

    variables: list[Any]
    function: Any
    generators: list[Any]

    @classmethod
    def of(cls, model: Any, **options: Any) -> Starts:
        """Return starts that follow the model's data."""
        function = make_initial_point_fn(model=model, **options).__wrapped__
        return cls(model.value_vars, function, find_rng_nodes(function.maker.fgraph.outputs))

    @property
    def data(self) -> list[SharedVariable]:
        return [v for v in self.function.get_shared() if not isinstance(v.type, RandomType)]

    def given(self, data: Mapping[Any, Any]) -> Starts:
        """Return starts that keep to `data`, whatever the model's become."""
        swap = {v: type(v)(type=v.type, value=data[v], strict=False) for v in self.data}
        return Starts(self.variables, self.function.copy(swap=swap), self.generators)

    def _point(self, seed: int) -> dict[str, np.ndarray]:
        with _lock:
            reseed_rngs(self.generators, seed)
            return dict(zip((v.name for v in self.variables), self.function()))

    @cached_property
    def layout(self) -> Layout:
        return Layout.of(self.variables, self._point(0))

    def __call__(self, seed: int) -> np.ndarray:
        point = self._point(seed)
        for name, shape in zip(self.layout.names, self.layout.shapes):
            if np.shape(point[name]) != shape:  # Compiled code would write past the vector's end.
                raise ValueError(
                    f"{name!r} has the shape {shape} in one start, and {np.shape(point[name])} in "
                    "another. A sampled variable must keep its shape."
                )
        return self.layout.join(point)
