"""A PyMC model as nutpie samples it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.pytensor.sampling import diagnosis, series
from jaxlinker.pytensor.sampling.graphs import ModelGraph, sampling_mode, value_of
from jaxlinker.pytensor.sampling.programs import Program, Setting
from jaxlinker.pytensor.sampling.run import NoStart, Run
from jaxlinker.pytensor.sampling.starts import Starts


@dataclass(frozen=True)
class SampledModel:
    """A model's two programs. `gradient` is the one that the user asked for, if any.

    `starts` are `live_starts` for the data of `setting`.
    """

    model: Any
    density: ModelGraph
    stored: ModelGraph
    names: list[str]
    live_starts: Starts
    starts: Starts
    setting: Setting
    gradient: str | None

    @cached_property
    def programs(self) -> tuple[Program, Program]:
        with diagnosis.blaming(self.model, self.starts.layout.point(self.setting.start).copy):
            density = Program("log_density", self.density, self.setting, self.gradient or "jax")
            expand = Program("expand", self.stored, self.setting, None)
            _ = expand.shapes
        return density, expand

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of all that is stored of a draw."""
        return dict(zip(self.names, self.programs[1].shapes))

    def with_data(self, updates: Mapping[str, Any]) -> SampledModel:
        data = dict(self.setting.data)
        for name, value in updates.items():
            if not (clones := [v for v in data if v.name == name]):
                raise KeyError(f"The model has no data named {name!r}")
            value = clones[0].type.filter(np.array(value), allow_downcast=True)
            data |= dict.fromkeys(clones, value)
        starts = self.live_starts.given(data)
        with diagnosis.blaming(self.model, None):
            setting = replace(self.setting, layout=starts.layout, start=starts(0), data=data)
        return replace(self, starts=starts, setting=setting)

    def run(self, cores: int) -> Run:
        """Start the programs, or say why no chain could start."""
        try:
            return Run(self.model, self.programs, self.starts, cores)
        except NoStart as caught:
            last = caught
        by_jax = self.programs[0].gradient == "jax" and self.gradient is None
        if by_jax and np.isfinite(last.value) and not np.isfinite(last.gradient).all():
            # PyTensor's rewrites of its own gradient remove some products of zero and infinity.
            return replace(self, gradient="pytensor").run(cores)
        layout = self.starts.layout
        raise diagnosis.bad_start(self.model, layout.point(last.point), layout.point(last.gradient))


@collector_paused()
def prepare(
    model: Any,
    mode: Any,
    *,
    density: ModelGraph | None = None,
    var_names: Collection[str] | None = None,
    gradient_backend: str | None = None,
    initial_points: Mapping[Any, Any] | None = None,
    jitter_rvs: Collection[Any] | None = None,
    default_initialization_strategy: str = "support_point",
    freeze_model: bool | None = None,
) -> SampledModel:
    """Compile a model, with the options of ``nutpie.compile_pymc_model``.

    `density` comes from a `pm.sample` under way, during which the model's data stay as they are.
    """
    gradient = gradient_backend and gradient_backend.lower()
    if gradient not in (None, "jax", "pytensor"):
        raise ValueError(f"gradient_backend is 'jax' or 'pytensor', got {gradient_backend!r}")
    if jitter_rvs is None and default_initialization_strategy == "support_point":
        jitter_rvs = set(model.free_RVs)
    strategy = {"default_strategy": default_initialization_strategy, "jitter_rvs": jitter_rvs}
    make = partial(Starts.of, model, overrides=initial_points, **strategy)
    live = replace(series.once((model, "starts"), make))  # Without an earlier fit's layout.
    with diagnosis.blaming(model, None):
        layout = live.layout
    derived = [
        v
        for v in series.once((model, "derived"), lambda: model.unobserved_value_vars)
        if v.name not in layout.names and (var_names is None or v.name in var_names)
    ]
    outlives_data = density is None
    density = density or ModelGraph(model, [model.logp()])
    stored = series.once((model, "stored"), partial(ModelGraph, model, model.value_vars + derived))
    data = {v: value_of(v) for v in (*density.data, *stored.data, *live.data)}
    starts = live.given(data) if outlives_data else live
    setting = Setting(layout, starts(0), data, sampling_mode(mode, model), freeze_model)
    names = [*layout.names, *(v.name for v in derived)]
    sampled = SampledModel(model, density, stored, names, live, starts, setting, gradient)
    _ = sampled.programs
    return sampled
