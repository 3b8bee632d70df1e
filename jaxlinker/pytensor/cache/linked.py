"""Linked graphs that draw random numbers, cached for the next function of the same graph.

PyMC compiles a new function for each predictive call. Sharing lets it reuse the programs of the
earlier calls, and lets their changing numbers of rows share a padded one.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from pytensor.graph import FunctionGraph
from pytensor.tensor.random.type import RandomType

from jaxlinker.graph import toposort
from jaxlinker.linker.cache import folder, store
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.pytensor.cache.fingerprint import fingerprint, require_known_lowerings
from jaxlinker.pytensor.cache.flat import FlatGraph
from jaxlinker.pytensor.dialect import PYTENSOR, PyTensorGraph


def linked(fgraph: FunctionGraph, pad: bool) -> StatefulGraph:
    """Return a function of all the inputs of a rewritten graph. It has no state of its own."""

    def link() -> StatefulGraph:
        graph = PyTensorGraph(fgraph.inputs, fgraph.outputs)
        return StatefulGraph(graph, dialect=PYTENSOR, pad=pad)

    draws = any(isinstance(v.type, RandomType) for v in fgraph.inputs)
    return reused(fgraph, link) if pad and draws else link()


def reused(
    fgraph: FunctionGraph, link: Callable[[], StatefulGraph], *form: Hashable
) -> StatefulGraph:
    """Return ``link()``, or what it gave for an equal graph and `form`."""
    digest = _key(fgraph)
    found = store.load_object((digest, form))
    if found is None:
        found = link()
        if digest is not None and not found.findings.fallbacks:
            store.save_object((digest, form), found)
    return found


def _key(fgraph: FunctionGraph) -> Hashable | None:
    """Return the graph's digest, and the source lines that errors quote, which that leaves out."""
    with folder.harmless():
        require_known_lowerings()
        lines = tuple(map(PYTENSOR.source, toposort(fgraph.outputs, fgraph.inputs)))
        return fingerprint(FlatGraph.of(fgraph.inputs, fgraph.outputs), None), lines
    return None
