"""The mode "JAXLINKER", and `install`, which puts jaxlinker behind the mode "JAX"."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from pytensor.compile import mode
from pytensor.graph.fg import AbstractFunctionGraph, FunctionGraph

from jaxlinker.linker.compiled import restoring_jax_cache, start_jax_cache
from jaxlinker.pytensor import rewrites
from jaxlinker.pytensor.linker import InstalledLinker, JaxlinkerLinker, JitFunction
from jaxlinker.pytensor.rewritten import remembering

_GRAPHS = (AbstractFunctionGraph, FunctionGraph)


def _link_graph(fgraph: Any, **kwargs: Any) -> JitFunction:
    return JitFunction(fgraph)


def _set_hooks(linker: Any, query: Any, link_graph: Any) -> None:
    from pytensor.link.jax.dispatch import jax_funcify

    for cls in _GRAPHS:
        jax_funcify.register(cls, link_graph)
    mode.predefined_linkers["jax"] = linker
    mode.Mode.__init__(mode.JAX, linker, query)  # In place, since PyMC and others hold the object.


def install() -> None:
    """Make the mode "JAX" and PyMC's JAX samplers use jaxlinker, for the rest of the process.

    Like the stock backend, this turns JAX's 64-bit mode on. The samplers compile for themselves,
    so it also turns JAX's cache of compiled code on, unless jaxlinker's disk cache is off.
    """
    # This imports the stock lowerings, which set JAX's precision by floatX, so ours comes after.
    _set_hooks(InstalledLinker(), rewrites.QUERY, _link_graph)
    jax.config.update("jax_enable_x64", True)
    start_jax_cache()


@contextmanager
def undoing_install() -> Iterator[None]:
    """Leave the mode "JAX" and JAX's settings as the stock backend would have them."""
    from pytensor.link.jax.dispatch import jax_funcify

    precision = jax.config.jax_enable_x64
    before = mode.JAX.linker, mode.JAX.provided_optimizer, jax_funcify.dispatch(FunctionGraph)
    try:
        with restoring_jax_cache():
            yield
    finally:
        _set_hooks(*before)
        jax.config.update("jax_enable_x64", precision)


@functools.cache
def _hook_external_samplers() -> None:
    """Make ``pm.sample(backend="jaxlinker")`` use jaxlinker with nutpie, NumPyro and BlackJAX.

    PyMC replaces any JAX mode by "JAX" for those, which would silently be the stock backend. It
    has no public hook there, so this wraps the one private function that runs them.
    """
    mcmc: Any = sys.modules["pymc.sampling.mcmc"]
    sample = mcmc._sample_external_nuts

    @functools.wraps(sample)
    def sample_installed(*args: Any, compile_kwargs: Any, **kwargs: Any) -> Any:
        if type(mode.get_mode(compile_kwargs.get("mode")).linker) is not JaxlinkerLinker:
            return sample(*args, compile_kwargs=compile_kwargs, **kwargs)
        with undoing_install():
            install()
            return sample(*args, compile_kwargs=compile_kwargs, **kwargs)

    mcmc._sample_external_nuts = sample_installed


class JaxlinkerMode(mode.Mode):
    """The mode "JAXLINKER". PyMC, which may be imported later, reads `linker` before it samples."""

    @property
    def linker(self) -> Any:
        if hasattr(sys.modules.get("pymc.sampling.mcmc"), "_sample_external_nuts"):
            _hook_external_samplers()
        return self._linker

    @linker.setter
    def linker(self, linker: Any) -> None:
        self._linker = linker


_stock_optimizer = mode.Mode.optimizer


def _optimizer(self: Any) -> Any:
    """`Mode.optimizer`, for every mode: PyMC rebuilds ours as a plain `Mode` around our linker."""
    rewriter = _stock_optimizer.__get__(self)
    return remembering(rewriter) if isinstance(self.linker, JaxlinkerLinker) else rewriter


mode.Mode.optimizer = property(_optimizer)  # type: ignore[assignment, method-assign]
mode.register_linker("jaxlinker", JaxlinkerLinker())
mode.register_mode("JAXLINKER", JaxlinkerMode(JaxlinkerLinker(), rewrites.QUERY))
