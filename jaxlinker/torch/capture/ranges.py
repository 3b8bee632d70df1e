"""Exporting a module once for a range of sizes, when its calls keep changing them."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Generic, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from jaxlinker.linker.pad.context import Unpaddable
from jaxlinker.pickles import Portable
from jaxlinker.torch.capture.equality import makes_same_calls
from jaxlinker.torch.capture.export import ModuleCopy, SizeIndex, lengths_at
from jaxlinker.torch.capture.marks import NOTES
from jaxlinker.torch.run.arguments import FlatCall

_SERIES, _RANGES, _FAILURES = 128, 8, 2
T = TypeVar("T")
_compiled: Callable[[str], CodeType] = lru_cache(_SERIES)(lambda text: compile(text, "", "eval"))


def split(call: FlatCall) -> tuple[Hashable, dict[SizeIndex, int]]:
    """Return what calls must share to share an export, and the sizes that may differ.

    Export takes a symbolic size for 2 or more.
    """
    shared: list[Hashable] = []
    sizes: dict[SizeIndex, int] = {}
    for position, (x, entry) in enumerate(zip(call.leaves, call.key())):
        if call.dtypes[position] is not None:
            sizes |= {(position, axis): n for axis, n in enumerate(x.shape) if n > 1}
            entry = entry[0], tuple([min(n, 2) for n in x.shape])
        elif type(x) is int and x > 1:
            sizes[position, None], entry = x, int
        shared.append(entry)
    return tuple(shared), sizes


@dataclass(frozen=True)
class SizeRange(Portable):
    """The sizes that an export holds for. `guard` is PyTorch's expression in the open ones."""

    pickled_as = "range of an export"

    fixed: dict[SizeIndex, int]
    guard: str

    def admits(self, sizes: dict[SizeIndex, int]) -> bool:
        if not self.fixed.items() <= sizes.items():
            return False
        free = [n for place, n in sizes.items() if place not in self.fixed]
        scope = {**SYMPY_INTERP, "math": math, "L": {f"t{i}": n for i, n in enumerate(free)}}
        try:
            return bool(eval(_compiled(self.guard), scope))
        except ZeroDivisionError:
            return False


class ExportGroup(Portable, Generic[T]):
    """The calls that differ only in their sizes, with the programs for ranges of those."""

    pickled_as = "series of exports"

    def __init__(self, first: dict[SizeIndex, int]) -> None:
        self._first = first
        self._varying: set[SizeIndex] = set()
        self._programs: deque[tuple[SizeRange, T]] = deque(maxlen=_RANGES)
        self._exports = self._failures = 0

    def find(self, sizes: dict[SizeIndex, int]) -> T | None:
        return next((program for held, program in self._programs if held.admits(sizes)), None)

    def extend(
        self,
        blueprint: ModuleCopy,
        call: FlatCall,
        sizes: dict[SizeIndex, int],
        translate: Callable[[torch.export.ExportedProgram], T],
    ) -> T | None:
        """Return a new program for a call, with every size open that has ever changed.

        Return None if none has, or if that has failed before. Raise `Unpaddable` if it fails now.
        """
        varying = self._varying | {place for place, n in sizes.items() if n != self._first[place]}
        if not varying or self._failures >= _FAILURES:
            return None
        if self._exports >= 2 * _RANGES:
            raise Unpaddable("what the module's code assumes of its sizes holds for too few")
        self._exports += 1
        places = [place for place in sizes if place in varying]
        try:
            program = blueprint.export(call, dict.fromkeys(places, torch.export.Dim.AUTO))
            # Code may tell a number from a tensor by `type`, which a symbol would mislead.
            asks_for_types = program.graph_module.meta[NOTES].asks_for_types
            if asks_for_types or any(axis is None for _, axis in places):
                if not makes_same_calls(program, blueprint.export(call), sizes):
                    raise Unpaddable("the module's code treats a symbolic integer differently")
            symbols, translated = lengths_at(program, places), translate(program)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise Unpaddable(f"the export with symbolic sizes fails ({reason})") from error
        # Only now, since decomposing an operator may assume more.
        free = [n for n in symbols if isinstance(n, torch.SymInt) and not n.node.expr.is_number]
        if not free:
            raise Unpaddable(f"the module's code needs the size of {call.label(places[0][0])}")
        guard = free[0].node.shape_env.produce_guards_expression(symbols, ignore_static=False)
        fixed = {place: n for place, n in sizes.items() if place not in varying}
        self._varying = varying
        self._programs.appendleft((SizeRange(fixed, guard or "True"), translated))
        return translated

    def note_failure(self) -> None:
        """Count a call that could be exported only for its own sizes."""
        self._failures += 1

    def give_up(self) -> None:
        """Forget every range, and make no more."""
        self._programs.clear()
        self._failures = _FAILURES


class ExportGroups(Portable, Generic[T]):
    """The latest series of one function."""

    pickled_as = "ranges of exports"

    def __init__(self) -> None:
        self._series: dict[tuple[Hashable, Hashable], ExportGroup[T]] = {}

    def keep(self, is_kept: Callable[[Hashable], bool]) -> None:
        """Drop the series of all but some contexts."""
        self._series = {key: kept for key, kept in self._series.items() if is_kept(key[0])}

    def series(
        self, context: Hashable, call: FlatCall
    ) -> tuple[ExportGroup[T], dict[SizeIndex, int]]:
        """Return the series that a call belongs to, and the call's sizes."""
        shared, sizes = split(call)
        found = self._series.pop((context, shared), None) or ExportGroup(sizes)
        self._series[context, shared] = found
        if len(self._series) > _SERIES:
            del self._series[next(iter(self._series))]
        return found, sizes
