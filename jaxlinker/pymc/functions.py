"""One of a model's graphs as a function of a sampler's position: pure for JAX, or direct."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlinker.errors import TracedValueError
from jaxlinker.linker.cache import folder
from jaxlinker.linker.cache.machine import compiler_facts
from jaxlinker.linker.pad.template import Template, Unpaddable, padded
from jaxlinker.linker.plan.describe import listed
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.lowering.scope import Scope
from jaxlinker.numerics.cpu.device import platform
from jaxlinker.pymc import padding
from jaxlinker.pymc.cache import FitCache, Key
from jaxlinker.pymc.cost import Cost
from jaxlinker.pymc.errors import status_of_checks
from jaxlinker.pymc.graphs import CONSTANTS, Binding, ModelGraph, PositionLayout
from jaxlinker.pymc.options import Options
from jaxlinker.pymc.reference import Data
from jaxlinker.pytensor.cache.fingerprint import digest_of, fingerprint, require_known_lowerings
from jaxlinker.pytensor.dialect import PYTENSOR

_KEY = np.zeros(2, "uint32")
_logger = logging.getLogger("jaxlinker")


class HoldsPython(Exception):
    """The graph has an Op without a lowering, and the engine cannot call Python from XLA."""


class _NoJaxGradient(Exception):
    """JAX can compute the log density, but cannot differentiate it."""


class Outputs(NamedTuple):
    """The log density and each variable's gradient, or zero and a graph's values.

    `vector` joins the `arrays` in float64. If the data are padded, each array is too, but the
    vector has all its padding at the end. The `status` is one of those in errors.py, or None if
    nothing is checked at run time.
    """

    logp: Array
    arrays: list[Array]
    vector: Array
    status: Array | None


@dataclass(frozen=True)
class PureFunction:
    """A JAX function of a position, of `arguments`, and of a random key for each generator.

    `key` identifies it in a cache, whatever the arguments hold. `shapes` are those of its arrays,
    without any padding. `jitted` returns the function, and links the graph if that is not yet done.
    All of it is for the kind of device that was JAX's default when it was made.
    """

    key: Key
    arguments: list[np.ndarray]
    shapes: list[tuple[int, ...]]
    cost: Cost
    gradient: str | None
    jitted: Callable[[], jax.stages.Wrapped]

    def __call__(self, position: Array, *arguments_and_keys: Array | np.ndarray) -> Outputs:
        return self.jitted()(position, *arguments_and_keys)


@contextmanager
def tracing() -> Iterator[None]:
    """Trace the same program whatever JAX's settings are, and whatever it is tracing."""
    with jax.enable_x64(True), jax.core.eval_context(), jax.disable_jit(False):
        yield


class ModelFunction:
    """A graph with its data. If it `is_density`, its one output is followed by its gradient."""

    def __init__(
        self,
        graph: ModelGraph,
        layout: PositionLayout,
        data: Data,
        options: Options,
        cache: FitCache,
        is_density: bool = False,
    ) -> None:
        self.graph = graph
        self.layout = layout
        self.is_density = is_density
        self._data = {v: data[v] for v in graph.data}
        self._options = options
        self._cache = cache
        self._position = np.zeros(layout.size)
        self._direct = functools.cache(functools.partial(self._link, CONSTANTS))

    def subject(self) -> str:
        """Return what a message calls this function."""
        what = "the log density and gradient" if self.is_density else "the recorded values"
        return f"{what} of the model of {listed(self.layout.names)}"

    def pure(self, allow_python: bool) -> PureFunction:
        """Return the function with padded, exact or constant data: the first that JAX can trace.

        Raises `TracedValueError` if a shape depends on the position, and `HoldsPython`.
        """
        for binding in self._bindings_with_arguments():
            try:
                return self._with_any_gradient(binding, allow_python)
            except (TracedValueError, Unpaddable):
                _logger.debug("the program must know more of the data", exc_info=True)
        return self._with_any_gradient(CONSTANTS, allow_python)

    def _bindings_with_arguments(self) -> Iterator[Binding]:
        """Yield padded data and then data of exact shapes, as far as the options choose them."""
        options, exact = self._options, self.graph.data_as_arguments(self._data)
        work = functools.partial(self.graph.work, self.layout, self._data)
        if not exact.arguments or not options.takes_data_as_arguments(self.graph.has_loop, work):
            return
        if options.padded_axes and getattr(options.mode.linker, "pad", True):
            binding = padding.with_padding(exact, self._data, options.padded_axes)
            if binding.is_padded:
                yield binding
        yield exact

    def _with_any_gradient(self, binding: Binding, allow_python: bool) -> PureFunction:
        if not self.is_density:
            return self._pure(binding, None, allow_python)
        if self._options.gradient != "pytensor":
            try:
                return self._pure(binding, "jax", allow_python)
            except (_NoJaxGradient, Unpaddable) as error:
                if isinstance(error, Unpaddable) and type(error.__cause__) is not _NoJaxGradient:
                    raise
                _logger.debug("PyTensor's gradient is used", exc_info=True)
        return self._pure(binding, "pytensor", allow_python)

    def _pure(self, binding: Binding, gradient: str | None, allow_python: bool) -> PureFunction:
        key = *self._key(binding, gradient), f"{allow_python=}"
        arguments = [self._data[v] for v in binding.arguments]

        def link() -> Callable[..., Outputs]:
            with_gradient = gradient == "pytensor"
            is_direct = binding is CONSTANTS
            graph = self._direct(with_gradient) if is_direct else self._link(binding, with_gradient)
            if graph.findings.fallbacks and not allow_python:
                raise HoldsPython
            return functools.partial(_trace, graph, self.layout, gradient)

        if not binding.is_padded:
            return self._traced(key, arguments, gradient, link)
        inputs = [self._position, *arguments]
        function = self._cache.once((*key, "linked"), link)
        templates = self._cache.once((*key, "templates"), list[Template])
        with tracing():
            template, sizes = padding.find_template(templates, function, binding, inputs)
        spec = template.spec
        bucket = spec.bucket(sizes, slack=padding.SLACK)

        def call_padded(position: Array, sizes: Array, *arrays: Array) -> Outputs:
            return template(bucket, sizes, position, *arrays)

        arguments = [np.array(sizes), *padded(arguments, spec.padded(spec.inputs[1:], bucket))]
        pure = self._traced((*key, repr((spec, bucket))), arguments, gradient, lambda: call_padded)
        shapes = jax.tree.unflatten(template.structure, spec.shapes(spec.outputs, sizes))
        return replace(pure, shapes=shapes.arrays)

    def _traced(
        self,
        key: Key,
        arguments: list[np.ndarray],
        gradient: str | None,
        link: Callable[[], Callable[..., Outputs]],
    ) -> PureFunction:
        """Trace the function for its shapes, cost and any error, unless the cache has those."""
        jitted = functools.cache(lambda: jax.jit(link(), inline=True))
        found = self._cache.load((*key, "shapes and cost"))
        if found is None:
            keys = [_KEY for _ in self.graph.generators]
            with tracing():
                traced = jitted().trace(self._position, *arguments, *keys)
            found = [array.shape for array in traced.out_info.arrays], Cost.of(traced.jaxpr.jaxpr)
            self._cache.save((*key, "shapes and cost"), found)
        shapes, cost = found
        return PureFunction(key, arguments, shapes, cost, gradient, jitted)

    def _key(self, binding: Binding, gradient: str | None) -> Key:
        data: Hashable = object()  # If hashing fails, the key matches no other.
        with folder.harmless():
            facts = [
                "tied" if v in binding.tied else binding.arguments.get(v, value)
                for v, value in self._data.items()
            ]
            data = digest_of([facts, padding.equal_lengths(binding, self._data)])
        compiler = self._cache.once(
            ("compiler", self._options.tuned, platform()), self._compiler_digest
        )
        return self.graph.digest or self.graph, data, repr((self.layout, gradient)), compiler

    def _compiler_digest(self) -> Hashable:
        """Hash the rewrites, lowerings and machine. If that fails, return a unique object."""
        with folder.harmless():
            require_known_lowerings()
            rewriter = self.graph.mode_for_samplers(self._options.mode).optimizer
            return repr([fingerprint(None, rewriter), compiler_facts()])
        return object()

    def _link(self, binding: Binding, with_gradient: bool) -> StatefulGraph:
        mode = self._options.mode
        with jax.default_device(self._options.device):
            return self.graph.link(self.layout, self._data, mode, binding, with_gradient)

    @property
    def has_arrays(self) -> bool:
        """Whether the graph reads data other than lengths."""
        return bool(self.graph.data_as_arguments(self._data).arguments)

    @property
    def holds_python(self) -> bool:
        """Whether an Op has no lowering, and runs as Python code."""
        return bool(self._direct(self.is_density).findings.fallbacks)

    def evaluate(self, position: np.ndarray, generator: np.random.Generator) -> list[np.ndarray]:
        """Return the outputs and any gradient by a direct call, which raises if a check fails.

        Unlike the pure function, this allows shapes that depend on the position.
        """
        return self._run(self._direct(self.is_density), position, self._keys(generator))

    def values(self, position: np.ndarray, keys: Sequence[np.ndarray] = ()) -> list[np.ndarray]:
        """Like `evaluate`, without the gradient, and with these random keys or else fixed ones."""
        keys = keys or self._keys(np.random.default_rng(0))
        return self._run(self._direct(False), position, keys)

    def unchecked_logp(self, position: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """Return the log density, whether or not its checks hold."""
        return self._run(self._unchecked, position, self._keys(generator))[0]

    @functools.cached_property
    def _unchecked(self) -> StatefulGraph:
        return StatefulGraph(self._direct(True).graph, dialect=PYTENSOR, checks=False)

    def _keys(self, generator: np.random.Generator) -> list[np.ndarray]:
        return [generator.integers(2**32, size=2, dtype="uint32") for _ in self.graph.generators]

    def _run(
        self, graph: StatefulGraph, position: np.ndarray, keys: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        with jax.default_device(self._options.device):
            return graph.run([*self.layout.split(position), *keys], to_numpy=True)


def _trace(
    graph: StatefulGraph,
    layout: PositionLayout,
    gradient: str | None,
    position: Array,
    *arguments: Array,
) -> Outputs:
    """Trace a linked graph. With the `gradient` "pytensor", it has that among its outputs."""
    has_traced = False

    def evaluate(values: list[Array]) -> tuple[Array, tuple[list[Array], Array | None]]:
        nonlocal has_traced
        scope = Scope([], checking=True, transformed=True)
        arrays = graph.trace([*values, *arguments], scope)
        logp = jnp.float64(0) if gradient is None else jnp.asarray(arrays.pop(0))
        has_traced = True
        return logp, (arrays, status_of_checks(scope, logp))

    values = layout.split(position)
    if gradient != "jax":
        logp, (arrays, status) = evaluate(values)
    else:
        try:
            (logp, (_, status)), arrays = jax.value_and_grad(evaluate, has_aux=True)(values)
        except Exception as error:
            # JAX cannot reverse a loop of unknown length, and lacks a few other derivatives.
            if has_traced or isinstance(error, NotImplementedError):
                raise _NoJaxGradient from error
            raise
    return Outputs(logp.astype("float64"), arrays, joined(arrays), status)


def joined(arrays: Sequence[Array]) -> Array:
    """Return the elements of all arrays as one vector in float64."""
    vectors = [jnp.ravel(array).astype("float64") for array in arrays]
    return jnp.concatenate(vectors) if vectors else jnp.zeros(0)
