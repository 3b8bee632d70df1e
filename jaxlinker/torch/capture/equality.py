"""Whether a program with symbolic sizes equals the program for particular sizes.

Export assumes that a symbolic length is at least 2, and keeps no guard for code that relied on it.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from jaxlinker.torch.capture.export import SizeIndex, lengths_at
from jaxlinker.torch.capture.graphs import arg, arguments_with, inputs_of, is_region, placeholders
from jaxlinker.torch.translate.types import SYMBOLIC
from jaxlinker.torch.upstream import pytree

aten = torch.ops.aten
# Tracing leaves these out where it can tell that they keep the shape.
_ELIDED = (aten.alias.default, aten.contiguous.default, aten.slice.Tensor)


def makes_same_calls(
    general: ExportedProgram, special: ExportedProgram, sizes: Mapping[SizeIndex, int | str]
) -> bool:
    """Whether two programs make the same calls, once numbers or names replace these sizes."""
    same = _Listing(general, sizes).rows == _Listing(special, sizes).rows
    constants = zip(_constants(general), _constants(special))
    return same and all(a is b or torch.equal(a, b) for a, b in constants)


def _constants(program: ExportedProgram) -> list[Any]:
    """Leave out the buffers that are not persistent: a copy of a module has no values for them."""
    buffers = set(program.graph_signature.buffers)
    return [x for name, x in program.constants.items() if name not in buffers]


class _Listing:
    """A program's calls as text, in terms of `sizes`."""

    def __init__(self, program: ExportedProgram, sizes: Mapping[SizeIndex, int | str]) -> None:
        self._sizes = {
            length.node.expr: n if isinstance(n, int) else sympy.Symbol(n, integer=True)
            for length, n in zip(lengths_at(program, list(sizes)), sizes.values())
            if type(length) in SYMBOLIC and not length.node.expr.is_number
        }
        names = [
            (spec.target or spec.arg.name) if isinstance(x, torch.Tensor) else self._substituted(x)
            for spec, node in inputs_of(program)
            for x in [node.meta.get("val")]
        ]
        self.rows: list[object] = [program.call_spec.out_spec]
        self.rows.append(repr(self._run(program.graph_module, names)))

    def _substituted(self, value: Any) -> object:
        if type(value) not in SYMBOLIC:
            return value
        number = value.node.expr.subs(self._sizes)
        return number if number.free_symbols else value.node.pytype(number)

    def _shapes(self, node: Node) -> list[list[object]]:
        leaves = pytree.tree_leaves(node.meta.get("val"))
        return [list(map(self._substituted, getattr(x, "shape", ()))) for x in leaves]

    def _run(self, module: GraphModule, inputs: Sequence[object]) -> object:
        values = dict(zip(placeholders(module), inputs))
        for node in module.graph.nodes:
            args, kwargs = arguments_with(node, values)
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                values[node] = self._call(node, args, kwargs)
        return args[0]

    def _call(self, node: Node, args: Sequence[Any], kwargs: object) -> object:
        number = self._substituted(node.meta.get("val"))
        symbols = getattr(number, "free_symbols", None)
        if isinstance(number, int | float) or (symbols and symbols <= {*self._sizes.values()}):
            return number
        if node.target is operator.getitem and not isinstance(args[0], str):
            return args[0][args[1]]
        if node.target in _ELIDED and self._shapes(node) == self._shapes(arg(node)):
            return args[0]
        if node.target is aten.slice.Tensor and args[2:3] == (None,):
            args = *args[:2], 0, *args[3:]
        if is_region(node):
            at = next(i for i, x in enumerate(args) if isinstance(x, GraphModule))
            self.rows.append(args[:at])
            return self._run(args[at], args[at + 1 :])
        args = [getattr(x, "code", x) for x in args]  # A branch, or the body of a loop.
        self.rows.append(f"{node.target}{args}{kwargs}{self._shapes(node)}")
        return f"%{len(self.rows)}"
