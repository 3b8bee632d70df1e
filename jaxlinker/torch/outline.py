"""Whether a program with a symbolic batch size is also the program for a single row.

Export takes a symbolic length for 2 or more, and keeps no record of code that asked.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from jaxlinker.torch.types import SYMBOLIC

aten = torch.ops.aten
# Tracing leaves these out where it can tell that they keep the shape.
_ELIDED = (aten.alias.default, aten.contiguous.default, aten.slice.Tensor)
_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def holds_for_one_row(
    symbolic: torch.export.ExportedProgram, single: torch.export.ExportedProgram
) -> bool:
    """Whether `symbolic`, at a batch size of 1, makes the very calls that `single` makes."""
    constants = [list(program.constants.values()) for program in (symbolic, single)]
    same = _Outline(symbolic).rows == _Outline(single).rows
    return same and all(a is b or torch.equal(a, b) for a, b in zip(*constants))


class _Outline:
    """A program's calls as text, with 1 for each symbolic length of its arguments."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        nodes = program.graph.find_nodes(op="placeholder")
        self._ones = {
            symbol: 1
            for node in nodes
            for length in getattr(node.meta.get("val"), "shape", ())
            if type(length) in SYMBOLIC
            for symbol in length.node.expr.free_symbols
        }
        names = [
            spec.arg.name if spec.kind is InputKind.USER_INPUT else spec.target
            for spec in program.graph_signature.input_specs
        ]
        self.rows: list[Any] = [program.call_spec.out_spec]
        self.rows.append(repr(self._run(program.graph_module, names)))

    def _number(self, value: Any) -> Any:
        if type(value) not in SYMBOLIC:
            return value
        number = value.node.expr.subs(self._ones)
        return number if number.free_symbols else value.node.pytype(number)

    def _shapes(self, node: Any) -> list[Any]:
        leaves = pytree.tree_leaves(node.meta.get("val"))
        return [list(map(self._number, getattr(x, "shape", ()))) for x in leaves]

    def _run(self, module: Any, inputs: Any) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
        for node in module.graph.nodes:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                values[node] = self._call(node, args, kwargs)
        return args[0]

    def _call(self, node: Any, args: Any, kwargs: Any) -> Any:
        number = self._number(node.meta.get("val"))
        if isinstance(number, int | float):
            return number
        if node.target is operator.getitem and not isinstance(args[0], str):
            return args[0][args[1]]
        if node.target in _ELIDED and self._shapes(node) == self._shapes(node.args[0]):
            return args[0]
        if getattr(node.target, "__name__", "") in _REGIONS:
            at = next(i for i, x in enumerate(args) if isinstance(x, torch.fx.GraphModule))
            self.rows.append(args[:at])
            return self._run(args[at], args[at + 1 :])
        args = [getattr(x, "code", x) for x in args]  # A branch, or the body of a loop.
        self.rows.append(f"{node.target}{args}{kwargs}{self._shapes(node)}")
        return f"%{len(self.rows)}"
