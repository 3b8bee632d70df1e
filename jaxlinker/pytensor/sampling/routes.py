"""Which of PyMC's calls to external samplers mean jaxlinker, and how each gets it."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

import jax
import numpy as np
import pymc as pm

from jaxlinker.lowering.values import to_host
from jaxlinker.pytensor.mode import installed
from jaxlinker.pytensor.sampling import diagnosis, series, shared, watch
from jaxlinker.pytensor.sampling.graphs import ModelGraph, sampling_mode
from jaxlinker.pytensor.upstream import ours

# The mode that `pm.sample` was given, while it runs a JAX sampler.
_named: ContextVar[Any] = ContextVar("named", default=None)


def _jax_mode() -> Any:
    """Return our mode that PyMC's JAX code is to use, if it is to use one."""
    return _named.get() or ours("JAX") or ours(None)


def sample_externally(
    sample: Callable[..., Any], density: ModelGraph | None, **options: Any
) -> Any:
    """Call PyMC's function that runs nutpie, NumPyro or BlackJAX."""
    nuts, compiling = options["nuts_kwargs"], options["compile_kwargs"]
    spelling = nuts.get("backend", compiling.get("mode"))
    if (backend := compiling.get("backend")) is not None:  # nutpie's own option, which wins.
        mode = (str(backend).lower() == "jax" and ours(spelling)) or ours(backend)
    else:
        mode = ours(spelling)
    if mode is None:
        return sample(**options)
    if options["sampler"] != "nutpie":
        token = _named.set(mode)
        try:
            return sample(**options)
        finally:
            _named.reset(token)
    if nuts.get("adaptation") == "flow" or nuts.get("transform_adapt"):
        # That trains its flow with JAX, through the log density, and calls both from Python.
        with installed(mode.provided_optimizer):
            return sample(**options | {"compile_kwargs": compiling | {"backend": "jax"}})
    return sample(**options | {"compile_kwargs": compiling | {"backend": mode, "density": density}})


def sample_in_python(run: Callable[..., Any], **options: Any) -> Any:
    """Call a function that sets up or runs PyMC's own samplers."""
    model, given = options["model"], options.get("callback")

    def callback(**draw: Any) -> None:
        series.heed_interrupt()
        if given is not None:
            given(**draw)

    with diagnosis.blaming(model, model.initial_point):
        return run(**options | ({"callback": callback} if "callback" in options else {}))


def sample_with_jax(sample: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Run NumPyro or BlackJAX. Nothing can stop their loops, so a failed check is raised after."""
    if (mode := _jax_mode()) is None:
        return sample(*args, **options)
    model = pm.modelcontext(options.get("model"))
    with installed(sampling_mode(mode, model).provided_optimizer), watch.watching() as failures:
        with diagnosis.blaming(model, model.initial_point):
            trace = sample(*args, **options)
        jax.effects_barrier()
    for error, values in failures:
        point = dict(zip((v.name for v in model.value_vars), values))
        with diagnosis.blaming(model, point.copy):
            raise error
    if not jax.config.jax_enable_x64:  # JAX would summarise its 64-bit arrays in 32 bits.
        return trace.map_over_datasets(lambda group: group.as_numpy())
    return trace


def jaxify(link: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Turn a graph into a JAX function, with jaxlinker if that is PyTensor's default mode."""
    if ours("JAX"):
        return shared.jaxify(link, *args, **options)
    if not ours(None):
        return link(*args, **options)
    with installed(ours(None).provided_optimizer):
        return shared.jaxify(link, *args, **options)


def compile_objective(compile: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Return the functions that pymc-extras optimises. For JAX's gradient it knows only "JAX"."""
    call = inspect.signature(compile).bind(*args, **options)
    given = call.arguments
    compiling = given.get("compile_kwargs") or {}
    mode = ours(compiling.get("mode"))
    if mode is None or given.get("gradient_backend") != "jax" or not given["use_grad"]:
        return compile(*args, **options)
    given["compile_kwargs"] = compiling | {"mode": "JAX"}
    with installed(mode.provided_optimizer):
        functions = compile(*call.args, **call.kwargs)
    return tuple(f and partial(_in_64_bits, f) for f in functions)


def _in_64_bits(function: Callable[..., Any], *args: Any) -> Any:
    with jax.enable_x64(True):
        return to_host(function(*args))  # SciPy would go on with JAX's arithmetic, in 32 bits.


def widen_starts(find: Callable[..., Any], *args: Any, **options: Any) -> Any:
    """Return a JAX sampler's starts. With 64 bits on, it can keep its state in no fewer."""
    starts = find(*args, **options)
    return [np.asarray(x, "float64") for x in starts] if ours("JAX") else starts
