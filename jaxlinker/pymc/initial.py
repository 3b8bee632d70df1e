"""PyMC's initial points, as a sampler's positions."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pymc as pm
from pymc.initial_point import StartDict, make_initial_point_fn
from pymc.pytensorf import find_rng_nodes, reseed_rngs
from pytensor.compile import SharedVariable
from pytensor.compile.executor import Function
from pytensor.graph import Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType

from jaxlinker.pymc.graphs import PositionLayout

_lock = threading.Lock()  # Copies of a function share its generators.


@dataclass(frozen=True)
class StartingPoints:
    """Maps a seed to a position.

    `original` is PyMC's function, which reads the model's data. It gives a value for each of
    `variables`. `function` is that, or a copy with other data.
    """

    variables: list[Variable]
    original: Function
    function: Function
    generators: Sequence[SharedVariable]

    @classmethod
    def of(
        cls,
        model: pm.Model,
        overrides: StartDict | None = None,
        jitter_rvs: set[TensorVariable] | None = None,
        strategy: str = "support_point",
    ) -> StartingPoints:
        """Take the options of ``make_initial_point_fn``, with nutpie's default for the jitter."""
        if jitter_rvs is None and strategy == "support_point":
            jitter_rvs = set(model.free_RVs)
        seeded = make_initial_point_fn(
            model=model, overrides=overrides, jitter_rvs=jitter_rvs, default_strategy=strategy
        )
        function = vars(seeded)["__wrapped__"]
        generators = find_rng_nodes(function.maker.fgraph.outputs)
        return cls(model.value_vars, function, function, generators)

    @property
    def data(self) -> list[SharedVariable]:
        return [v for v in self.original.get_shared() if not isinstance(v.type, RandomType)]

    def given(self, data: Mapping[SharedVariable, np.ndarray]) -> StartingPoints:
        """Return starting points that keep to `data`, whatever the model's become."""
        swap = {v: type(v)(type=v.type, value=data[v], strict=False) for v in self.data}
        return replace(self, function=self.original.copy(swap=swap))

    def _point(self, seed: int) -> dict[str, np.ndarray]:
        with _lock:
            reseed_rngs(self.generators, seed)
            return dict(zip((str(v.name) for v in self.variables), self.function()))

    @cached_property
    def layout(self) -> PositionLayout:
        return PositionLayout.of(self.variables, self._point(0))

    def __call__(self, seed: int) -> np.ndarray:
        point = self._point(seed)
        for name, shape in zip(self.layout.names, self.layout.shapes):
            if np.shape(point[name]) != shape:  # Compiled code would write past the vector's end.
                raise ValueError(
                    f"{name!r} has the shape {shape} in one start, and {np.shape(point[name])} in "
                    "another. A sampled variable must keep its shape."
                )
        return self.layout.join(point)
