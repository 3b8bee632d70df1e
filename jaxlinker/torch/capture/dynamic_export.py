"""Exporting a module for a file, which must hold for every length of its open axes."""

from __future__ import annotations

import itertools
from collections.abc import Collection

import torch

from jaxlinker.errors import ExportError
from jaxlinker.linker.export.axes import Axes, Limits, called, refusal
from jaxlinker.torch import upstream
from jaxlinker.torch.capture.contract import Contract
from jaxlinker.torch.capture.equality import makes_same_calls
from jaxlinker.torch.capture.export import ModuleCopy, SizeIndex
from jaxlinker.torch.run.arguments import FlatCall

_DYNAMIC = torch.export.Dim.DYNAMIC


def export_open(
    blueprint: ModuleCopy, call: FlatCall, axes: Axes
) -> tuple[torch.export.ExportedProgram, Limits]:
    """Return a program with these axes of the leaves dynamic, and the range of each length."""
    for (position, axis), name in axes.items():
        if call.leaves[position].shape[axis] < 2:
            raise ExportError(
                f"PyTorch keeps {called([name])} symbolic only from an example of 2 or more"
            )
    try:
        program = blueprint.export(call, dict.fromkeys(axes, _DYNAMIC))
    except (upstream.UserError, ValueError) as error:
        raise refusal(list(dict.fromkeys(axes.values())), str(error)) from error
    limits = Contract(program).ranges(call, axes)

    def holds(ones: Collection[str]) -> bool:
        """Whether the program is right where these lengths are 1, and the others are not."""
        others = {place: name for place, name in axes.items() if name not in ones}
        leaves = list(call.leaves)
        for position, axis in axes.keys() - others.keys():
            leaves[position] = leaves[position][(*[slice(None)] * axis, slice(1))]
        short = call._replace(leaves=leaves)
        try:
            single = blueprint.export(short, dict.fromkeys(others, _DYNAMIC))
            ranges = Contract(single).ranges(short, others)
        except Exception:  # Whatever the module raises for one row, as batch norm does in training.
            return False
        sizes: dict[SizeIndex, int | str] = {place: others.get(place, 1) for place in axes}
        is_as_wide = all(limits[name] == found for name, found in ranges.items())
        return is_as_wide and makes_same_calls(program, single, sizes)

    from_one: list[str] = []
    for name in [name for name, (low, _) in limits.items() if low == 2]:
        subsets = (s for n in range(len(from_one) + 1) for s in itertools.combinations(from_one, n))
        if all(holds([name, *subset]) for subset in subsets):
            from_one.append(name)
    return program, limits | {name: (1, limits[name][1]) for name in from_one}
