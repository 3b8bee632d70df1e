"""Which arguments an ExportedProgram is valid for."""

import math
import re
from bisect import bisect_left
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch import SymInt
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP, ShapeEnv, constrain_range

from jaxlinker.linker.export.axes import Axes, Limits, refusal
from jaxlinker.pickles import Portable
from jaxlinker.torch import upstream
from jaxlinker.torch.capture.export import SizeIndex
from jaxlinker.torch.capture.graphs import inputs_of
from jaxlinker.torch.run.arguments import FlatCall, Reader
from jaxlinker.torch.translate.types import SYMBOLIC, name_of

_Values = dict[sympy.Symbol, int]


def _expression(length: object) -> Any:
    return length.node.expr if isinstance(length, SymInt) else length


def _bound(n: sympy.Expr) -> float:
    return int(n) if n.is_Integer else math.inf * (1 if n > 0 else -1)


def _readable(guard: str) -> str:
    return re.sub(r"L\['(\w+)'\]", r"\1", guard)


class Contract(Portable):
    """A program's dtypes, shapes, baked-in values and guards. It holds none of the weights."""

    def __init__(self, program: torch.export.ExportedProgram) -> None:
        examples: list[Any] = [
            getattr(spec.arg, "value", node.meta.get("val"))
            for spec, node in inputs_of(program)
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
            symbol: (_bound(bounds.lower), _bound(bounds.upper))
            for symbol, bounds in program.range_constraints.items()
        }
        self._guards = upstream.guards(program)
        signature = program.module_call_graph[0].signature
        self._names = (signature and signature.forward_arg_names) or []

    def check(self, call: FlatCall) -> None:
        """Raise unless the program is valid for a call."""
        advice = "Export it again, with dynamic_shapes for what changes, or compile the module."
        if call.spec != self.reader.spec:
            trees = [s.unflatten(["*"] * s.num_leaves) for s in (call.spec, self.reader.spec)]
            raise TypeError(f"(args, kwargs) is {trees[0]}, but the program takes {trees[1]}")
        symbols: _Values = {}
        for position, (x, expected) in enumerate(zip(call.leaves, self._expected)):
            found, wanted = call.dtypes[position], self.reader.dtypes[position]
            label = call.label(position)
            if found != wanted:
                kinds = [f"an array of {name}" if name else "no array" for name in (found, wanted)]
                raise TypeError(f"{label} is {kinds[0]}, but the program takes {kinds[1]}")
            if wanted is not None:
                fits = len(x.shape) == len(expected)
                fits = fits and all(self._fits(n, m, symbols) for n, m in zip(x.shape, expected))
            elif self._dynamic[position]:
                fits = type(x) is int and self._fits(x, expected, symbols)
            else:
                fits = repr(x) == repr(expected)
            if not fits:
                problem = f"is {x!r}" if wanted is None else f"has shape {tuple(x.shape)}"
                limits = "".join(self._limits(expected, symbols))
                raise ValueError(
                    f"{label} {problem}, but the program was exported for {expected!r}{limits}. "
                    + advice
                )
        scope = self._scope(call, {})
        for guard in self._guards:
            if not eval(guard, scope):
                raise ValueError(f"the program holds only if {_readable(guard)}. {advice}")

    def ranges(self, call: FlatCall, axes: Axes, region: Limits | None = None) -> Limits:
        """Return a range of each named axis, around the call's length, that the program holds for.

        Raise if anything else constrains one. The ranges lie in `region`, and only with that may
        one be a single length.
        """
        lengths = {(i, axis): self._expected[i][axis] for i, axis in axes}
        fixed = {axes[place]: int(n) for place, n in lengths.items() if sympy.sympify(n).is_number}
        if fixed and region is None:
            name, n = fixed.popitem()
            raise refusal([name], f"PyTorch found that it is {n}")
        axes = {place: name for place, name in axes.items() if name not in fixed}
        names = {lengths[place]: name for place, name in axes.items()}
        for place, name in axes.items():
            if not isinstance(n := lengths[place], sympy.Symbol):
                raise refusal([name], f"PyTorch found that it is {n}")
            if names[n] != name:
                raise refusal([name], f"PyTorch found that it equals {names[n]}")
        for position, shape in enumerate(self._expected):
            for axis, n in enumerate(shape if isinstance(shape, tuple) else [shape]):
                tied = sorted(names[s] for s in getattr(n, "free_symbols", ()) if s in names)
                if tied and (position, axis) not in axes:
                    where = call.label(position)
                    raise refusal(tied, f"PyTorch found that a length of {where} follows from it")
        limits: Limits = {}
        for name in axes.values():
            least, most = region[name] if region else (1, None)
            lows, highs = zip(*(self._range(n) for n in names if names[n] == name))
            high = min(most or math.inf, *highs)
            limits[name] = int(max(least, *lows)), None if high == math.inf else int(high)
        for guard in self._unproven(self._guards, call, axes, limits):
            limits = {name: self._narrowed(guard, call, axes, name, limits) for name in limits}
            is_single = region is None and any(low == high for low, high in limits.values())
            if is_single or self._unproven([guard], call, axes, limits):
                raise refusal(list(limits), f"PyTorch found that {_readable(guard)}")
        return limits | {name: (n, n) for name, n in fixed.items()}

    def _unproven(self, guards: list[str], call: FlatCall, axes: Axes, limits: Limits) -> list[str]:
        """Return the guards that do not follow from `limits` and the call's other lengths."""
        sizes, unproven = ShapeEnv(), list(guards)
        with upstream.FakeTensorMode(shape_env=sizes):
            symbols = {name: sizes.create_unbacked_symint() for name in limits}
            for name, (low, high) in limits.items():
                constrain_range(symbols[name], min=low, max=high)
            scope = self._scope(call, {at: symbols[n] for at, n in axes.items() if n in symbols})
            for guard in guards:
                with suppress(*upstream.DATA_DEPENDENT):
                    if eval(guard, scope):
                        unproven.remove(guard)
        return unproven

    def _narrowed(
        self, guard: str, call: FlatCall, axes: Axes, name: str, limits: Limits
    ) -> tuple[int, int | None]:
        """Return the part of one range where a guard holds, as ``n // 2 != 1`` does from 4 on."""
        given = next(call.leaves[i].shape[axis] for (i, axis), n in axes.items() if n == name)

        def holds(low: int, high: int | None) -> bool:
            return not self._unproven([guard], call, axes, {name: (low, high)})

        low, high = limits[name]
        if holds(low, high):
            return low, high
        low += bisect_left(range(low, given), True, key=lambda n: holds(n, given))
        if high is not None:
            high -= bisect_left(range(high, given, -1), True, key=lambda n: holds(given, n))
        return low, high

    def _fits(self, length: int, expected: int | sympy.Expr, symbols: _Values) -> bool:
        """Whether a length matches an expression. Add the value that it implies to `symbols`."""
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

    def _range(self, expression: sympy.Expr) -> tuple[float, float]:
        return self._ranges.get(expression, (-math.inf, math.inf))

    def _limits(self, expected: object, symbols: _Values) -> list[str]:
        entries = expected if isinstance(expected, tuple) else (expected,)
        ranged = [n for n in dict.fromkeys(entries) if getattr(n, "free_symbols", None)]
        limits = [f", {self._range(n)[0]} <= {n} <= {self._range(n)[1]}" for n in ranged]
        bound = [s for s in symbols if any(s in n.free_symbols for n in ranged)]
        return limits + [f", {symbol} = {symbols[symbol]}" for symbol in bound]

    def _scope(self, call: FlatCall, lengths: dict[SizeIndex, SymInt]) -> dict[str, object]:
        """Return the globals in which to evaluate guards. `lengths` replaces some of the call's."""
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
