"""Choosing and compiling the form in which nutpie calls one of a posterior's functions."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlinker.errors import TracedValueError
from jaxlinker.linker import cfunc, upstream
from jaxlinker.linker.compile import waiting
from jaxlinker.linker.compile.placement import runs_on_cpu
from jaxlinker.linker.compile.process import spare_threads
from jaxlinker.pymc.engines.nutpie.callback import PythonCallback
from jaxlinker.pymc.errors import OK
from jaxlinker.pymc.functions import HoldsPython, ModelFunction, PureFunction, tracing
from jaxlinker.pymc.posterior import Posterior

_logger = logging.getLogger("jaxlinker")


class Code:
    """A compiled loop wherever there can be one, which XLA may still be making.

    Python calls the function instead if it has Python code or JAX's callbacks, if it draws, if a
    shape depends on the position, or if JAX has no CPU. A large log density is compiled only once
    its `Plan` is known.
    """

    def __init__(self, posterior: Posterior, function: ModelFunction) -> None:
        self._posterior = posterior
        self.function = function
        self.pure = pure_or_none(function) if runs_on_cpu(()) else None
        self.cost = None if self.pure is None else self.pure.cost
        self._loops: dict[int, Future[cfunc.Loop] | None] = {}
        if self.pure is not None:
            self.shapes = self.pure.shapes
            is_large = self.pure.cost.is_large or posterior.options.devices.is_forced
            if not (function.is_density and is_large):
                self._loop(1)
        elif function.is_density:
            self.shapes = list(posterior.layout.shapes)
        else:
            self.shapes = [array.shape for array in function.values(posterior.start)]

    def _loop(self, threads: int) -> Future[cfunc.Loop] | None:
        if self.pure is not None and threads not in self._loops:
            self._loops[threads] = self._start_compiling(self.pure, threads)
        return self._loops.get(threads)

    def _start_compiling(self, pure: PureFunction, threads: int) -> Future[cfunc.Loop] | None:
        """Return the loop's machine code, which XLA makes while Python goes on."""
        cache, key = self._posterior.cache, (*pure.key, f"loop on {threads} threads")
        if (code := cache.load(key)) is not None:
            found: Future[cfunc.Loop] = Future()
            found.set_result(code)
            return found

        def body(position: Array, *arguments: Array) -> tuple[Array, Array, Array]:
            outputs = pure(position, *arguments)
            status = jnp.int64(OK) if outputs.status is None else outputs.status
            return outputs.vector, outputs.logp, status

        with tracing():
            lowered = cfunc.lower_loop(body, self._posterior.start, pure.arguments, threads)
        if upstream.beyond_text(lowered) is None:  # JAX's callbacks cannot be serialized.
            return None

        def compile_and_save() -> cfunc.Loop:
            with waiting.announced(self.function.subject):
                code = cfunc.compile_loop(lowered, threads)
            cache.save(key, copy.copy(code))  # Without the executables that a run loads.
            return code

        compiling = waiting.start(compile_and_save)
        # Under a cap on memory, Python could meanwhile take the room that XLA was found to have.
        if spare_threads() < np.inf:
            waiting.result(compiling)
        return compiling

    def open(
        self, workers: int, generator: Callable[[], np.random.Generator], threads: int = 1
    ) -> cfunc.CFunction | PythonCallback:
        """Return the C function for one run. `generator` returns that of the calling chain."""
        loop = self._loop(threads)
        if self.pure is None or loop is None:
            return PythonCallback(self.function, self.shapes, generator, workers)
        start, switch_stacks = self._posterior.start, self._posterior.options.switch_stacks
        loaded = partial(waiting.result, loop)
        if self.pure.arguments or not self.function.has_arrays:
            # The other fits of a batch run the same code, and need not load it again.
            code = self._posterior.cache.once((*self.pure.key, "loaded", threads), loaded)
        else:
            code = loaded()
        return cfunc.CFunction(code, start, self.pure.arguments, workers, switch_stacks)


def pure_or_none(function: ModelFunction) -> PureFunction | None:
    """Return the pure function, unless Python must make each call."""
    if not function.graph.generators:
        try:
            return function.pure(allow_python=False)
        except (HoldsPython, TracedValueError):
            _logger.debug("Python calls the function for each position", exc_info=True)
    return None
