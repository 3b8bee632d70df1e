"""A native graph as text, with one line for each node."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxlinker.graph import Graph, leaves, toposort
from jaxlinker.ops.inferred import type_of

_SHOWN_ELEMENTS = 6


def listing(outputs: Sequence[Any], inputs: Sequence[Any] = ()) -> str:
    """Return the inputs and the nodes of a graph, then its outputs. Inner graphs are indented."""
    return "\n".join(_Printer().lines(outputs, inputs))


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}
        self.counts: dict[str, int] = {}
        self.taken: set[str] = set()

    def name(self, variable: Any) -> str:
        """Return a distinct name for a variable, or the value of a small constant."""
        if variable not in self.names:
            data = getattr(variable, "data", None)
            if data is not None and variable.name is None:
                is_small = np.size(data) <= _SHOWN_ELEMENTS
                return str(np.asarray(data).tolist()) if is_small else f"<{type_of(variable)}>"
            stem = variable.name or "t"
            name = shown = stem if stem.isprintable() else repr(stem)
            while name in self.taken or (variable.name is None and name == stem):
                self.counts[stem] = self.counts.get(stem, 0) + 1
                name = f"{shown}{self.counts[stem]}"
            self.names[variable] = name
            self.taken.add(name)
        return self.names[variable]

    def typed(self, variable: Any) -> str:
        found = type_of(variable)
        return self.name(variable) if found is None else f"{self.name(variable)}: {found}"

    def lines(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[str]:
        lines = []
        for variable in [*inputs, *leaves(outputs, inputs)]:
            kind = type(variable).__name__.lower().replace("tensor", "input")
            if kind != "constant" or variable.name:
                lines.append(f"{kind} {self.typed(variable)}")
        for node in toposort(outputs, inputs):
            call = _call(node.op, list(map(self.name, node.inputs)))
            lines.append(f"{', '.join(map(self.typed, node.outputs))} = {call}")
            for label, graph in vars(node.op).items():
                if isinstance(graph, Graph):
                    inner = self.lines(graph.outputs, graph.inputs)
                    lines.extend([f"  {label}:", *(f"    {line}" for line in inner)])
        return [*lines, f"return {', '.join(map(self.name, outputs))}"]


class _Verbatim(str):
    __repr__ = str.__str__


def _call(op: Any, operands: list[str]) -> str:
    """Write a node as the call that builds it, with the fields that are not at their defaults."""
    is_ours = type(op).__module__.startswith("jaxlinker.")
    if is_ours and hasattr(op, "pattern"):
        rest = iter(operands[1:])
        key = ", ".join(op.pattern).replace("new", "None").replace("array", "a")
        key = re.sub(r":(?=,|$)", "", key)
        return f"{operands[0]}[{re.sub('[abc]', lambda _: next(rest), key)}]"
    if is_ours and hasattr(op, "call"):
        args, kwargs = op.call.arguments(map(_Verbatim, operands))
        shown = [*map(repr, args), *(f"{key}={x!r}" for key, x in kwargs.items())]
        return f"{op.name}({', '.join(shown)})"
    name, options = type(op).__name__, {}
    for field in dataclasses.fields(op) if dataclasses.is_dataclass(op) else ():
        value = getattr(op, field.name)
        is_default = type(value) is type(field.default) and value == field.default
        if field.repr and not (is_default or isinstance(value, Graph)):
            options[field.name] = value
    if is_ours:
        name = options.pop("name", None) or re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
        name = name.replace("mat_mul", "matmul")
        options.update(pair for pair in options.pop("options", ()) if pair[1] is not None)
    shown = [f"{key}={getattr(x, '__name__', None) or repr(x)}" for key, x in options.items()]
    return f"{name}({', '.join([*operands, *shown])})"
