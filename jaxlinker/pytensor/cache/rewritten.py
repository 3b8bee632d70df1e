"""Rewritten graphs on disk. PyTensor takes as long to rewrite a model as XLA to compile it."""

from __future__ import annotations

import io
import pickle
import time
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import pytensor
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.graph.rewriting.basic import GraphRewriter
from pytensor.graph.utils import Scratchpad

from jaxlinker.graph import toposort
from jaxlinker.linker.cache import folder
from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.pytensor.cache.fingerprint import GraphPickler, fingerprint

# A smaller graph is rewritten about as fast as it is looked up.
MIN_NODES = 16
_rewriting = ContextVar("rewriting", default=False)


class Flat(NamedTuple):
    """A graph that pickles without recursion: a variable is a constant or a running number."""

    inputs: list[Any]
    nodes: list[tuple[Any, list[Any], list[Any]]]
    outputs: list[Any]

    @classmethod
    def of(cls, fgraph: FunctionGraph) -> Flat:
        nodes = toposort(fgraph.outputs, fgraph.inputs)
        numbered = [*fgraph.inputs, *(v for node in nodes for v in node.outputs)]
        numbers = {variable: number for number, variable in enumerate(numbered)}

        def read(variables: list[Any]) -> list[Any]:
            return [v if isinstance(v, Constant) else numbers[v] for v in variables]

        def made(variables: list[Any]) -> list[Any]:
            return [(v.type, v.name, v.tag, type(v)) for v in variables]

        rows = [(node.op, read(node.inputs), made(node.outputs)) for node in nodes]
        return cls(made(fgraph.inputs), rows, read(fgraph.outputs))

    def build(self, inputs: list[Any]) -> list[Any]:
        """Return the outputs in terms of `inputs`."""
        numbered = list(inputs)

        def read(variables: list[Any]) -> list[Any]:
            return [numbered[v] if isinstance(v, int) else v for v in variables]

        for op, arguments, results in self.nodes:
            outputs = [kind.make_variable(name) for kind, name, *_ in results]
            for variable, (_, _, tag, _) in zip(outputs, results):
                variable.tag = tag
            numbered += Apply(op, read(arguments), outputs).outputs
        return read(self.outputs)

    def constants(self) -> list[np.ndarray]:
        """Return the array at each place that reads one: equal graphs may share them otherwise."""
        read = [*self.outputs, *(v for _, arguments, _ in self.nodes for v in arguments)]
        return [v.data for v in read if isinstance(v, Constant) and type(v.data) is np.ndarray]

    def traces(self) -> list[Any]:
        """Return for each variable the stacks of the lines that built it."""
        made = [*self.inputs, *(v for _, _, results in self.nodes for v in results)]
        return [list(getattr(tag, "trace", None) or ()) for _, _, tag, _ in made]


class _Writer(GraphPickler):
    """Points to the original's data and lines, so that a reader gets those of its own graph."""

    def __init__(self, file: Any, constants: list[np.ndarray], traces: list[Any]) -> None:
        super().__init__(file)
        self.constants = {id(data): i for i, data in enumerate(constants)}
        self.lines = {id(stack): i for i in reversed(range(len(traces))) for stack in traces[i]}

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Scratchpad):
            stacks = getattr(value, "trace", None) or ()
            origins = dict.fromkeys(self.lines[id(s)] for s in stacks if id(s) in self.lines)
            return type(value), vars(value) | {"trace": list(origins)}
        return self.constants.get(id(value))


class _Reader(pickle.Unpickler):
    def __init__(self, file: Any, constants: list[np.ndarray], traces: list[Any]) -> None:
        super().__init__(file)
        self.constants, self.traces = constants, traces

    def persistent_load(self, pointer: Any) -> Any:
        if isinstance(pointer, int):
            return self.constants[pointer]
        kind, fields = pointer
        tag = kind.__new__(kind)
        vars(tag).update(fields, trace=[stack for i in fields["trace"] for stack in self.traces[i]])
        return tag


class Remembered(GraphRewriter):
    """A mode's rewriter, which first looks whether it has rewritten the same graph before."""

    def __init__(self, rewriter: Any) -> None:
        self.rewriter = rewriter

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "rewriter"), name)

    def add_requirements(self, fgraph: FunctionGraph) -> None:
        self.rewriter.add_requirements(fgraph)

    def print_summary(self, *args: Any, **kwargs: Any) -> None:
        self.rewriter.print_summary(*args, **kwargs)

    def apply(self, fgraph: FunctionGraph) -> Any:
        token = _rewriting.set(True)  # Inner graphs are kept with the outermost.
        try:
            with collector_paused():
                return self._apply(fgraph)
        finally:
            _rewriting.reset(token)

    def _apply(self, fgraph: FunctionGraph) -> Any:
        entry, outputs = None, None
        with folder.harmless():
            original = Flat.of(fgraph)
            constants = original.constants()
            shared = constants, original.traces()
            entry = self._entry(original, constants, fgraph)
            if entry is not None and entry.path.exists():
                outputs = _Reader(io.BytesIO(entry.read()), *shared).load().build(fgraph.inputs)
        if outputs is not None:
            for position, output in enumerate(outputs):
                fgraph.change_node_input(*fgraph.get_output_client(position), output, "jaxlinker")
            return None
        started = time.perf_counter()
        profile = self.rewriter.apply(fgraph)
        if entry is not None and time.perf_counter() - started >= folder.MIN_SECONDS:
            with folder.harmless():
                _Writer(file := io.BytesIO(), *shared).dump(Flat.of(fgraph))
                entry.write(file.getvalue())
        return profile

    def _entry(
        self, graph: Flat, constants: list[np.ndarray], fgraph: FunctionGraph
    ) -> folder.Entry | None:
        root = folder.directory()
        size = sum({id(data): data.nbytes for data in constants}.values())
        if root is None or len(graph.nodes) < MIN_NODES or size > folder.FOLDER_BYTES:
            return None
        return folder.Entry(
            root, fingerprint((graph, fgraph.update_mapping), self.rewriter), "graph"
        )


def remembering(rewriter: Any) -> Any:
    """Return `rewriter` with the cache, unless that is off or someone is watching the rewrites."""
    watched = pytensor.config.profile_optimizer or pytensor.config.optimizer_verbose
    plain = watched or _rewriting.get() or folder.directory() is None
    return rewriter if plain else Remembered(rewriter)
