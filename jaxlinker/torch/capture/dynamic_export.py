"""Exporting a module for every length of some axes, for ``f.export`` with symbolic axes.

One export holds for a range of each length, and never for 0 or 1. So the module is exported again
for lengths outside that range, until all are served or refused.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.export import Dim, ExportedProgram

from jaxlinker.errors import AuditError, ExportError, warn
from jaxlinker.linker.export.axes import Axes, Gap, Limits, described, refusal
from jaxlinker.linker.export.save import Opened, Variant
from jaxlinker.torch import upstream
from jaxlinker.torch.capture import caches
from jaxlinker.torch.capture.contract import Contract
from jaxlinker.torch.capture.equality import makes_same_calls
from jaxlinker.torch.capture.export import ModuleCopy, SizeIndex
from jaxlinker.torch.run.arguments import FlatCall
from jaxlinker.torch.run.program import Translated

# Stands in for an example's length of 0 or 1. With 2, the common ``n - 1`` would be 1.
_LONGER = 3
# No longer example is made up, since its audit could take any time and memory.
_LONGEST = 2048
# Beyond one export for each set of lengths that are 0 or 1, at most so many succeed.
_FURTHER_EXPORTS = 16


@dataclass(frozen=True)
class _Export:
    """A program, the lengths that it serves, and a call with such lengths.

    If it stands for two exports, those `parts` take its place should it fail an audit.
    """

    program: ExportedProgram
    limits: Limits
    call: FlatCall
    parts: tuple["_Export", ...] = ()


def export_dynamic(
    module: ModuleCopy,
    call: FlatCall,
    axes: Axes,
    translate: Callable[[ExportedProgram, FlatCall], Translated],
) -> Opened:
    """Return programs with these axes of the leaves dynamic. `translate` also audits one."""
    search = _Search(module, call, axes)
    variants, pending = list[Variant](), _merged(search.exports(), axes)
    while pending:
        found = pending.pop(0)
        try:
            if found.parts:
                shortest = {name: low for name, (low, _) in found.limits.items()}
                translate(found.program, _resized(call, axes, shortest))
            translated = translate(found.program, found.call)
        except Exception as error:
            if found.parts:
                pending[:0] = found.parts
            elif not variants:
                raise
            elif isinstance(error, AuditError | NotImplementedError):
                search.lost.append((found.limits, _summary(error)))
            else:  # The audit raises what only eager mode does.
                search.refused.append((found.limits, f"the module raises {_summary(error)}"))
        else:
            variants.append(variant_of(translated, found.call, found.limits))
    if search.lost:
        limits, reason = search.lost[0]
        more = f" The same goes for {len(search.lost) - 1} more ranges." * (len(search.lost) > 1)
        warn(f"The file has no program where {described(limits)}: {reason}.{more}", UserWarning)
    return Opened(variants, [*search.refused, *search.lost])


def variant_of(translated: Translated, call: FlatCall, limits: Limits) -> Variant:
    """Return what a file needs to know of a program."""
    results = partial(stored_results, translated)
    return Variant(translated.stateful, translated.arguments(call), results, limits)


def stored_results(translated: Translated, outputs: list[Any]) -> object:
    """Return a program's flat outputs in the structure that a loaded function gives them."""
    return caches.for_a_file(translated.structure.spec.unflatten(translated.results(iter(outputs))))


class _Search:
    """Finds the exports. The module has `refused` some lengths, and others are `lost`."""

    def __init__(self, module: ModuleCopy, call: FlatCall, axes: Axes) -> None:
        self.module, self.call, self.axes = module, call, axes
        given = {name: call.leaves[i].shape[axis] for (i, axis), name in axes.items()}
        self.example = {name: n if n > 1 else _LONGER for name, n in given.items()}
        self.refused: list[Gap] = []
        self.lost: list[Gap] = []

    def exports(self) -> list[_Export]:
        """Return programs for ranges that do not overlap. In the first, every length is open."""
        general, *short = self._regions()
        call = _resized(self.call, self.axes, self.example)
        try:
            program = self.module.export(call, dict.fromkeys(self.axes, Dim.DYNAMIC))
        except (upstream.UserError, ValueError) as error:
            raise refusal(list(self.example), str(error)) from error
        valid = Contract(program).ranges(call, self.axes)
        found = [
            _Export(program, {n: (max(2, low), high) for n, (low, high) in valid.items()}, call)
        ]
        pending = [*short, *_outside(general, found[0].limits)]
        for region in pending:
            if any(low > max(_LONGEST, self.example[n]) for n, (low, _) in region.items()):
                self.refused.append((region, "that needs another export, with so long an example"))
            elif len(found) > len(short) + _FURTHER_EXPORTS:
                self.lost.append((region, "PyTorch tells too many ranges of lengths apart"))
            elif (export := self._part_of(region)) is not None:
                found.append(export)
                pending.extend(_outside(region, export.limits))
        return found

    def _regions(self) -> list[Limits]:
        """Cut all lengths where PyTorch does. One that only caches have may also be 0."""
        in_caches = caches.positions_inside(self.call.spec)
        others = {name for (position, _), name in self.axes.items() if position not in in_caches}
        spans = [[(2, None), (1, 1), *[(0, 0)] * (name not in others)] for name in self.example]
        return [dict(zip(self.example, choice)) for choice in itertools.product(*spans)]

    @upstream.failing_quietly()
    def _part_of(self, region: Limits) -> _Export | None:
        """Export for the lengths of a region that are nearest to the example's, or note a gap."""
        lengths = {
            name: max(low, self.example[name] if high is None else min(self.example[name], high))
            for name, (low, high) in region.items()
        }
        call = _resized(self.call, self.axes, lengths)
        # PyTorch cannot solve some of its guards for short lengths, as that of a stride.
        narrow = region | {name: (n, n) for name, n in lengths.items() if region[name][1]}
        for part in [region] if narrow == region else [region, narrow]:
            axes = {place: n for place, n in self.axes.items() if part[n][0] != part[n][1]}
            try:
                program = self.module.export(call, dict.fromkeys(axes, Dim.AUTO))
                return _Export(program, part | Contract(program).ranges(call, axes, part), call)
            except Exception as error:
                failure = error
        try:
            self.module.export(call)
        except Exception as error:  # Such as that of batch norm, for one row in training.
            self.refused.append((region, f"the module raises {_summary(error)}"))
        else:
            self.lost.append((region, _summary(failure)))
        return None


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0].rstrip(".")


def _outside(region: Limits, part: Limits) -> Iterator[Limits]:
    """Yield ranges that make up the rest of a region."""
    rest = dict(region)
    for name, (low, high) in part.items():
        if region[name][0] < low:
            yield rest | {name: (region[name][0], low - 1)}
        if high is not None and high != region[name][1]:
            yield rest | {name: (high + 1, region[name][1])}
        rest[name] = low, high


def _resized(call: FlatCall, axes: Axes, lengths: Mapping[str, int]) -> FlatCall:
    """Return a call whose arrays are cut or repeated to these lengths."""
    leaves = list(call.leaves)
    for (position, axis), name in axes.items():
        x = leaves[position]
        if x.shape[axis] == lengths[name]:
            continue
        if not x.shape[axis]:
            raise ExportError(f"{call.label(position)} is empty: give an example with data")
        taken = np.arange(lengths[name]) % x.shape[axis]
        if isinstance(x, torch.Tensor):
            leaves[position] = x.detach().index_select(axis, torch.tensor(taken, device=x.device))
        else:
            leaves[position] = np.take(np.asarray(x), taken, axis)
    return call._replace(leaves=leaves)


def _merged(exports: list[_Export], axes: Axes) -> list[_Export]:
    """Let a program serve one length less too, if the one for that length makes the same calls."""
    for name in dict.fromkeys(axes.values()):
        # The longest come first, so that a range can grow by several lengths.
        for single in sorted(exports, key=lambda found: -found.limits[name][0]):
            n, most = single.limits[name]
            for general in exports if n == most and n > 0 else ():
                low, high = general.limits[name]
                is_next = low == n + 1 and general.limits | {name: (n, n)} == single.limits
                if is_next and low != high and _is_special_case(general, single, axes):
                    limits = general.limits | {name: (n, high)}
                    both = replace(general, limits=limits, parts=(general, single))
                    exports = [both if x is general else x for x in exports if x is not single]
    return exports


def _is_special_case(general: _Export, special: _Export, axes: Axes) -> bool:
    sizes: dict[SizeIndex, int | str] = {}
    for place, name in axes.items():
        low, high = special.limits[name]
        sizes[place] = low if low == high else name
    return makes_same_calls(general.program, special.program, sizes)
