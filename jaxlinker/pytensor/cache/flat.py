"""A form of a PyTensor graph that pickles without recursion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from pytensor.graph import Apply, Constant, Op, Type, Variable
from pytensor.graph.utils import Scratchpad

from jaxlinker.graph import toposort

# A variable where it is made: its type, name, tag and class.
Definition = tuple[Type, str | None, Scratchpad, type]
# A variable where it is read: a constant, or the running number of a `Definition`.
Use: TypeAlias = Constant | int


class FlatGraph(NamedTuple):
    """A graph's inputs, its nodes in order, and its outputs."""

    inputs: list[Definition]
    nodes: list[tuple[Op, list[Use], list[Definition]]]
    outputs: list[Use]

    @classmethod
    def of(cls, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> FlatGraph:
        nodes = toposort(outputs, inputs)
        numbered = [*inputs, *(v for node in nodes for v in node.outputs)]
        numbers = {variable: number for number, variable in enumerate(numbered)}

        def uses(variables: Sequence[Variable]) -> list[Use]:
            return [v if isinstance(v, Constant) else numbers[v] for v in variables]

        def definitions(variables: Sequence[Variable]) -> list[Definition]:
            return [(v.type, v.name, v.tag, type(v)) for v in variables]

        rows = [(node.op, uses(node.inputs), definitions(node.outputs)) for node in nodes]
        return cls(definitions(inputs), rows, uses(outputs))

    def build(self, inputs: Sequence[Variable]) -> list[Variable]:
        """Return the outputs in terms of `inputs`."""
        numbered = list(inputs)

        def variables(uses: list[Use]) -> list[Variable]:
            return [numbered[v] if isinstance(v, int) else v for v in uses]

        for op, arguments, results in self.nodes:
            outputs = [kind.make_variable(name) for kind, name, *_ in results]
            for variable, (_, _, tag, _) in zip(outputs, results):
                variable.tag = tag
            numbered += Apply(op, variables(arguments), outputs).outputs
        return variables(self.outputs)

    def constants(self) -> list[np.ndarray]:
        """Return the array at each use of a constant. Equal graphs may share them differently."""
        uses = [*self.outputs, *(v for _, arguments, _ in self.nodes for v in arguments)]
        return [v.data for v in uses if isinstance(v, Constant) and type(v.data) is np.ndarray]

    def traces(self) -> list[list[object]]:
        """Return for each variable the stack traces of the lines that built it."""
        definitions = [*self.inputs, *(v for _, _, results in self.nodes for v in results)]
        return [list(getattr(tag, "trace", None) or ()) for _, _, tag, _ in definitions]
