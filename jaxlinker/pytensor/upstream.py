"""Every patch of PyTensor, and each private name used. Those of PyMC are in pymc/upstream.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pytensor
from pytensor.compile import mode
from pytensor.graph.fg import AbstractFunctionGraph, FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.rewriting.db import RewriteDatabaseQuery
from pytensor.link.basic import Linker

from jaxlinker.pytensor.cache.rewritten import with_cache
from jaxlinker.pytensor.linker import JaxlinkerLinker

_stock_optimizer = vars(mode.Mode)["optimizer"]
_mode_flag = pytensor.config._config_var_dict["mode"]
_stock_parse_mode = _mode_flag.apply


def _optimizer(self: mode.Mode) -> GraphRewriter:
    """Add our cache. PyMC rebuilds our mode as a plain `Mode`, so a subclass would be lost."""
    rewriter = _stock_optimizer.__get__(self)
    return with_cache(rewriter) if isinstance(self.linker, JaxlinkerLinker) else rewriter


def _parse_mode(value: object) -> object:
    """Accept our name: `config.mode` takes only those of a fixed list, whatever is registered."""
    is_ours = isinstance(value, str) and value.upper() == "JAXLINKER"
    return "JAXLINKER" if is_ours else _stock_parse_mode(value)


mode.Mode.optimizer = property(_optimizer)  # type: ignore[assignment, method-assign]
_mode_flag.apply = _parse_mode


def set_jax_mode(
    linker: Linker, query: RewriteDatabaseQuery, link_graph: Callable[..., object]
) -> None:
    """Replace the parts of PyTensor's mode "JAX", and what its ``jax_funcify`` makes of a graph."""
    from pytensor.link.jax.dispatch import jax_funcify

    for cls in (AbstractFunctionGraph, FunctionGraph):
        jax_funcify.register(cls, link_graph)
    mode.predefined_linkers["jax"] = linker
    mode.Mode.__init__(mode.JAX, linker, query)  # In place, since PyMC and others hold the object.


@contextmanager
def restoring_jax_mode() -> Iterator[None]:
    """Undo any `set_jax_mode` in the block."""
    from pytensor.link.jax.dispatch import jax_funcify

    before = mode.JAX.linker, mode.JAX.provided_optimizer, jax_funcify.dispatch(FunctionGraph)
    try:
        yield
    finally:
        set_jax_mode(*before)
