"""The arguments that an ExportedProgram is right for."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from jaxlinker.errors import ExportError
from jaxlinker.torch.arguments import Call, Reader
from jaxlinker.torch.types import SYMBOLIC, name_of


def _expression(length: Any) -> Any:
    return length.node.expr if isinstance(length, torch.SymInt) else length


class Contract:
    """A program's dtypes, shapes, baked values and guards. It holds none of the weights."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        nodes = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"))
        examples = [
            getattr(spec.arg, "value", node.meta.get("val"))
            for spec, node in nodes
            if spec.kind is InputKind.USER_INPUT
        ]
        dtypes = [name_of(x.dtype) if isinstance(x, torch.Tensor) else None for x in examples]
        self.reader = Reader(program.call_spec.in_spec, dtypes)
        self._expected = [
            tuple(map(_expression, x.shape)) if name else _expression(x)
            for x, name in zip(examples, dtypes)
        ]
        self._dynamic = [type(x) in SYMBOLIC for x in examples]
        self._ranges = {
            symbol: tuple(int(n) if n.is_Integer else math.inf * (1 if n > 0 else -1) for n in ends)
            for symbol, bounds in program.range_constraints.items()
            for ends in [(bounds.lower, bounds.upper)]
        }
        # What the traced code assumed beyond ranges, as Python expressions. No public API has it.
        self._guards = list(program._guards_code)
        signature = program.module_call_graph[0].signature
        self._names = (signature and signature.forward_arg_names) or []

    def check(self, call: Call) -> None:
        """Raise unless the program holds for a call."""
        advice = "Export it again, with dynamic_shapes for what changes, or compile the module."
        if call.spec != self.reader.spec:
            trees = [s.unflatten(["*"] * s.num_leaves) for s in (call.spec, self.reader.spec)]
            raise TypeError(f"(args, kwargs) is {trees[0]}, but the program takes {trees[1]}")
        symbols: dict[Any, int] = {}
        for position, (x, expected) in enumerate(zip(call.leaves, self._expected)):
            found, meant = call.dtypes[position], self.reader.dtypes[position]
            label = call.label(position)
            if found != meant:
                kinds = [f"an array of {name}" if name else "no array" for name in (found, meant)]
                raise TypeError(f"{label} is {kinds[0]}, but the program takes {kinds[1]}")
            if meant is not None:
                fits = len(x.shape) == len(expected)
                fits = fits and all(self._fits(n, m, symbols) for n, m in zip(x.shape, expected))
                problem = f"has shape {tuple(x.shape)}"
            elif self._dynamic[position]:
                fits, problem = type(x) is int and self._fits(x, expected, symbols), f"is {x!r}"
            else:
                fits, problem = repr(x) == repr(expected), f"is {x!r}"
            if not fits:
                limits = "".join(self._limits(expected, symbols))
                raise ValueError(
                    f"{label} {problem}, but the program was exported for {expected!r}{limits}. "
                    + advice
                )
        if (guard := self._failed_guard(call)) is not None:
            shown = re.sub(r"L\['(\w+)'\]", r"\1", guard)
            raise ValueError(f"the program holds only if {shown}. {advice}")

    def batch_range(self, batched: Sequence[int]) -> tuple[int, Any]:
        """Return the range of the first length of some leaves, if nothing else limits it."""
        lengths = [self._expected[position][0] for position in batched]
        first = r"\S+\.size\(\)\[0\]"
        limits = [g for g in self._guards if re.search(first, g)]
        limits = [g for g in limits if not re.fullmatch(f"{first} == {first}", g)]
        limits += [f"it is {n}" for n in lengths if not isinstance(n, sympy.Symbol)]
        others = [
            n
            for position, shape in enumerate(self._expected)
            for n in (shape[position in batched :] if isinstance(shape, tuple) else [shape])
        ]
        limits += [
            f"another length is {n}"
            for n in others
            if set(lengths) & set(getattr(n, "free_symbols", ()))
        ]
        if limits:
            raise ExportError(f"the batch size cannot be symbolic: PyTorch found that {limits[0]}")
        lows, highs = zip(*map(self._range, lengths))
        return int(max(1, *lows)), None if min(highs) == math.inf else min(highs)

    def _fits(self, length: int, expected: Any, symbols: dict[Any, int]) -> bool:
        if isinstance(expected, int):
            return length == expected
        rest = expected.subs(symbols)
        if len(rest.free_symbols) == 1:
            (symbol,) = rest.free_symbols
            unknown = sympy.Dummy(integer=True)
            roots = sympy.solve(rest.subs(symbol, unknown) - length, unknown)
            if not roots:
                return False
            symbols[symbol] = int(max(roots))
        elif not rest.free_symbols and rest != length:
            return False
        low, high = self._range(expected)
        return low <= length <= high

    def _range(self, expression: Any) -> tuple[float, float]:
        low, high = self._ranges.get(expression, (-math.inf, math.inf))
        return low, high

    def _limits(self, expected: Any, symbols: dict[Any, int]) -> list[str]:
        entries = expected if isinstance(expected, tuple) else (expected,)
        ranged = [
            n for n in dict.fromkeys(entries) if isinstance(n, sympy.Expr) and not n.is_number
        ]
        limits = [f", {self._range(n)[0]} <= {n} <= {self._range(n)[1]}" for n in ranged]
        bound = [s for s in symbols if any(s in n.free_symbols for n in ranged)]
        return limits + [f", {symbol} = {symbols[symbol]}" for symbol in bound]

    def _failed_guard(self, call: Call) -> str | None:
        leaves = [
            x if name is None else torch.empty(x.shape, device="meta")
            for x, name in zip(call.leaves, call.dtypes)
        ]
        args, kwargs = call.spec.unflatten(leaves)
        named = {"args": args, "kwargs": kwargs, "flat_args": leaves, **kwargs}
        named.update(zip(self._names, args))
        for name, value in zip(self._names, args):
            stem, _, number = name.rpartition("_")
            if number.isdigit() and stem not in self._names:  # One of ``*stem``.
                named[stem] = (*named[stem], value) if int(number) else (value,)
        scope = {**SYMPY_INTERP, "math": math, "inf": math.inf, "L": named}
        return next((guard for guard in self._guards if not eval(guard, scope)), None)
