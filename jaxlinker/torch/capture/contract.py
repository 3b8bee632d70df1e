"""The arguments that an ExportedProgram is right for."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv, constrain_range

from jaxlinker.linker.export.axes import Limits, refusal
from jaxlinker.pickles import Portable
from jaxlinker.torch import upstream
from jaxlinker.torch.run.arguments import FlatCall, Reader
from jaxlinker.torch.translate.types import SYMBOLIC, name_of


def _expression(length: Any) -> Any:
    return length.node.expr if isinstance(length, torch.SymInt) else length


def _shown(guard: str) -> str:
    return re.sub(r"L\['(\w+)'\]", r"\1", guard)


class Contract(Portable):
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
        self._guards = upstream.guards(program)
        signature = program.module_call_graph[0].signature
        self._names = (signature and signature.forward_arg_names) or []

    def check(self, call: FlatCall) -> None:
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
        scope = self._scope(call, {})
        if guard := next((guard for guard in self._guards if not eval(guard, scope)), None):
            raise ValueError(f"the program holds only if {_shown(guard)}. {advice}")

    def ranges(self, call: FlatCall, axes: Mapping[tuple[int, int], str]) -> Limits:
        """Return the range of each named length of some leaves, if nothing else limits them."""
        lengths = {(i, axis): self._expected[i][axis] for i, axis in axes}
        names = {n: axes[place] for place, n in lengths.items()}
        for place, n in lengths.items():
            if not isinstance(n, sympy.Symbol):
                raise refusal([axes[place]], f"PyTorch found that it is {n}")
            if names[n] != axes[place]:
                raise refusal([axes[place]], f"PyTorch found that it equals {names[n]}")
        for position, shape in enumerate(self._expected):
            for axis, n in enumerate(shape if isinstance(shape, tuple) else [shape]):
                tied = sorted(names[s] for s in getattr(n, "free_symbols", ()) if s in names)
                if tied and (position, axis) not in axes:
                    where = call.label(position)
                    raise refusal(tied, f"PyTorch found that a length of {where} follows from it")
        limits: Limits = {}
        for name in axes.values():
            lows, highs = zip(*(self._range(n) for n in names if names[n] == name))
            limits[name] = int(max(1, *lows)), None if min(highs) == math.inf else min(highs)
        if (guard := self._unproven_guard(call, axes, limits)) is not None:
            raise refusal(list(limits), f"PyTorch found that {_shown(guard)}")
        return limits

    def _unproven_guard(
        self, call: FlatCall, axes: Mapping[tuple[int, int], str], limits: Limits
    ) -> str | None:
        with upstream.FakeTensorMode(shape_env=(sizes := ShapeEnv())):
            symbols = {name: sizes.create_unbacked_symint() for name in limits}
            for name, (low, high) in limits.items():
                constrain_range(symbols[name], min=low, max=high)
            scope = self._scope(call, {place: symbols[name] for place, name in axes.items()})
            for guard in self._guards:
                with suppress(*upstream.DATA_DEPENDENT):
                    if eval(guard, scope):
                        continue
                return guard
        return None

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

    def _scope(self, call: FlatCall, lengths: Mapping[tuple[int, int], Any]) -> dict[str, Any]:
        """Return what guards read, for a call with other `lengths` for some axes."""
        leaves = list(call.leaves)
        for i, x in enumerate(leaves):
            if call.dtypes[i] is not None:
                shape = [lengths.get((i, axis), n) for axis, n in enumerate(x.shape)]
                leaves[i] = torch.empty(shape, device="meta")
        args, kwargs = call.spec.unflatten(leaves)
        named = {"args": args, "kwargs": kwargs, "flat_args": leaves, **kwargs}
        named.update(zip(self._names, args))
        for name, value in zip(self._names, args):
            stem, _, number = name.rpartition("_")
            if number.isdigit() and stem not in self._names:  # One of ``*stem``.
                named[stem] = (*named[stem], value) if int(number) else (value,)
        return {**SYMPY_INTERP, "math": math, "inf": math.inf, "L": named}
