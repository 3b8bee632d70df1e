"""What ``nutpie.compile_pymc_model`` returns for jaxlinker, and ``nutpie.sample`` takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from nutpie.sample import CompiledModel as NutpieModel
from pytensor.compile.mode import Mode

from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.pymc import diagnosis
from jaxlinker.pymc.audit import Audit
from jaxlinker.pymc.engines import upstream
from jaxlinker.pymc.engines.nutpie.audit import DrawAudit
from jaxlinker.pymc.engines.nutpie.code import Code
from jaxlinker.pymc.engines.nutpie.run import NoStart, Run
from jaxlinker.pymc.graphs import ModelGraph
from jaxlinker.pymc.posterior import Posterior

Coords = Mapping[str, Sequence[object]]


@dataclass(frozen=True)
class CompiledModel(upstream.OwnSampler, NutpieModel):
    posterior: Posterior
    logp: Code
    expand: Code
    labels: Coords

    @classmethod
    @collector_paused()
    def of(cls, posterior: Posterior, earlier: Coords | None = None) -> CompiledModel:
        """Compile a posterior. Any `earlier` coords take the place of the model's current ones."""
        model = posterior.model
        with diagnosis.blaming(model, posterior.layout.point(posterior.start).copy):
            logp = Code(posterior, posterior.logp_and_grad)
            expand = Code(posterior, posterior.expand)
        shapes = dict(zip(posterior.names, expand.shapes))
        transformed = [
            model.rvs_to_values[v].name for v in model.free_RVs if model.rvs_to_transforms.get(v)
        ]
        dims, coords = upstream.nutpie_labels(model, shapes, transformed)
        for name, shape in shapes.items():  # `with_data` brings new rows, but no labels.
            for dim, length in zip(dims.get(name, ()), shape):
                if earlier and dim in earlier:
                    fits = len(earlier[dim]) == length
                    coords[dim] = earlier[dim] if fits else pd.RangeIndex(length)
        return cls(dims, posterior, logp, expand, coords, reparameterized_names=transformed)

    @property
    def n_dim(self) -> int:
        return self.posterior.start.size

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return dict(zip(self.posterior.names, self.expand.shapes))

    @property
    def coords(self) -> Coords:
        return self.labels

    @property
    def audit(self) -> DrawAudit | None:
        if (audit := self.posterior.audit) is None:
            return None
        return DrawAudit(audit, self.posterior.stored, self.posterior.names)

    def with_data(self, **updates: ArrayLike) -> CompiledModel:
        """Return the model with other values of some `pm.Data`."""
        return self.of(self.posterior.with_data(updates), self.labels)

    def open(self, workers: int) -> Run:
        """Start the C functions, or raise an error that says why no start is valid."""
        try:
            return Run(self.posterior, self.logp, self.expand, workers)
        except NoStart as caught:
            last = caught
        posterior, pure = self.posterior, self.logp.pure
        by_default = posterior.options.gradient is None and pure and pure.gradient == "jax"
        if by_default and np.isfinite(last.logp) and not np.isfinite(last.gradient).all():
            # PyTensor's rewrites of its own gradient remove some products of zero and infinity.
            options = replace(posterior.options, gradient="pytensor")
            return self.of(replace(posterior, options=options)).open(workers)
        point, gradient = map(posterior.layout.point, (last.position, last.gradient))
        raise diagnosis.bad_start(posterior.model, point, gradient)

    def start(
        self, settings: Mapping[str, Any], cores: int, launch: Callable[[object], object]
    ) -> Run:
        if settings.get("adaptation") == "flow":
            raise NotImplementedError(
                "Adaptation by a normalizing flow needs nutpie's JAX backend: use pm.sample, or "
                "call jaxlinker.pytensor.install() and compile with backend='jax'."
            )
        run = self.open(min(cores, settings["settings"]["num_chains"]))
        try:
            labels = self.shapes, self.dims or {}, self.coords
            model = upstream.nutpie_model(run.logp, run.expand, run.start, self.n_dim, *labels)
            run.sampler = launch(model)
        except BaseException:
            run.close()
            raise
        return run


def with_audit(compiled: object, model: pm.Model, mode: Mode) -> object:
    """Add an audit to a model that nutpie has compiled with its own JAX backend."""
    density = ModelGraph.of_density(model).detached()
    audit = Audit(model, mode, density, density.data_values({}))
    vars(compiled)["audit"] = DrawAudit(audit)
    return compiled
