"""Rewritten graphs on disk. PyTensor takes as long to rewrite a model as XLA to compile it.

A graph is looked up by a digest of its pickle. So equal graphs can miss each other, but nothing
that an Op holds is overlooked.
"""

from __future__ import annotations

import io
import pickle
import time
from contextvars import ContextVar
from typing import Any, BinaryIO

import numpy as np
import pytensor
from pytensor.graph import FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.utils import Scratchpad

from jaxlinker.linker.cache import folder
from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.pytensor.cache.fingerprint import GraphPickler, fingerprint
from jaxlinker.pytensor.cache.flat import FlatGraph

# A smaller graph is rewritten about as fast as it is looked up.
MIN_NODES = 16
_rewriting = ContextVar("rewriting", default=False)


class _Writer(GraphPickler):
    """Refers by position to the original graph's arrays and stack traces.

    A reader then gets those of its own graph.
    """

    def __init__(
        self, file: BinaryIO, constants: list[np.ndarray], traces: list[list[object]]
    ) -> None:
        super().__init__(file)
        self.constants = {id(data): i for i, data in enumerate(constants)}
        self.lines = {id(stack): i for i in reversed(range(len(traces))) for stack in traces[i]}

    def persistent_id(self, value: object) -> object:
        if isinstance(value, Scratchpad):
            stacks = getattr(value, "trace", None) or ()
            origins = dict.fromkeys(self.lines[id(s)] for s in stacks if id(s) in self.lines)
            return type(value), vars(value) | {"trace": list(origins)}
        return self.constants.get(id(value))


class _Reader(pickle.Unpickler):
    def __init__(
        self, file: BinaryIO, constants: list[np.ndarray], traces: list[list[object]]
    ) -> None:
        super().__init__(file)
        self.constants, self.traces = constants, traces

    def persistent_load(self, pointer: Any) -> object:
        if isinstance(pointer, int):
            return self.constants[pointer]
        kind, fields = pointer
        tag = kind.__new__(kind)
        vars(tag).update(fields, trace=[stack for i in fields["trace"] for stack in self.traces[i]])
        return tag


class CachingRewriter(GraphRewriter):
    """A mode's rewriter, which first looks whether it has rewritten the same graph before."""

    def __init__(self, rewriter: GraphRewriter) -> None:
        self.rewriter = rewriter

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "rewriter"), name)

    def add_requirements(self, fgraph: FunctionGraph) -> None:
        self.rewriter.add_requirements(fgraph)

    def print_summary(self, *args: Any, **kwargs: Any) -> None:
        self.rewriter.print_summary(*args, **kwargs)

    def apply(self, fgraph: FunctionGraph) -> object:
        token = _rewriting.set(True)  # Inner graphs are kept with the outermost.
        try:
            with collector_paused():
                return self._apply(fgraph)
        finally:
            _rewriting.reset(token)

    def _apply(self, fgraph: FunctionGraph) -> object:
        key, outputs = None, None
        with folder.harmless():
            original = FlatGraph.of(fgraph.inputs, fgraph.outputs)
            constants, traces = original.constants(), original.traces()
            size = sum({id(data): data.nbytes for data in constants}.values())
            # A graph without inputs is folded to its results, which may be large and slow to store.
            if fgraph.inputs and len(original.nodes) >= MIN_NODES and size <= folder.FOLDER_BYTES:
                key = fingerprint((original, fgraph.update_mapping), self.rewriter)
                if (data := folder.read(key, "graph")) is not None:
                    found = _Reader(io.BytesIO(data), constants, traces).load()
                    outputs = found.build(fgraph.inputs)
        if outputs is not None:
            for position, output in enumerate(outputs):
                fgraph.change_node_input(*fgraph.get_output_client(position), output, "jaxlinker")
            return None
        started = time.perf_counter()
        profile = self.rewriter.apply(fgraph)
        if key is not None and time.perf_counter() - started >= folder.MIN_SECONDS:
            with folder.harmless():
                file = io.BytesIO()
                _Writer(file, constants, traces).dump(FlatGraph.of(fgraph.inputs, fgraph.outputs))
                folder.write(key, "graph", file.getvalue())
        return profile


def with_cache(rewriter: GraphRewriter) -> GraphRewriter:
    """Return `rewriter` with the cache, unless that is off or someone is watching the rewrites."""
    watched = pytensor.config.profile_optimizer or pytensor.config.optimizer_verbose
    plain = watched or _rewriting.get() or folder.directory() is None
    return rewriter if plain else CachingRewriter(rewriter)
