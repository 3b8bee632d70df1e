"""The mode "JAXLINKER", and `install`, which puts jaxlinker behind the mode "JAX"."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import jax
from pytensor.compile import mode
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.rewriting.db import RewriteDatabaseQuery

from jaxlinker.linker.cache.jax_cache import restoring_jax_cache, start_jax_cache
from jaxlinker.pickles import Portable
from jaxlinker.pytensor import rewrites, upstream
from jaxlinker.pytensor.linker import InstalledLinker, JaxlinkerLinker, JitFunction, UnpaddedLinker


def _link_graph(fgraph: FunctionGraph, **kwargs: object) -> JitFunction:
    return JitFunction(fgraph)


def install() -> None:
    """Make the mode `"JAX"` and PyMC's JAX samplers use jaxlinker, for the rest of the process.

    Like PyTensor's own JAX backend, this turns JAX's 64-bit mode on. The samplers compile for
    themselves, so it also turns JAX's cache of compiled code on, unless jaxlinker's disk cache is
    off. [Coming from the stock backend](stock-backend.md) lists what changes.

    Examples:
        >>> import pytensor
        >>> import pytensor.tensor as pt
        >>> import jaxlinker.pytensor
        >>> jaxlinker.pytensor.install()
        >>> n = pt.lscalar("n")
        >>> pytensor.function([n], pt.arange(n), mode="JAX")(3)
        Array([0, 1, 2], dtype=int64)
    """
    # This imports the stock lowerings, which set JAX's precision by floatX, so ours comes after.
    upstream.set_jax_mode(InstalledLinker(), rewrites.QUERY, _link_graph)
    jax.config.update("jax_enable_x64", True)
    start_jax_cache()


@contextmanager
def undoing_install() -> Iterator[None]:
    """Leave the mode "JAX" and JAX's settings as the stock backend would have them."""
    # The stock lowerings set JAX's precision as they are imported, so that comes first.
    with upstream.restoring_jax_mode(), restoring_jax_cache():
        precision = jax.enable_x64.value
        try:
            yield
        finally:
            jax.config.update("jax_enable_x64", precision)


@contextmanager
def installed(query: RewriteDatabaseQuery) -> Iterator[None]:
    """`install` for one block, with the rewrites of `query`."""
    with undoing_install():
        install()
        upstream.set_jax_mode(InstalledLinker(), query, _link_graph)
        yield


def ours(spelling: str | mode.Mode | None) -> mode.Mode | None:
    """Return the mode that a name, a mode or None (the default) stands for, if it is ours."""
    if isinstance(spelling, str) and spelling.upper() not in mode.predefined_modes:
        return None
    found = mode.get_mode(spelling)
    return found if isinstance(getattr(found, "linker", None), JaxlinkerLinker) else None


class JaxlinkerMode(Portable, mode.Mode):
    """The mode "JAXLINKER"."""


def get_mode(*, pad: bool = True) -> JaxlinkerMode:
    """Return the mode `"JAXLINKER"` as an object.

    Args:
        pad: `False` makes its functions compile for [each new size](sizes.md), and never for a
            range of sizes.

    Examples:
        >>> import pytensor
        >>> import pytensor.tensor as pt
        >>> import jaxlinker.pytensor
        >>> x = pt.dvector("x")
        >>> mode = jaxlinker.pytensor.get_mode(pad=False)
        >>> pytensor.function([x], x.cumsum(), mode=mode)([1, 2, 3])
        array([1., 3., 6.])
    """
    return JaxlinkerMode(JaxlinkerLinker() if pad else UnpaddedLinker(), rewrites.QUERY)


mode.register_linker("jaxlinker", JaxlinkerLinker())
mode.register_mode("JAXLINKER", get_mode())
