"""Variables, the nodes that connect them, and graphs."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

from jaxlinker.graph.order import leaves, toposort
from jaxlinker.graph.protocols import Port
from jaxlinker.pickles import Label, Portable, Reduced, label_of, labelled, pickled_as, portably

_serials = itertools.count()
# A pickled node: its Op, the numbers of its inputs, each output's label, type and name, its source.
_Row = tuple[object, list[int], list[tuple[Label, object, str | None]], str | None]


@dataclass(frozen=True)
class TensorType(Portable):
    """A dtype's name, and a shape in which None stands for any length."""

    dtype: str
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if n is None else str(n) for n in self.shape)}]"


class Variable(Portable):
    """A symbolic value. Its `type` is None where JAX infers it."""

    def __init__(self, type: TensorType | None = None, name: str | None = None) -> None:
        self.type = type
        self.name = name
        self.owner: Apply | None = None
        # Order of creation, by which a loop's body tells its own variables from outer ones.
        self.serial = next(_serials)

    def __repr__(self) -> str:
        if self.name is not None:
            return self.name
        return f"<{self.type or 'variable'}>" if self.owner is None else f"<{self.owner.op}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> Reduced:
        if self.owner is None:
            return super().__reduce_ex__(protocol)
        return portably(_only_output, (Graph([], [self]),))


class Apply(Portable):
    """One application of an Op. `source` is the line of the user's code that built it."""

    def __init__(
        self, op: object, inputs: Sequence[Any], outputs: Sequence[Any], source: str | None = None
    ) -> None:
        self.op = op
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.source = source
        for output in outputs:
            output.owner = self

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.inputs))})"


class Graph(Portable):
    """The nodes that lead from `inputs` to `outputs`."""

    def __init__(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self.inputs = list(inputs)
        self.outputs = list(outputs)

    def __repr__(self) -> str:
        return f"<graph of {len(self.inputs)} inputs>"

    def __reduce__(self) -> Reduced:
        # A flat table, because pickle would recurse once for each level of the graph.
        roots = [*self.inputs, *leaves(self.outputs, self.inputs)]
        number = {variable: i for i, variable in enumerate(roots)}
        rows = []
        count = len(roots)
        for node in toposort(self.outputs, self.inputs):
            made = [(label_of(type(v)), v.type, v.name) for v in node.outputs]
            rows.append((node.op, [number[v] for v in node.inputs], made, node.source))
            for variable in node.outputs:
                number.setdefault(variable, count)
                count += 1
        return _rebuild, (roots, len(self.inputs), rows, [number[v] for v in self.outputs])


@pickled_as("table of nodes")
def _rebuild(roots: list[Port], n_inputs: int, rows: list[_Row], outputs: list[int]) -> Graph:
    variables = list(roots)
    for op, inputs, made, source in rows:
        results = [labelled(cls)(declared, name) for cls, declared, name in made]
        Apply(op, [variables[i] for i in inputs], results, source)
        variables.extend(results)
    return Graph(roots[:n_inputs], [variables[i] for i in outputs])


@pickled_as("only output")
def _only_output(graph: Graph) -> Port:
    return graph.outputs[0]
