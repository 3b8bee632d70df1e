"""From an ExportedProgram to a routine of native Ops."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind

from jaxlinker.graph import Graph
from jaxlinker.linker.routine import Routine
from jaxlinker.ops import Tensor
from jaxlinker.torch import types
from jaxlinker.torch.decompose import decompositions
from jaxlinker.torch.effects import recording
from jaxlinker.torch.state import KEY, State
from jaxlinker.torch.walk import Walker, constant


@dataclass(frozen=True)
class Linked:
    """A program's routine, and how its inputs and outputs lie among the leaves of a call.

    `passed` holds the positions of the arguments that are not baked in. `leaves` holds the outputs,
    with Ellipsis for each that the routine computes.
    """

    routine: Routine
    passed: list[int]
    leaves: list[Any]
    unflatten: Callable[[list[Any]], Any]

    def restructure(self, outputs: list[Any]) -> Any:
        rest = iter(outputs)
        return self.unflatten([next(rest) if leaf is ... else leaf for leaf in self.leaves])


def link(program: torch.export.ExportedProgram, state: State, checks: bool) -> Linked:
    """Translate and link a program whose parameters and buffers are in `state`."""
    program = program.run_decompositions(decompositions())
    signature = program.graph_signature
    placeholders = program.graph.find_nodes(op="placeholder")
    values: list[Any] = []
    arguments: list[Any] = []
    variables: dict[str, Tensor] = {}
    for spec, node in zip(signature.input_specs, placeholders):
        declared = types.type_of(node.meta.get("val"))
        if spec.kind is InputKind.USER_INPUT:
            arguments.append(Tensor(declared, node.name) if declared else node.meta.get("val"))
            values.append(arguments[-1])
        elif spec.kind in (InputKind.PARAMETER, InputKind.BUFFER):
            name = state.names[spec.target]
            values.append(variables.setdefault(name, Tensor(declared, name)))
        elif spec.kind is InputKind.CONSTANT_TENSOR:
            values.append(constant(program.constants[spec.target]))
        else:
            values.append(None)

    walker = Walker()
    with recording(Tensor(name=KEY)) as effects:
        results = walker.run(program.graph_module, *values)
    walker.report()

    leaves, updates = [], {}
    for spec, value in zip(signature.output_specs, results):
        if spec.kind is OutputKind.USER_OUTPUT:
            leaves.append(value)
        elif spec.kind is OutputKind.USER_INPUT_MUTATION:
            message = f"{spec.target!r} is changed in place, but the caller's array will not be"
            warnings.warn(f"{message}: return it if its new value is needed", stacklevel=2)
        elif spec.kind is not OutputKind.TOKEN:
            updates[state.names[spec.target]] = value
    if effects.draws:
        state.add_key()
        variables[KEY], updates[KEY] = effects.key, effects.next_key()

    passed = [i for i, value in enumerate(arguments) if isinstance(value, Tensor)]
    outputs = [*(leaf for leaf in leaves if isinstance(leaf, Tensor)), *updates.values()]
    graph = Graph([*(arguments[i] for i in passed), *variables.values()], effects.guarded(outputs))
    cells = {name: state.cells[name] for name in variables}
    routine = Routine(graph, cells, list(updates), checks=checks)
    template = [... if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return Linked(routine, passed, template, program.call_spec.out_spec.unflatten)
