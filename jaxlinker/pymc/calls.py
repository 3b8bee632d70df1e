"""Routing the calls of PyMC, nutpie, pymc-extras and Bambi that ask for jaxlinker to an engine.

Each function that takes an `original` stands in for that function: upstream.py has the table.
"""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, cast

import jax
import numpy as np
import pymc as pm
from pymc.initial_point import StartDict
from pytensor.compile import SharedVariable
from pytensor.compile.mode import Mode
from pytensor.graph import Variable, clone_replace
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.type import RandomType
from xarray import DataTree

from jaxlinker.errors import warn
from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.lowering.values import to_host
from jaxlinker.pymc import fit
from jaxlinker.pymc.audit import with_second_try
from jaxlinker.pymc.batch import Batch
from jaxlinker.pymc.devices import Devices
from jaxlinker.pymc.engines import jax_nuts, steps
from jaxlinker.pymc.graphs import value_of
from jaxlinker.pymc.initial import StartingPoints
from jaxlinker.pymc.options import Options
from jaxlinker.pymc.posterior import Posterior
from jaxlinker.pytensor.mode import installed, ours
from jaxlinker.pytensor.values import is_dense

T = TypeVar("T")
_JAX_SAMPLERS = "numpyro", "blackjax"


def sample(
    original: Callable[..., T], *args: object, _batch: Batch | None = None, **options: Any
) -> T:
    """Call `pm.sample` or `pm.sample_smc`. `sample_many` passes its `_batch`."""
    if (mode := _mode_of(options)) is None:
        if _batch is not None:  # `sample_many` names a device whatever the backend.
            del options["device"]
        with fit.under_way(None):
            return original(*args, **options)
    allow_parallel_chains(options)
    return _run_fit(partial(original, *args), mode, options, _batch)


def _mode_of(options: Mapping[str, Any]) -> Mode | None:
    """Return our mode, if the options of `pm.sample` or `pm.sample_smc` ask for it."""
    compiling = options.get("compile_kwargs") or {}
    nuts = options.get("nuts") or options.get("nuts_sampler_kwargs") or {}
    mode = ours(nuts.get("backend") or options.get("backend") or compiling.get("mode"))
    if (backend := compiling.get("backend")) is not None:  # nutpie's own option, which wins.
        return mode if mode is not None and str(backend).lower() == "jax" else ours(backend)
    if mode is None and options.get("nuts_sampler") in (None, "pymc"):
        return steps.mode_of_steps(options.get("step"))
    return mode


def allow_parallel_chains(options: Mapping[str, object]) -> None:
    """Let PyMC ask XLA for a device for each chain, which it can do only before JAX has started."""
    if options.get("nuts_sampler") in _JAX_SAMPLERS:
        importlib.import_module("pymc.sampling.jax")


def _run_fit(
    sample: Callable[..., T], mode: Mode, options: dict[str, Any], batch: Batch | None = None
) -> T:
    def call() -> T:
        # PyMC writes into the dicts among its options.
        return sample(**{k: x.copy() if type(x) is dict else x for k, x in options.items()})

    model = cast(pm.Model, pm.modelcontext(options.get("model")))
    devices = Devices.of(options.pop("device", None))
    first = fit.Fit(model, mode, options.pop("audit", True), batch, devices, options.get("cores"))
    if batch is not None:
        first.cache = batch.cache
    with devices.as_default(stays_on_device=options.get("nuts_sampler") in _JAX_SAMPLERS):
        return with_second_try(first, call, steps_given=options.get("step") is not None)


def sample_externally(original: Callable[..., T], **options: Any) -> T:
    """Pass our mode on to nutpie. PyMC would replace any JAX mode by the stock backend."""
    if (current := fit.current.get()) is None or options["sampler"] != "nutpie":
        return original(**options)
    nuts, compiling = options["nuts_kwargs"], options["compile_kwargs"]
    if nuts.get("adaptation") == "flow" or nuts.get("transform_adapt"):
        # That trains its flow with JAX, through the log density, and calls both from Python.
        with installed(current.mode.provided_optimizer):
            return original(**options | {"compile_kwargs": compiling | {"backend": "jax"}})
    return original(**options | {"compile_kwargs": compiling | {"backend": current.mode}})


def compile_for_nutpie(
    original: Callable[..., object], model: pm.Model, *, backend: Any = "numba", **options: Any
) -> object:
    """Call ``nutpie.compile_pymc_model``, which itself knows the backends "numba" and "jax"."""
    from jaxlinker.pymc.engines.nutpie.compiled import CompiledModel, with_audit

    is_jax = str(backend).lower() == "jax"
    if is_jax and (mode := ours("JAX")):  # After `install`, nutpie's own backend runs on ours.
        current = fit.current.get()
        audit = options.pop("audit", current is None or current.audit)
        compiled = original(model, backend=backend, **options)
        return with_audit(compiled, model, mode) if audit else compiled
    if not backend or (mode := ours(None if is_jax else backend)) is None:
        return original(model, backend=backend, **options)
    device, current = options.pop("device", None), fit.current.get()
    devices = current.devices if current is not None and device is None else Devices.of(device)
    with jax.default_device(devices.cpu):
        return CompiledModel.of(posterior_of(model, mode, devices, **options))


@collector_paused()
def posterior_of(
    model: pm.Model,
    mode: Mode,
    devices: Devices | None = None,
    /,
    *,
    var_names: Iterable[str] | None = None,
    gradient_backend: str | None = None,
    initial_points: StartDict | None = None,
    jitter_rvs: set[TensorVariable] | None = None,
    default_initialization_strategy: str = "support_point",
    freeze_model: bool | None = None,
    audit: bool = True,
    switch_stacks: bool = True,
    **unknown: object,
) -> Posterior:
    """Return a model's posterior, given the options of ``nutpie.compile_pymc_model``.

    Those of the current `Fit` apply too. Like nutpie's JAX backend, it ignores Numba's options.
    """
    if unknown:
        warn(f"jaxlinker ignores these options, which it does not know: {', '.join(unknown)}")
    gradient = gradient_backend.lower() if gradient_backend else None
    options = Options(mode, gradient, freeze_model, audit, switch_stacks)
    options = replace(options, devices=devices or Devices())
    starts = StartingPoints.of(model, initial_points, jitter_rvs, default_initialization_strategy)
    current = fit.current.get()
    if current is None or current.model is not model:
        return Posterior.of(model, options, starts, var_names)
    options = replace(
        options if current.tuned else options.untuned(),
        audit=audit and current.audit,
        padded_axes=None if current.batch is None else current.batch.padded_axes,
    )
    return Posterior.of(model, options, starts, var_names, current)


def sample_with_nutpie(original: Callable[..., T], compiled_model: object, **options: Any) -> T:
    """Call ``nutpie.sample``, and again if a model that jaxlinker has compiled fails its audit."""
    from jaxlinker.pymc.engines.nutpie.compiled import CompiledModel

    if not isinstance(compiled_model, CompiledModel):
        return original(compiled_model, **options)
    if (current := fit.current.get()) is not None:
        return original(compiled_model.for_call(options, current.cores), **options)
    posterior = compiled_model.posterior
    first = fit.Fit(posterior.model, posterior.options.mode, posterior.options.audit)

    def call() -> T:
        compiled = compiled_model
        if fit.current.get() is not first:
            compiled = CompiledModel.of(posterior.untuned(), compiled.labels)
        return original(compiled.for_call(options, options.get("cores")), **options)

    return with_second_try(first, call)


def sample_with_jax(original: Callable[..., DataTree], *args: object, **options: Any) -> DataTree:
    """Call ``sample_jax_nuts``, which runs NumPyro or BlackJAX."""
    if (current := fit.current.get()) is None:
        if (mode := ours("JAX") or ours(None)) is None:
            return original(*args, **options)
        return _run_fit(partial(sample_with_jax, original, *args), mode, options)
    initvals = options.get("initvals")
    if isinstance(initvals, Sequence):  # One for each chain. Here they decide only the shapes.
        initvals = next(iter(initvals), None)
    # The sampler's loop is compiled for each fit in any case, so the data may as well be constants.
    posterior = posterior_of(
        current.model, current.mode, var_names=(), initial_points=initvals, freeze_model=True
    )
    current.engine = engine = jax_nuts.JaxEngine(posterior)
    return engine.run(partial(original, *args, **options))


def jaxified_graph(
    original: Callable[..., object],
    inputs: list[Variable] | None = None,
    outputs: list[Variable] | None = None,
) -> object:
    """Call ``get_jaxified_graph``, with jaxlinker if that is PyTensor's default mode."""
    engine = jax_nuts.current_engine()
    if engine is not None and outputs is not None:
        return engine.function_of(outputs)
    if ours("JAX") or (mode := ours(None)) is None:
        return original(inputs, outputs)
    with installed(mode.provided_optimizer):
        return original(inputs, outputs)


def freeze_data(original: Callable[..., list[Variable]], graph: list[Variable]) -> list[Variable]:
    """Replace shared variables by constants. PyMC's own function fails on sparse or masked data."""
    shared = [v for v in graph_inputs(graph) if isinstance(v, SharedVariable)]
    data = [v for v in shared if not isinstance(v.type, RandomType)]
    others = [v for v in data if not is_dense(v.type) or np.ma.isMA(v.get_value(borrow=True))]
    if others and ours("JAX"):
        constants: dict[Variable, Variable] = {
            v: v.type.constant_type(v.type, value_of(v), name=v.name) for v in others
        }
        graph = clone_replace(graph, constants)
    return original(graph)


def compile_objective(original: Callable[..., Any], *args: object, **options: object) -> object:
    """Return the functions that pymc-extras optimises. For JAX's gradient it knows only "JAX"."""
    call = inspect.signature(original).bind(*args, **options)
    given = call.arguments
    compiling = given.get("compile_kwargs") or {}
    mode = ours(compiling.get("mode"))
    if mode is None or given.get("gradient_backend") != "jax" or not given["use_grad"]:
        return original(*args, **options)
    given["compile_kwargs"] = compiling | {"mode": "JAX"}
    with installed(mode.provided_optimizer):
        functions = original(*call.args, **call.kwargs)
    return tuple(None if f is None else partial(_in_64_bits, f) for f in functions)


def _in_64_bits(function: Callable[..., object], *args: object) -> object:
    with jax.enable_x64(True):
        return to_host(function(*args))  # SciPy would go on with JAX's arithmetic, in 32 bits.


def fit_with_bambi(original: Callable[..., T], *args: object, **options: Any) -> T:
    """Use nutpie unless the user chooses a sampler. Bambi's default is PyMC's, which is slower."""
    given = inspect.signature(original).bind(*args, **options).arguments.keys() | options.keys()
    mode = options.get("backend") or (options.get("compile_kwargs") or {}).get("mode")
    for_pymc = given & {"inference_method", "init", "step", "trace", "callback"}
    if ours(mode) and not for_pymc and not isinstance(options.get("initvals"), Sequence):
        options["inference_method"] = "nutpie"
    return original(*args, **options)
