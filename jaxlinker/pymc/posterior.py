"""`Posterior`: all that an engine knows of a PyMC model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn

import jax
import numpy as np
import pymc as pm
import pytensor
from numpy.typing import ArrayLike
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode
from pytensor.graph import Variable
from pytensor.graph.traversal import graph_inputs

from jaxlinker.linker.compile import process
from jaxlinker.pymc import diagnosis
from jaxlinker.pymc.audit import Audit
from jaxlinker.pymc.cache import FitCache
from jaxlinker.pymc.fit import Fit
from jaxlinker.pymc.functions import ModelFunction
from jaxlinker.pymc.graphs import ModelGraph, PositionLayout, value_of
from jaxlinker.pymc.initial import StartingPoints
from jaxlinker.pymc.options import Options
from jaxlinker.pymc.reference import Data


@dataclass(frozen=True)
class Posterior:
    """A model with its data, as two functions of a position: `logp_and_grad` and `expand`.

    Attributes:
        density: The graph of the log density.
        stored: The graph of all that is stored of a draw, under `names`.
        data: The value of each shared variable. The model's own may have changed since.
        starts: Gives the first position of a chain, for these data.
    """

    density: ModelGraph
    stored: ModelGraph
    names: list[str]
    data: Data
    starts: StartingPoints
    options: Options
    cache: FitCache

    @classmethod
    def of(
        cls,
        model: pm.Model,
        options: Options,
        starts: StartingPoints,
        var_names: Iterable[str] | None = None,
        fit: Fit | None = None,
    ) -> Posterior:
        """Return the posterior of a model as it stands.

        The value variables are stored, and those of the others that `var_names` has. Outside a
        `fit` the user may go on to change the model, so the posterior takes copies.
        """
        if process.forked:
            raise process.fork_error()
        with diagnosis.blaming(model, None):
            sampled = starts.layout.names
        derived = [v for v in model.unobserved_value_vars if v.name not in sampled]
        if var_names is not None:
            wanted = set(var_names)
            derived = [v for v in derived if v.name in wanted]
        stored = ModelGraph(model, model.value_vars + derived)
        if fit is None:
            cache = FitCache()
            density, stored = ModelGraph.of_density(model).detached(), stored.detached()
        else:
            cache = fit.cache
            density = fit.density or ModelGraph.of_density(model).reused(cache, "density")
            stored = stored.reused(cache, "stored")
        data = {v: value_of(v) for v in (*density.data, *stored.data, *starts.data)}
        if fit is None or fit.batch is not None:
            starts = starts.given(data)
        names = [*sampled, *(v.name for v in derived)]
        return cls(density, stored, names, data, starts, options, cache)

    def __post_init__(self) -> None:
        with diagnosis.blaming(self.model, None):
            point = self.layout.point(self.start)
        with diagnosis.blaming(self.model, point.copy):
            for graph in (self.density, self.stored):
                graph.require_no_runtime_broadcasting(point, self.data)

    @property
    def model(self) -> pm.Model:
        return self.density.model

    @property
    def layout(self) -> PositionLayout:
        return self.starts.layout

    @cached_property
    def start(self) -> np.ndarray:
        """Some position, at which the log density need not be finite."""
        return self.starts(0)

    @cached_property
    def logp_and_grad(self) -> ModelFunction:
        return ModelFunction(self.density, self.layout, self.data, self.options, self.cache, True)

    @cached_property
    def expand(self) -> ModelFunction:
        """The function from a position to all that is stored of it."""
        return self.function_of(self.stored)

    def function_of(self, graph: ModelGraph) -> ModelFunction:
        """Return the function of another graph of the model."""
        data = graph.data_values(self.data)
        return ModelFunction(graph, self.layout, data, self.options, self.cache)

    @cached_property
    def audit(self) -> Audit | None:
        if not self.options.audit:
            return None
        return Audit(self.model, self.options.mode, self.density, self.data)

    def raise_failure(
        self,
        function: ModelFunction,
        position: np.ndarray,
        error: BaseException | None = None,
        keys: Sequence[np.ndarray] = (),
    ) -> NoReturn:
        """Raise `error`, or else that for which a pure function's status at `position` is fatal."""
        with diagnosis.blaming(self.model, self.layout.point(position).copy):
            if error is not None:
                raise error
            function.values(position, keys)  # The rewrites of a gradient may hide a failure.
            if function.is_density:
                function.evaluate(position, np.random.default_rng(0))
        raise RuntimeError(f"A check failed at the point {position}, but only by a rounding error.")

    def untuned(self) -> Posterior:
        """Return the posterior without our tunings, and with nothing cached."""
        options = self.options.untuned()
        density, stored = self.density.uncached(), self.stored.uncached()
        return replace(self, density=density, stored=stored, options=options, cache=FitCache())

    def on(self, device: jax.Device, unfrozen: bool) -> Posterior:
        """Return the posterior for another device.

        With `unfrozen`, the fits of a batch take their data as arguments, and can share one call.
        """
        options = replace(self.options, device=device)
        if unfrozen and options.padded_axes is not None and options.freeze is None:
            options = replace(options, freeze=False)
        return replace(self, options=options)

    def with_data(self, updates: Mapping[str, ArrayLike]) -> Posterior:
        """Return the posterior for other values of some `pm.Data`."""
        given: dict[SharedVariable, np.ndarray] = {}
        for name, value in updates.items():
            if not (clones := [v for v in self.data if v.name == name]):
                raise KeyError(f"The model has no data named {name!r}")
            array = clones[0].type.filter(np.array(value), allow_downcast=True)
            given |= dict.fromkeys(clones, array)
        data = {**self.data, **given}
        data |= _lengths_of_dims(self.model, data, given) | given
        density, stored = self.density.uncached(), self.stored.uncached()
        starts = self.starts.given(data)
        return Posterior(density, stored, self.names, data, starts, self.options, FitCache())


def _lengths_of_dims(model: pm.Model, data: Data, given: Data) -> dict[SharedVariable, np.ndarray]:
    """Return the new length of each dim of the `given` data, and of what is observed in them."""
    names = {v.name for v in given}
    by_name = {v.name: x for v, x in data.items()}
    shapes = {v.name: by_name[v.name].shape for v in model.data_vars if v.name in names}
    for variable in model.observed_RVs:
        observed = model.rvs_to_values[variable]
        sources = [
            v for v in graph_inputs([observed]) if isinstance(v, SharedVariable) and v in data
        ]
        if names.intersection(v.name for v in sources):
            values: dict[Variable, Variable] = {v: v.type.filter_variable(data[v]) for v in sources}
            shape = pytensor.function([], observed.shape, givens=values, mode=Mode("py", "None"))
            shapes[variable.name] = shape()
    # The starts have clones of the lengths, with the same container. A computed length has none.
    lengths = {
        getattr(model.dim_lengths[dim], "container", None): length
        for name, shape in shapes.items()
        for dim, length in zip(model.named_vars_to_dims.get(name, ()), shape)
        if dim is not None
    }
    return {v: np.array(lengths[v.container], v.type.dtype) for v in data if v.container in lengths}
