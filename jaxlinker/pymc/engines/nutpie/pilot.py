"""Choosing the coordinates that nutpie samples in, from short pilot runs.

Each pilot run goes on where the last ended, in the best coordinates so far. Once the chains have
reached the bulk of the posterior, its curvature decides. Nothing is timed, so the seed fixes the
choice. Unless other coordinates clearly pay, the fit is exactly that of ``adaptation="diag"``.

Rounder coordinates allow longer steps, which diverge sooner where the curvature varies. There they
must first pass a longer *trial* run with no divergence, and the fit then takes shorter steps than
the trial did.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow
from threadpoolctl import ThreadpoolController

from jaxlinker.pymc.engines import upstream
from jaxlinker.pymc.engines.nutpie import curvature
from jaxlinker.pymc.engines.nutpie.adapter import StoreNothing
from jaxlinker.pymc.engines.nutpie.coordinates import MAX_SIZE, Coordinates, in_coordinates
from jaxlinker.pymc.engines.nutpie.run import Run

# The options of ``nutpie.sample`` that mean the same in any coordinates. The others choose an
# adaptation or a step size, or store vectors of the sampler's own.
_ANY_COORDINATES = {
    *("draws", "tune", "chains", "cores", "seed", "target_accept", "init_mean", "blocking"),
    *("maxdepth", "mindepth", "max_energy_error", "save_warmup", "return_raw_trace", "zarr_store"),
    *(f"progress_{part}" for part in ("bar", "callback", "template", "style", "rate")),
}
_FEWEST_TUNING_DRAWS = 200  # A shorter fit would not repay the pilot.
_ROUNDS, _TUNING_DRAWS, _TRIAL_DRAWS, _DEPTH = 7, 50, 150, 5
_RANK, _RANK_FOR_DEEP_TREES = 64, 256

# Limits on `_Draws.unrest`.
_SETTLED, _TOO_FAR = 4.0, 1e3
# Limits on a `curvature.Shape`.
_LEAST_GAIN, _MOST_AFTER, _STEADY_VARIATION, _MOST_VARIATION = 1.3, 8.0, 1.5, 4.0
_LEAST_GAIN_BY_TRIAL = 4.0  # It must pay for the trial and for the shorter steps.
# The target of the acceptance rate after a trial. The more the coordinates gain, the shorter the
# steps that they replace, and so the further those were from diverging.
_CAREFUL, _MORE_CAREFUL, _LARGE_GAIN = 0.95, 0.99, 10

_thread_pools = functools.cache(ThreadpoolController)


@dataclass(frozen=True)
class Choice:
    """Other `coordinates` or none, and why.

    Attributes:
        start: Maps a chain's seed to its first point.
        gradients: How many the pilot has taken.
        settings: Those of nutpie's that change with the coordinates.
    """

    reason: str
    start: Callable[[int], np.ndarray]
    gradients: int = 0
    coordinates: Coordinates | None = None
    settings: Mapping[str, float] = field(default_factory=dict)

    @property
    def attributes(self) -> dict[str, str | int]:
        """What a trace says of it."""
        kind = "the model's own"
        if self.coordinates is not None:
            kind = f"stretched along {len(self.coordinates.stretches)} directions"
        return {
            "jaxlinker_coordinates": f"{kind}: {self.reason}",
            "jaxlinker_pilot_gradients": self.gradients,
        }


def choose(run: Run, options: Mapping[str, object], settings: Mapping[str, Any]) -> Choice:
    """Return the coordinates for a call of ``nutpie.sample``, given its options and settings."""
    for name, value in options.items():
        is_off = value is None or (value is False and name.startswith("store_"))
        # A call that does not block must return before a pilot could end.
        if (name not in _ANY_COORDINATES and not is_off) or (name == "blocking" and not value):
            return Choice(f"the call sets {name}", run.start)
    if settings["num_tune"] < _FEWEST_TUNING_DRAWS:
        return Choice("the fit is too short for a pilot", run.start)
    if run.posterior.density.generators:
        return Choice("the log density draws random numbers", run.start)
    if run.posterior.start.size > MAX_SIZE:
        return Choice("there are too many parameters", run.start)
    return _Pilot(run, settings["seed"], settings["num_chains"]).search(
        options.get("target_accept") is None
    )


class _Draws(NamedTuple):
    """A pilot run without its start. Each array has the axes chain and draw first."""

    positions: np.ndarray
    gradients: np.ndarray
    logp: np.ndarray
    steps: np.ndarray
    diverging: np.ndarray

    @property
    def unrest(self) -> float:
        """How far the chains' log densities lie apart or still move, in standard deviations."""
        halves = [half.mean(axis=1) for half in np.array_split(self.logp, 2, axis=1)]
        return float(np.ptp(halves) / np.sqrt(self.positions.shape[2] / 2))


class _Pilot:
    def __init__(self, run: Run, seed: int, chains: int) -> None:
        self._run, self._seed, self._chains = run, seed, chains
        self._seeds: set[int] = set()
        self._ends: dict[int, np.ndarray] = {}
        self._gradients = 0

    def search(self, may_set_target: bool) -> Choice:
        coordinates, is_trial = None, False
        for _ in range(_ROUNDS):
            draws = self._sample(coordinates, _TRIAL_DRAWS if is_trial else 0)
            if is_trial and draws.diverging.any():
                return self._decline("a trial in other coordinates has diverged")
            if not draws.unrest < _TOO_FAR or (shape := self._shape(draws)) is None:
                continue
            if draws.unrest < _SETTLED:
                gain = shape.before / shape.after / self._slowdown(shape.coordinates)
                if gain < _LEAST_GAIN:
                    return self._decline("other coordinates would gain too little")
                if coordinates is not None:  # These draws have been free to roam.
                    if shape.after > _MOST_AFTER:
                        return self._decline("no coordinates make it round, as in a mixture")
                    if not is_trial and shape.variation < _STEADY_VARIATION:
                        return self._accept(shape, is_careful=False)
                    if gain < _LEAST_GAIN_BY_TRIAL or shape.variation > _MOST_VARIATION:
                        return self._decline("the curvature varies, as in a funnel")
                    if is_trial:
                        return self._accept(shape, is_careful=may_set_target)
                    is_trial = True
            coordinates = shape.coordinates
        return self._decline("the pilot's chains did not come together")

    def _decline(self, reason: str) -> Choice:
        return Choice(reason, self._run.start, self._gradients)

    def _accept(self, shape: curvature.Shape, is_careful: bool) -> Choice:
        target = _MORE_CAREFUL if shape.before > _LARGE_GAIN * shape.after else _CAREFUL
        settings = {"target_accept": target} if is_careful else {}
        ratios = f"from {shape.before:.3g} to {shape.after:.3g}"
        reason = f"the posterior's widest extent over its narrowest falls {ratios}"
        start = self._starts(shape.coordinates)
        return Choice(reason, start, self._gradients, shape.coordinates, settings)

    def _starts(self, coordinates: Coordinates | None) -> Callable[[int], np.ndarray]:
        """Return nutpie's function from a chain's seed to the point at which a pilot chain ended.

        The chains of each run get the same seeds. One that cannot start asks again with a new seed.
        """

        def start(seed: int) -> np.ndarray:
            self._seeds.add(seed)
            usual = self._run.start(seed)  # That also gives the chain its generator and its lane.
            position = self._ends.get(seed, usual)
            return position if coordinates is None else coordinates.points(position)

        return start

    def _sample(self, coordinates: Coordinates | None, draws: int) -> _Draws:
        """Return the `draws` after tuning, or with none the second half of tuning."""
        run = self._run
        logp, start = in_coordinates(coordinates, run.logp), self._starts(coordinates)
        model = upstream.nutpie_model(
            logp, StoreNothing(), start, run.posterior.start.size, {}, {}, {}
        )
        self._seeds.clear()
        sampler = upstream.nutpie_sampler(
            model,
            run.plan.chains_at_once,
            self._seed,
            early=0.6 if draws else 0.9,
            num_chains=self._chains,
            num_tune=_TUNING_DRAWS,
            num_draws=draws,
            maxdepth=_DEPTH,
            store_unconstrained=True,
            store_gradient=True,
        )
        statistics = run.finish(sampler).get_arrow_trace()[1]

        def read(name: str) -> np.ndarray:
            columns = [pyarrow.array(table.column(name)) for table in statistics]
            flat = [c.flatten() if hasattr(c, "flatten") else c for c in columns]
            values = [c.to_numpy(zero_copy_only=False) for c in flat]
            return np.reshape(values, (self._chains, _TUNING_DRAWS + draws, -1))

        self._gradients += int(read("n_steps").sum())
        first = _TUNING_DRAWS if draws else _TUNING_DRAWS // 2
        names = "unconstrained_draw", "gradient", "logp", "n_steps", "diverging"
        positions, gradients, *scalars = (read(name)[:, first:] for name in names)
        if coordinates is not None:
            positions = coordinates.positions(positions)
            gradients = coordinates.gradients(gradients)
        self._ends = dict(zip(sorted(self._seeds), positions[:, -1]))
        return _Draws(positions, gradients, *(x[..., 0] for x in scalars))

    def _shape(self, draws: _Draws) -> curvature.Shape | None:
        def gradient(position: np.ndarray) -> np.ndarray:
            self._gradients += 1
            accepted, _, slope = self._run.logp.logp(position)
            return slope if accepted else np.full_like(slope, np.nan)

        order = np.argsort(draws.logp, axis=None)
        positions, gradients = (np.concatenate(x)[order] for x in draws[:2])
        is_deep = draws.unrest < _SETTLED and draws.steps.mean() > 0.9 * 2**_DEPTH
        rank = _RANK_FOR_DEEP_TREES if is_deep else _RANK
        is_double = all(v.type.dtype == "float64" for v in self._run.posterior.density.variables)
        step = 1e-4 if is_double else 0.1
        measure = functools.partial(curvature.measure, gradient, positions, gradients, rank, step)
        # BLAS gets one thread, since its rounding depends on their number.
        with _thread_pools().limit(limits=1, user_api="blas"):
            return self._run.aside(measure)

    def _slowdown(self, coordinates: Coordinates) -> float:
        """Guess the time of a leapfrog step in `coordinates` over that without them."""
        cost = self._run.cost
        gradient = 5e-5 if cost is None else cost.cpu_seconds  # Or a call through Python.
        leapfrog = 2e-6 + 1e-8 * len(coordinates.center)  # nutpie's own part.
        return 1 + coordinates.seconds / (gradient + leapfrog)
