"""PyMC's own step methods and SMC, which compile their functions through the mode.

What they need of us is the audit, and errors that name a variable. The functions here that take an
`original` stand in for PyMC's.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.backends.base import BaseTrace
from pymc.pytensorf import floatX
from pymc.smc.kernels import SMC_KERNEL
from pymc.step_methods.arraystep import ArrayStep, ArrayStepShared
from pymc.step_methods.compound import BlockedStep, CompoundStep, flatten_steps
from pymc.vartypes import discrete_types
from pytensor.compile.executor import Function
from pytensor.compile.mode import Mode

from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.pymc import diagnosis, fit
from jaxlinker.pymc.audit import EARLY_DRAW, Audit
from jaxlinker.pymc.engines import chains, upstream, workers
from jaxlinker.pymc.graphs import ModelGraph, PositionLayout
from jaxlinker.pymc.reference import Point
from jaxlinker.pytensor.linker import JaxlinkerLinker


def assign_steps(
    original: Callable[..., Any], model: pm.Model, step: object = None, **options: object
) -> object:
    """Choose step methods, without building a gradient only to see that there is one.

    Once PyMC has chosen NUTS alone for a log density, it is shown a plain sum in its place.
    """
    if (current := fit.current.get()) is None or step is not None:
        return original(model, step, **options)
    with collector_paused():
        density = ModelGraph.of_density(model).reused(current.cache, "density")
        key = density.digest or density, "differentiable"
        is_known = current.cache.load(key)
        terms = (pt.as_tensor(v, allow_xtensor_conversion=True).sum() for v in model.value_vars)
        logp = sum(terms) if is_known else density.outputs[0]
        stand_in = SimpleNamespace(
            value_vars=model.value_vars, values_to_rvs=model.values_to_rvs, logp=lambda: logp
        )
        provided, selected = original(stand_in, **options)
    if not is_known and list(selected) == [pm.NUTS]:
        current.cache.save(key, True)
    current.density = density
    return provided, selected


def check_start(
    original: Callable[..., None], model: pm.Model, start: object, **options: object
) -> None:
    """Add the rows and data to PyMC's error for an invalid start, which names only a variable."""
    if (current := fit.current.get()) is None or not isinstance(start, dict):
        return original(model, start, **options)
    try:
        with diagnosis.blaming(model, start.copy):
            return original(model, start, **{"mode": current.mode} | options)
    except pm.exceptions.SamplingError as error:
        error.args = ("\n".join([str(error), *diagnosis.describe_bad_start(model, start)]),)
        raise


def run_steps(original: Callable[..., object], *args: object, **options: Any) -> object:
    """Call a function that sets up or runs step methods, with our callback if it takes one."""
    current, model = fit.current.get(), options.get("model")
    if current is None or args or model is None:
        return original(*args, **options)
    if "callback" in options:
        given, steps = options["callback"], None
        if (audit := Audit.of(current)) is not None:
            steps = StepAudit(audit, options["step"], options["start"][0], options["draws"])

        def callback(*, trace: object, draw: pm.sampling.parallel.Draw) -> None:
            current.raise_if_interrupted()
            if steps is not None:
                steps.see(draw.draw_idx, draw.point)
            if given is not None:
                given(trace=trace, draw=draw)

        options["callback"] = callback
    with diagnosis.blaming(model, model.initial_point):
        return original(**options)


def run_steps_in_parallel(original: Callable[..., object], **options: Any) -> object:
    """Like `run_steps`, where PyMC would fork for each chain."""
    is_ours = fit.current.get() is not None
    if is_ours and options["callback"] is not None and workers.are_optional(options["mp_ctx"]):
        # A callback may compare the chains, or stop them all, so they must advance together.
        options["mp_ctx"] = workers.Workers(are_wanted=True)
    return run_steps(chains.sample_in_parallel if is_ours else original, **options)


def start_trace(
    original: Callable[..., None], trace: BaseTrace, /, *args: object, **options: object
) -> None:
    """Compute what a trace stores with our mode, and compile that once for all chains.

    PyMC would use its default mode, and Numba takes longer to start than a small fit does.
    """
    call = inspect.signature(original).bind(trace, *args, **options)
    current, given = fit.current.get(), call.arguments
    if current is not None and given.get("fn") is None and given.get("model") is current.model:
        model, chosen = cast(pm.Model, current.model), given.get("vars")
        key = current.tuned, None if chosen is None else tuple(chosen)
        if key not in current.recorders:
            current.recorders[key] = model.compile_fn(
                model.unobserved_value_vars if chosen is None else chosen,
                inputs=model.value_vars,
                mode=current.mode,
                point_fn=False,
                on_unused_input="ignore",
                trust_input=True,
            )
        given["fn"] = current.recorders[key]
    original(*call.args, **call.kwargs)


class StepAudit:
    """The audit of PyMC's own step methods, over a run of `length` draws from `start`."""

    def __init__(
        self, audit: Audit, step: BlockedStep | CompoundStep, start: Point, length: int
    ) -> None:
        self._audit, self._start = audit, start
        self._methods = flatten_steps(step)
        self._rows = {min(EARLY_DRAW, length - 1), length // 2, length - 1}
        self._check(start, "the start")

    def see(self, row: int, point: Point) -> None:
        """Check a draw of any chain, if it is the first in a row that is audited."""
        if row in self._rows:
            self._rows.remove(row)
            self._check(point, f"draw {row}")

    def _check(self, point: Point, where: str) -> None:
        for method in self._methods:
            if (function := _our_function(method)) is None:
                continue
            base = None
            if hasattr(method, "delta_logp"):
                names = [str(v.name) for v in method.vars]
                base = {**point, **{name: self._start[name] for name in names}}
            try:
                with chains.generators_kept([function]):
                    value = _evaluate_step(method, function, point, base)
            except Exception:  # The run raises that itself, if it ever comes to the point.
                continue
            self._audit.check(value, point, where, base)


def _our_function(method: BlockedStep) -> Function | None:
    function = upstream.step_function(method)
    if isinstance(function, Function) and isinstance(function.maker.linker, JaxlinkerLinker):
        return function
    return None


def mode_of_steps(step: object) -> Mode | None:
    """Return our mode, if it has compiled any of the `step` that `pm.sample` is given."""
    given = step if isinstance(step, list | tuple) else [step]
    steps = [x for x in given if isinstance(x, BlockedStep | CompoundStep)]
    functions = (_our_function(method) for x in steps for method in flatten_steps(x))
    return next((function.maker.mode for function in functions if function is not None), None)


def _evaluate_step(
    method: BlockedStep, function: Function, point: Point, base: Point | None
) -> float:
    """Return the log density of a step method, or for Metropolis its change from `base`."""
    if isinstance(method, ArrayStep):
        return float(function(**point))
    for name, variable in cast(
        ArrayStepShared, method
    ).shared.items():  # Each step sets them again.
        variable.set_value(point[name])
    layout = PositionLayout.of(method.vars, point)
    dtype = function.maker.fgraph.inputs[0].type.dtype
    found = function(*(layout.join(at).astype(dtype) for at in (point, base) if at is not None))
    return float(found[0] if isinstance(found, list) else found)


def iterate_population(original: Callable[..., Iterator[int]], **options: Any) -> Iterator[int]:
    """Step a population of chains, for which PyMC calls no callback."""
    audit, points = Audit.of(fit.current.get()), options["points"]
    if audit is None:
        yield from original(**options)
        return
    steps = StepAudit(audit, options["steppers"][0], points[0], options["draws"])
    for row in original(**options):
        steps.see(row, points[0])
        yield row


def start_smc(
    original: Callable[..., None], kernel: SMC_KERNEL, /, *args: object, **options: object
) -> None:
    """Set up a kernel of SMC."""
    original(kernel, *args, **options)
    if (current := fit.current.get()) is not None and current.audit:
        current.engine = kernel
        point = current.model.initial_point(random_seed=0)
        particle = PositionLayout.of(kernel.variables, point).join(point)
        _check_particles(current, kernel, [particle], "the start")


def finish_smc_chain(
    original: Callable[..., object],
    tempered_posterior: np.ndarray,
    *args: object,
    **options: object,
) -> object:
    """Make the trace of a chain of SMC."""
    if (current := fit.current.get()) is not None and isinstance(current.engine, SMC_KERNEL):
        first_and_last = tempered_posterior[0], tempered_posterior[-1]
        _check_particles(current, current.engine, first_and_last, "a particle of the posterior")
    return original(tempered_posterior, *args, **options)


def _check_particles(
    current: fit.Fit, kernel: SMC_KERNEL, particles: Sequence[np.ndarray], where: str
) -> None:
    audit = Audit.of(current)
    if audit is None or not audit.density.comparable:
        return
    shapes = tuple(shape for shape, _ in kernel.var_info.values())
    layout = PositionLayout(tuple(kernel.var_info), shapes, ("float64",) * len(shapes))
    discrete = {v.name for v in kernel.variables if v.dtype in discrete_types}
    for particle in map(floatX, particles):
        point = {k: np.round(x) if k in discrete else x for k, x in layout.point(particle).items()}
        value = None
        with suppress(Exception):  # The run raises that itself, if it ever comes to the point.
            value = kernel.prior_logp_func(particle) + kernel.likelihood_logp_func(particle)
        if value is not None:
            audit.check(float(value), point, where)
