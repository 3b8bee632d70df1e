"""What ``nutpie.compile_pymc_model`` returns for jaxlinker, and ``nutpie.sample`` takes."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import numpy as np
import pandas as pd
import pymc as pm
from numpy.typing import ArrayLike
from nutpie.sample import CompiledModel as NutpieModel
from pytensor.compile.mode import Mode
from xarray import DataTree

from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.pymc import diagnosis
from jaxlinker.pymc.audit import Audit
from jaxlinker.pymc.engines import upstream
from jaxlinker.pymc.engines.nutpie import pilot
from jaxlinker.pymc.engines.nutpie.audit import DrawAudit
from jaxlinker.pymc.engines.nutpie.code import Code
from jaxlinker.pymc.engines.nutpie.coordinates import in_coordinates
from jaxlinker.pymc.engines.nutpie.plan import Plan
from jaxlinker.pymc.engines.nutpie.run import NoStart, Run
from jaxlinker.pymc.graphs import ModelGraph
from jaxlinker.pymc.posterior import Posterior

Coords = Mapping[str, Sequence[object]]
T = TypeVar("T")
_pymc_logger = logging.getLogger("pymc.sampling.mcmc")  # Users see what it says of a fit.


@dataclass(frozen=True)
class CompiledModel(upstream.OwnSampler, NutpieModel):
    posterior: Posterior
    logp: Code
    expand: Code
    labels: Coords
    call_options: Mapping[str, object] = field(default_factory=dict)
    cores: int | None = None

    @classmethod
    @collector_paused()
    def of(cls, posterior: Posterior, earlier: Coords | None = None) -> CompiledModel:
        """Compile a posterior. Any `earlier` coords take the place of the model's current ones."""
        model = posterior.model
        with (
            jax.default_device(posterior.options.device),
            diagnosis.blaming(model, posterior.layout.point(posterior.start).copy),
        ):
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

    def for_call(self, options: Mapping[str, object], cores: int | None) -> CompiledModel:
        """Return the model for ``nutpie.sample(**options)``, by a user who allows so many cores."""
        return replace(self, call_options=options, cores=cores)

    def open(self, plan: Plan) -> Run:
        """Start the C functions, or raise an error that says why no start is valid."""
        try:
            return Run(self.posterior, self.logp, self.expand, plan)
        except NoStart as caught:
            last = caught
        posterior, pure = self.posterior, self.logp.pure
        by_default = posterior.options.gradient is None and pure and pure.gradient == "jax"
        if by_default and np.isfinite(last.logp) and not np.isfinite(last.gradient).all():
            # PyTensor's rewrites of its own gradient remove some products of zero and infinity.
            options = replace(posterior.options, gradient="pytensor")
            return self.of(replace(posterior, options=options)).open(plan)
        point, gradient = map(posterior.layout.point, (last.position, last.gradient))
        raise diagnosis.bad_start(posterior.model, point, gradient)

    def start(self, settings: Mapping[str, Any], cores: int, launch: upstream.Launch) -> Run:
        if settings.get("adaptation") == "flow":
            raise NotImplementedError(
                "Adaptation by a normalizing flow needs nutpie's JAX backend: use pm.sample, or "
                "call jaxlinker.pytensor.install() and compile with backend='jax'."
            )
        devices, chains = self.posterior.options.devices, settings["settings"]["num_chains"]
        plan = Plan.of(self.logp.cost, devices, chains, cores, self.cores)
        with jax.default_device(self.posterior.options.device):
            run = self.open(plan)
            try:
                choice = pilot.choose(run, self.call_options, settings["settings"])
                run.attributes = {"jaxlinker_device": str(run.plan), **choice.attributes}
                if devices.gpu is not None:
                    _pymc_logger.info("jaxlinker runs %s", run.plan)
                logp, expand = (
                    in_coordinates(choice.coordinates, f) for f in (run.logp, run.expand)
                )
                labels = self.shapes, self.dims or {}, self.coords
                model = upstream.nutpie_model(logp, expand, choice.start, self.n_dim, *labels)
                run.sampler = launch(model, run.plan.chains_at_once, choice.settings)
            except BaseException:
                run.close()
                raise
        return run


def label_trace(original: Callable[..., T], background: object, results: object) -> T:
    """Make nutpie's trace, and say in its attributes what was chosen for the run."""
    trace = original(background, results)
    attributes = getattr(upstream.sampler_of(background), "attributes", None)
    if attributes and isinstance(trace, DataTree) and "sample_stats" in trace.children:
        trace["sample_stats"].attrs.update(attributes)
    return trace


def with_audit(compiled: object, model: pm.Model, mode: Mode) -> object:
    """Add an audit to a model that nutpie has compiled with its own JAX backend."""
    density = ModelGraph.of_density(model).detached()
    audit = Audit(model, mode, density, density.data_values({}))
    vars(compiled)["audit"] = DrawAudit(audit)
    return compiled
