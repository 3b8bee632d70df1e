"""The mode "JAXLINKER", and `install`, which puts jaxlinker behind the mode "JAX"."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
from pytensor.compile import mode
from pytensor.graph.fg import AbstractFunctionGraph, FunctionGraph

from jaxlinker.linker.compile.stored import restoring_jax_cache, start_jax_cache
from jaxlinker.pickles import Portable
from jaxlinker.pytensor import rewrites
from jaxlinker.pytensor.linker import InstalledLinker, JaxlinkerLinker, JitFunction, UnpaddedLinker

_GRAPHS = (AbstractFunctionGraph, FunctionGraph)


def _link_graph(fgraph: FunctionGraph, **kwargs: Any) -> JitFunction:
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


@contextmanager
def installed(query: Any) -> Iterator[None]:
    """`install` for one block, with the rewrites of `query`."""
    with undoing_install():
        install()
        _set_hooks(InstalledLinker(), query, _link_graph)
        yield


class JaxlinkerMode(Portable, mode.Mode):
    """The mode "JAXLINKER"."""


def get_mode(*, pad: bool = True) -> JaxlinkerMode:
    """Return the mode "JAXLINKER". With ``pad=False`` its functions compile for each new size."""
    return JaxlinkerMode(JaxlinkerLinker() if pad else UnpaddedLinker(), rewrites.QUERY)


mode.register_linker("jaxlinker", JaxlinkerLinker())
mode.register_mode("JAXLINKER", get_mode())
