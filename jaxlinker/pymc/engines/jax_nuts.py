"""NumPyro and BlackJAX, which PyMC's ``sample_jax_nuts`` runs on the functions of a `Posterior`.

The functions here that take an `original` stand in for those of ``pymc.sampling.jax``.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pymc as pm
from jax import Array
from jax.custom_batching import custom_vmap
from pytensor.graph import Variable
from xarray import DataTree

from jaxlinker.errors import AuditError
from jaxlinker.linker.cache.jax_cache import restoring_jax_cache, start_jax_cache
from jaxlinker.lowering.values import is_traced
from jaxlinker.pymc import diagnosis, fit
from jaxlinker.pymc.errors import FATAL
from jaxlinker.pymc.functions import ModelFunction, joined
from jaxlinker.pymc.graphs import ModelGraph
from jaxlinker.pymc.posterior import Posterior


class JaxEngine:
    """One run of a sampler that compiles the log density into a loop of its own.

    Nothing can stop that loop, so a fatal position is recorded, and its error is raised afterwards.
    """

    def __init__(self, posterior: Posterior) -> None:
        if posterior.density.generators:
            raise ValueError(
                "Graph contains shared RandomType variables: under a JAX sampler only a "
                'Deterministic may draw. Use nuts_sampler="pymc", or make the draw a variable of '
                "the model."
            )
        self.posterior = posterior
        self._failure: tuple[ModelFunction, np.ndarray, list[np.ndarray]] | None = None

    def run(self, sample: Callable[[], DataTree]) -> DataTree:
        """Return ``sample()``, which calls ``sample_jax_nuts``."""
        model = self.posterior.model
        with _x64_on_all_threads(), restoring_jax_cache():
            start_jax_cache()
            try:
                with diagnosis.blaming(model, model.initial_point):
                    trace = sample()
            except AuditError:  # After a failed check, the log density means nothing.
                self.raise_any_failure()
                raise
            except Exception:
                with suppress(Exception):  # Or a callback's error would end the next fit too.
                    jax.effects_barrier()
                raise
            self.raise_any_failure()
        if jax.enable_x64.value:
            return trace
        # JAX would summarise its 64-bit arrays in 32 bits.
        return trace.map_over_datasets(lambda group: group.as_numpy())

    def raise_any_failure(self) -> None:
        jax.effects_barrier()
        if self._failure is not None:
            function, position, keys = self._failure
            self.posterior.raise_failure(function, position, keys=keys)

    def logp(self) -> Callable[[Sequence[Array]], Array]:
        """Return the log density of the value variables, with the posterior's own gradient."""
        function = self.posterior.logp_and_grad
        pure = function.pure(allow_python=True)

        def logp_and_grad(position: Array) -> tuple[Array, Array]:
            logp, _, gradient, status = pure(position, *pure.arguments)
            self._record(function, status, position)
            return logp, gradient

        @jax.custom_jvp
        def at_position(position: Array) -> Array:
            return logp_and_grad(position)[0]

        @at_position.defjvp
        def derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
            logp, gradient = logp_and_grad(*primals)
            return logp, (gradient * tangents[0]).sum()

        def logp(values: Sequence[Array]) -> Array:
            if is_traced(values):
                return at_position(joined(values))
            point = dict(zip(function.layout.names, map(np.asarray, values)))
            position = function.layout.join(point)
            return jnp.asarray(function.values(position)[0])

        return logp

    def function_of(self, outputs: Sequence[Variable]) -> DrawFunction:
        """Return the function that computes `outputs` for one draw."""
        graph = ModelGraph(self.posterior.model, outputs)
        function = self.posterior.function_of(graph)
        pure = function.pure(allow_python=True)

        def call(*values_and_keys: Array) -> list[Array]:
            position = joined(values_and_keys[: len(graph.variables)])
            keys = values_and_keys[len(graph.variables) :]
            _, arrays, _, status = pure(position, *pure.arguments, *keys)
            self._record(function, status, position, *keys)
            return arrays

        return DrawFunction(call, len(graph.generators))

    def _record(self, function: ModelFunction, status: Array | None, *inputs: Array) -> None:
        """Trace a branch that calls Python only if the `status` of a position and keys is fatal."""
        if status is None:  # JAX would keep a program with a callback out of its cache.
            return

        def note(words: Array, *keys: Array) -> None:
            if self._failure is None:
                position = np.array(words).view("float64").ravel()
                self._failure = function, position, [np.array(key) for key in keys]

        @custom_vmap
        def report(is_fatal: Array, position: Array, *keys: Array) -> Array:
            # As pairs of uint32, since a callback may run with 64 bits off.
            words = jax.lax.bitcast_convert_type(position, np.uint32)
            jax.lax.cond(is_fatal, lambda: jax.debug.callback(note, words, *keys), lambda: None)
            return is_fatal

        @report.def_vmap
        def report_first(
            size: int, batched: Sequence[bool], is_fatal: Array, *inputs: Array
        ) -> tuple[Array, bool]:
            """Report one element. Under ``vmap``, a ``cond`` would take its branch for all."""
            first = jnp.argmax(is_fatal) if batched[0] else 0
            report(*(x[first] if maps else x for x, maps in zip((is_fatal, *inputs), batched)))
            return is_fatal, batched[0]

        report(status == FATAL, *inputs)


@dataclass(frozen=True)
class DrawFunction:
    """A function of one draw's value variables, and then of `n_keys` random keys."""

    call: Callable[..., list[Array]]
    n_keys: int


@contextmanager
def _x64_on_all_threads() -> Iterator[None]:
    """Turn 64 bits on globally too, since a progress bar's callbacks run on XLA's threads."""
    before = jax.enable_x64.get_global()
    jax.config.update("jax_enable_x64", True)
    try:
        with jax.enable_x64(True):
            yield
    finally:
        jax.config.update("jax_enable_x64", before)


def current_engine() -> JaxEngine | None:
    engine = getattr(fit.current.get(), "engine", None)
    return engine if isinstance(engine, JaxEngine) else None


def jaxified_logp(
    original: Callable[..., object], model: pm.Model, negative_logp: bool = True
) -> object:
    """Despite its name, ``negative_logp=False`` asks for minus the log density."""
    if (engine := current_engine()) is None:
        return original(model, negative_logp)
    logp = engine.logp()
    return logp if negative_logp else lambda values: -logp(values)


def map_over_draws(
    original: Callable[..., object],
    function: object,
    samples: Sequence[Array],
    *args: object,
    **options: object,
) -> object:
    """Apply a function to each draw of each chain, with new keys each time if it takes any."""
    if not isinstance(function, DrawFunction):
        return original(function, samples, *args, **options)
    # The sampler's seed is not passed on, but it has decided where the chains end.
    ends = b"".join(np.asarray(x[:, -1:]).tobytes() for x in samples)
    generator = np.random.default_rng(list(hashlib.sha256(ends).digest()))
    keys = generator.integers(2**32, size=(function.n_keys, *samples[0].shape[:2], 2), dtype="u4")
    return original(function.call, [*samples, *keys], *args, **options)


def widen_starts(
    original: Callable[..., list[np.ndarray]], *args: object, **options: object
) -> list[np.ndarray]:
    """Return the chains' starts in float64: with 64 bits on, a sampler's loop carries that."""
    starts = original(*args, **options)
    return starts if current_engine() is None else [np.asarray(x, "float64") for x in starts]


def run_numpyro(original: Callable[..., Any], **options: Any) -> object:
    """NumPyro works with minus the log density."""
    return _run_audited(original, -1, options)


def run_blackjax(original: Callable[..., Any], **options: Any) -> object:
    """BlackJAX fails unless each parallel chain has a device.

    JAX has only one for the CPU if an earlier fit or prediction has started it.
    """
    too_few = current_engine() is not None and options["chains"] > jax.local_device_count()
    if too_few and options["chain_method"] == "parallel":
        options |= {"chain_method": "vectorized", "progressbar": False}
    return _run_audited(original, 1, options)


def _run_audited(run: Callable[..., Any], sign: int, options: dict[str, Any]) -> object:
    """Run chains on `sign` times the log density. Audit the start before, and draws after."""
    engine = current_engine()
    if engine is None or (audit := engine.posterior.audit) is None:
        return run(**options)
    names = engine.posterior.layout.names
    start = [x if options["chains"] == 1 else x[0] for x in options["initial_points"]]
    audit.check(sign * float(options["logp_fn"](start)), dict(zip(names, start)), "the start")
    results = run(**options)
    draws, statistics, _ = results
    values = np.asarray(statistics["lp"])
    chains, length = values.shape
    if length:
        for chain, row in {(0, 0), (0, length - 1), (chains - 1, length - 1)}:
            point = {name: np.asarray(x)[chain, row] for name, x in zip(names, draws)}
            audit.check(sign * values[chain, row], point, f"draw {row} of chain {chain}")
    return results
