"""The mode "JAXLINKER", and `install`, which puts jaxlinker behind the mode "JAX"."""

from typing import Any

import jax
from pytensor.compile import mode
from pytensor.graph.fg import AbstractFunctionGraph, FunctionGraph

from jaxlinker.pytensor import rewrites
from jaxlinker.pytensor.linker import InstalledLinker, JaxlinkerLinker, JitFunction

mode.register_linker("jaxlinker", JaxlinkerLinker())
mode.register_mode("JAXLINKER", mode.Mode(JaxlinkerLinker(), rewrites.QUERY))


def _link_graph(fgraph: Any, **kwargs: Any) -> JitFunction:
    return JitFunction(fgraph)


def install() -> None:
    """Make the mode "JAX" and PyMC's JAX samplers use jaxlinker, for the rest of the process.

    Like the stock backend, this turns JAX's 64-bit mode on.
    """
    # Importing this sets JAX's precision, which nothing but `install` may do.
    from pytensor.link.jax.dispatch import jax_funcify

    jax.config.update("jax_enable_x64", True)
    for cls in (AbstractFunctionGraph, FunctionGraph):
        jax_funcify.register(cls, _link_graph)
    mode.predefined_linkers["jax"] = InstalledLinker()
    # In place, since PyMC and others hold the object.
    mode.Mode.__init__(mode.JAX, InstalledLinker(), rewrites.QUERY)
