"""Exporting a module once for a range of sizes, when its calls keep changing them."""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Generic, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

from jaxlinker import released
from jaxlinker.linker.pad.context import Unpaddable
from jaxlinker.linker.pad.history import SizeHistory
from jaxlinker.pickles import Portable
from jaxlinker.torch.capture.equality import makes_same_calls
from jaxlinker.torch.capture.export import SizeIndex, lengths_at
from jaxlinker.torch.capture.marks import NOTES
from jaxlinker.torch.run.arguments import FlatCall, Key

# How many groups a function keeps, and how many programs a group keeps.
_GROUPS, RANGES = 128, 8
# After so many failed exports with dynamic sizes, a group is exported for each size.
_FAILURES = 2
T = TypeVar("T")
# Exports the module for one call, with some of its sizes open.
Export = Callable[[tuple[SizeIndex, ...]], torch.export.ExportedProgram]
_compiled: Callable[[str], CodeType] = lru_cache(_GROUPS)(lambda text: compile(text, "", "eval"))


def split(call: FlatCall) -> tuple[Hashable, dict[SizeIndex, int]]:
    """Return what calls must share to share an export, and the sizes that may differ.

    Sizes of 0 and 1 must be shared, since export assumes that a symbolic size is at least 2.
    """
    shared: list[Hashable] = []
    entry: Hashable
    sizes: dict[SizeIndex, int] = {}
    for position, (x, entry) in enumerate(zip(call.leaves, call.key())):
        if call.dtypes[position] is not None:
            sizes |= {(position, axis): n for axis, n in enumerate(x.shape) if n > 1}
            entry = call.dtypes[position], tuple([min(n, 2) for n in x.shape])
        elif type(x) is int and x > 1:
            sizes[position, None] = x
            entry = int
        shared.append(entry)
    return tuple(shared), sizes


@dataclass(frozen=True)
class SizeRange(Portable):
    """The sizes that an export serves. `guard` is PyTorch's condition on the dynamic ones."""

    pickled_as = "range of an export"

    fixed: dict[SizeIndex, int]
    guard: str

    def admits(self, sizes: dict[SizeIndex, int]) -> bool:
        if not self.fixed.items() <= sizes.items():
            return False
        dynamic = [n for index, n in sizes.items() if index not in self.fixed]
        scope = {**SYMPY_INTERP, "math": math, "L": {f"t{i}": n for i, n in enumerate(dynamic)}}
        try:
            return bool(eval(_compiled(self.guard), scope))
        except ZeroDivisionError:
            return False


def export_range(
    export: Export,
    call: FlatCall,
    opened: tuple[SizeIndex, ...],
    translate: Callable[[torch.export.ExportedProgram], T],
    required: Collection[SizeIndex] = (),
) -> tuple[SizeRange, T]:
    """Return a program for a call, in which the sizes `opened` may vary, and its range.

    Raise `Unpaddable` if the module's code fixes them all, or one that is `required`.
    """
    sizes = split(call)[1]
    try:
        program = export(opened)
        # Code may tell a number from a tensor by `type`, which a symbol would mislead.
        asks_for_types = program.graph_module.meta[NOTES].asks_for_types
        if asks_for_types or any(axis is None for _, axis in opened):
            if not makes_same_calls(program, export(()), sizes):
                raise Unpaddable("the module's code treats a symbolic integer differently")
        symbols, translated = lengths_at(program, opened), translate(program)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise Unpaddable(f"the export with symbolic sizes fails ({reason})") from error
    # The guards are read only now, since decomposing an operator may add some.
    dynamic = {
        index: n
        for index, n in zip(opened, symbols)
        if isinstance(n, torch.SymInt) and not n.node.expr.is_number
    }
    if needed := [i for i in opened if i not in dynamic and (i in required or not dynamic)]:
        position, axis = needed[0]
        where = call.label(position) + ("" if axis is None else f" along axis {axis}")
        raise Unpaddable(f"the module's code needs the size of {where}")
    environment = next(iter(dynamic.values())).node.shape_env
    guard = environment.produce_guards_expression(symbols, ignore_static=False)
    fixed = {index: n for index, n in sizes.items() if index not in opened}
    return SizeRange(fixed, guard or "True"), translated


class ExportGroup(Portable, Generic[T]):
    """The calls that differ only in their sizes, with the programs for ranges of those."""

    pickled_as = "series of exports"

    def __init__(self, first: dict[SizeIndex, int]) -> None:
        # The sizes of the first call and of each export. A call that fails is left out.
        self._accepted = [first]
        self._programs: deque[tuple[SizeRange, T]] = deque(maxlen=RANGES)
        self._exports = self._failures = 0

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(released.export_group(state))

    def find(self, sizes: dict[SizeIndex, int]) -> T | None:
        return next((program for valid, program in self._programs if valid.admits(sizes)), None)

    def extend(
        self,
        sizes: dict[SizeIndex, int],
        declared: Collection[SizeIndex],
        make: Callable[[tuple[SizeIndex, ...]], tuple[SizeRange, T]],
    ) -> T | None:
        """Return ``make(opened)``'s program, with the sizes open that are declared or have varied.

        Return None if there are none, or if that has failed before. `make` may raise `Unpaddable`.
        """
        # An export takes seconds, so the second shape gets no exact one, whatever `is_exact` says.
        history = SizeHistory[SizeIndex]()
        for seen in (*self._accepted, sizes):
            history.record(seen)
        opened = tuple(index for index in sizes if index in history.varied or index in declared)
        if not opened or self._failures >= _FAILURES:
            return None
        if self._exports >= 2 * RANGES:
            raise Unpaddable("what the module's code assumes of its sizes holds for too few")
        self._exports += 1
        valid, translated = make(opened)
        self._accepted.append(sizes)
        self._programs.appendleft((valid, translated))
        return translated

    def note_failure(self) -> None:
        """Count a call that could be exported only for its own sizes."""
        self._failures += 1

    def give_up(self) -> None:
        """Forget every range, and make no more."""
        self._programs.clear()
        self._failures = _FAILURES


class ExportGroups(Portable, Generic[T]):
    """The groups of one function that were used most recently."""

    pickled_as = "ranges of exports"

    def __init__(self) -> None:
        self._series: dict[tuple[Key, Hashable], ExportGroup[T]] = {}

    def keep(self, is_kept: Callable[[Key], bool]) -> None:
        """Drop the groups whose context `is_kept` rejects."""
        self._series = {key: kept for key, kept in self._series.items() if is_kept(key[0])}

    def group(self, context: Key, call: FlatCall) -> tuple[ExportGroup[T], dict[SizeIndex, int]]:
        """Return the group that a call belongs to, and the call's sizes."""
        shared, sizes = split(call)
        found = self._series.pop((context, shared), None) or ExportGroup(sizes)
        self._series[context, shared] = found
        if len(self._series) > _GROUPS:
            del self._series[next(iter(self._series))]
        return found, sizes
