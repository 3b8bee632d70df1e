"""Whether a program with symbolic sizes is also the program for particular ones.

Export takes a symbolic length for 2 or more, and keeps no record of code that asked.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import sympy
import torch

from jaxlinker.torch.capture.export import SizeIndex, lengths_at
from jaxlinker.torch.translate.types import SYMBOLIC
from jaxlinker.torch.upstream import pytree

aten = torch.ops.aten
# Tracing leaves these out where it can tell that they keep the shape.
_ELIDED = (aten.alias.default, aten.contiguous.default, aten.slice.Tensor)
_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def makes_same_calls(
    general: torch.export.ExportedProgram,
    special: torch.export.ExportedProgram,
    sizes: Mapping[SizeIndex, int | str],
) -> bool:
    """Whether two programs make the very same calls, with these numbers or names for sizes."""
    constants = [list(program.constants.values()) for program in (general, special)]
    same = _Outline(general, sizes).rows == _Outline(special, sizes).rows
    return same and all(a is b or torch.equal(a, b) for a, b in zip(*constants))


class _Outline:
    """A program's calls as text, in terms of `sizes`."""

    def __init__(
        self, program: torch.export.ExportedProgram, sizes: Mapping[SizeIndex, int | str]
    ) -> None:
        self._sizes = {
            length.node.expr: n if isinstance(n, int) else sympy.Symbol(n, integer=True)
            for length, n in zip(lengths_at(program, list(sizes)), sizes.values())
            if type(length) in SYMBOLIC and not length.node.expr.is_number
        }
        nodes = program.graph.find_nodes(op="placeholder")
        names = [
            (spec.target or spec.arg.name) if isinstance(x, torch.Tensor) else self._number(x)
            for spec, node in zip(program.graph_signature.input_specs, nodes)
            for x in [node.meta.get("val")]
        ]
        self.rows: list[Any] = [program.call_spec.out_spec]
        self.rows.append(repr(self._run(program.graph_module, names)))

    def _number(self, value: Any) -> Any:
        if type(value) not in SYMBOLIC:
            return value
        number = value.node.expr.subs(self._sizes)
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
        symbols = getattr(number, "free_symbols", None)
        if isinstance(number, int | float) or (symbols and symbols <= {*self._sizes.values()}):
            return number
        if node.target is operator.getitem and not isinstance(args[0], str):
            return args[0][args[1]]
        if node.target in _ELIDED and self._shapes(node) == self._shapes(node.args[0]):
            return args[0]
        if node.target is aten.slice.Tensor and args[2:3] == (None,):
            args = *args[:2], 0, *args[3:]
        if getattr(node.target, "__name__", "") in _REGIONS:
            at = next(i for i, x in enumerate(args) if isinstance(x, torch.fx.GraphModule))
            self.rows.append(args[:at])
            return self._run(args[at], args[at + 1 :])
        args = [getattr(x, "code", x) for x in args]  # A branch, or the body of a loop.
        self.rows.append(f"{node.target}{args}{kwargs}{self._shapes(node)}")
        return f"%{len(self.rows)}"
