"""Comparing a sampler's results with PyTensor's Python mode, and fitting again if need be."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import pymc as pm
from pytensor.compile.mode import Mode
from pytensor.graph import Variable

from jaxlinker.errors import AuditError, AuditWarning, warn, with_context
from jaxlinker.pymc import diagnosis
from jaxlinker.pymc.fit import Fit, under_way
from jaxlinker.pymc.graphs import ModelGraph, PositionLayout
from jaxlinker.pymc.reference import Data, Estimate, Point, distance

# By this draw a chain has usually reached the posterior, where cancellation is at its worst.
EARLY_DRAW = 50
# Differences that are allowed whatever the rounding: a relative one, and an absolute one in the log
# density, which no sampler can notice.
_RELATIVE = 1e-7
_LOG_DENSITY = 1e-4
_logger = logging.getLogger("jaxlinker")
T = TypeVar("T")


def with_second_try(fit: Fit, sample: Callable[[], T], steps_given: bool = False) -> T:
    """Return ``sample()``. If that fails its audit, drop the caches and call it again, untuned."""
    try:
        with under_way(fit):
            return sample()
    except AuditError as error:
        fault = str(error)
    fit.cache.clear()  # Any entry may be wrong, and all can be computed again.
    warn(
        f"{fault}\njaxlinker has dropped its caches, and fits the model again without its tunings. "
        "This is a fault in jaxlinker, and worth reporting.",
        AuditWarning,
    )
    try:
        with under_way(replace(fit, tuned=False, density=None, engine=None)):
            return sample()
    except AuditError as error:
        fit.cache.clear()
        advice = "That is so without jaxlinker's caches and tunings too. Use another backend."
        if steps_given:
            advice = (
                "A `step` that is passed in is not compiled again. Make it with another backend, "
                "or pass audit=False if its log density is not meant to be the model's."
            )
        raise with_context(error, advice) from None


@dataclass(frozen=True)
class Audit:
    """The audit of one fit. A shared variable that is not in `data` is read from the model."""

    model: pm.Model
    mode: Mode
    density: ModelGraph
    data: Data

    @classmethod
    def of(cls, fit: Fit | None) -> Audit | None:
        """Return the audit of a fit, unless it is to have none."""
        if fit is None or not fit.audit:
            return None
        fit.density = fit.density or ModelGraph.of_density(fit.model)
        return cls(fit.model, fit.mode, fit.density, {})

    def _estimates(self, graph: ModelGraph, point: Point) -> Iterator[list[Estimate] | None]:
        return map(_with_tolerance, graph.reference.estimates(point, graph.data_values(self.data)))

    def check(self, value: float, point: Point, where: str, base: Point | None = None) -> None:
        """Raise unless `value` is the log density at `point`, minus that at any `base`."""
        if not self.density.comparable:
            _logger.info("A log density that draws random numbers cannot be audited.")
            return
        estimates = self._estimates(self.density, point)
        if base is not None:
            estimates = map(_subtracted, estimates, self._estimates(self.density, base))
        if not (wrong := _differences([np.asarray(value)], estimates, _LOG_DENSITY)):
            return
        what = "log density" if base is None else "change of the log density"
        points = [point] if base is None else [point, base]
        raise AuditError(
            f"At {where}, the compiled {what} is {float(value):.10g}, but PyTensor's Python mode "
            f"gives {float(wrong[0]):.10g}.\n{self._blame(points)}"
        )

    def check_stored(
        self, graph: ModelGraph, names: Sequence[str], draw: Point, where: str
    ) -> None:
        """Raise unless the values that a draw has under `names` are the outputs of `graph`."""
        if len(names) == len(graph.variables) or not graph.comparable:
            return
        names = [names[i] for i in graph.comparable]
        estimates = self._estimates(graph, draw)
        for position, value in _differences([draw[name] for name in names], estimates).items():
            name = names[position]
            worst = np.argmax(distance(draw[name], value))
            raise AuditError(
                f"At {where}, a stored value is {draw[name].flat[worst]:.10g}, but PyTensor's "
                f"Python mode gives {value.flat[worst]:.10g}.\n"
                f"  in {diagnosis.definition(self.model[name])}"
            )

    def _blame(self, points: Sequence[Point]) -> str:
        """Name the variables whose terms differ, when those are compiled in the same way."""
        variables, terms = zip(*diagnosis.terms(self.model))
        wrong: dict[Variable, None] = {}
        with suppress(Exception):
            graph = ModelGraph(self.model, [term.sum() for term in terms])
            layout = PositionLayout.of(graph.variables, points[0])
            compiled = graph.link(layout, graph.data_values(self.data), self.mode)
            for point in points:
                found = compiled.run(layout.split(layout.join(point)), to_numpy=True)
                estimates = self._estimates(graph, point)
                limit = _LOG_DENSITY / len(variables)
                wrong |= dict.fromkeys(variables[i] for i in _differences(found, estimates, limit))
        if not wrong:
            names = ", ".join(repr(variable.name) for variable in variables)
            return f"  in the sum of the log densities of {names}, which agree if compiled anew"
        return "\n".join(f"  in the log density of {diagnosis.definition(v)}" for v in wrong)


def _with_tolerance(estimates: list[Estimate] | None) -> list[Estimate] | None:
    """Add to each error a share of the array's largest finite element."""

    def widened(value: np.ndarray, error: np.ndarray | float) -> Estimate:
        share = max(_RELATIVE, 100 * float(np.finfo(value.dtype).eps))
        return Estimate(value, error + share * abs(value[np.isfinite(value)]).max(initial=0))

    return None if estimates is None else [widened(*estimate) for estimate in estimates]


def _subtracted(
    first: list[Estimate] | None, second: list[Estimate] | None
) -> list[Estimate] | None:
    if first is None or second is None:
        return None
    with np.errstate(invalid="ignore"):
        return [Estimate(a.value - b.value, a.error + b.error) for a, b in zip(first, second)]


def _differences(
    found: Sequence[np.ndarray], estimates: Iterator[list[Estimate] | None], allowed: float = 0.0
) -> dict[int, np.ndarray]:
    """Return by position the reference for each of `found` that fits none of its estimates.

    An estimate is *unsure* where rounding decides whether it is finite. Any value fits there,
    unless another estimate is *sound*: finite, with a measured and finite error.
    """
    fits, unsure, sound = ([np.zeros(np.shape(x), bool) for x in found] for _ in range(3))
    last = None
    for number, reference in enumerate(estimates):
        if reference is None:
            continue
        last = reference
        for i, (value, error) in enumerate(reference):
            bounded = np.isfinite(error)
            fits[i] |= bounded & (distance(found[i], value) <= np.add(error, allowed))
            unsure[i] |= ~bounded
            sound[i] |= bounded & np.isfinite(value) & (number > 0)
        if all(flags.all() for flags in fits):
            return {}
    if last is None:
        _logger.info("A model that PyTensor's Python mode cannot compute cannot be audited.")
        return {}
    wrong = [~fits[i] & (sound[i] | ~unsure[i]) for i in range(len(found))]
    return {i: last[i].value for i, flags in enumerate(wrong) if flags.any()}
