"""Exporting a module with dynamic axes, for ``f.export`` with symbolic axes."""

from collections.abc import Callable, Collection
from itertools import combinations

import torch

from jaxlinker.errors import ExportError
from jaxlinker.linker.export.axes import Axes, Limits, called, refusal
from jaxlinker.torch import upstream
from jaxlinker.torch.capture.contract import Contract
from jaxlinker.torch.capture.equality import makes_same_calls
from jaxlinker.torch.capture.export import ModuleCopy, SizeIndex
from jaxlinker.torch.run.arguments import FlatCall
from jaxlinker.torch.run.program import Translated
from jaxlinker.torch.run.stateful import TorchGraph

_DYNAMIC = torch.export.Dim.DYNAMIC
Opened = tuple[TorchGraph, Limits]


def export_dynamic(
    module: ModuleCopy,
    call: FlatCall,
    axes: Axes,
    translate: Callable[[torch.export.ExportedProgram, FlatCall], Translated],
) -> Opened:
    """Return a program with these axes of the leaves dynamic, and the range of each length."""
    for (position, axis), name in axes.items():
        if call.leaves[position].shape[axis] < 2:
            raise ExportError(
                f"PyTorch keeps {called([name])} symbolic only from an example of 2 or more"
            )
    try:
        program = module.export(call, dict.fromkeys(axes, _DYNAMIC))
    except (upstream.UserError, ValueError) as error:
        raise refusal(list(dict.fromkeys(axes.values())), str(error)) from error
    limits = Contract(program).ranges(call, axes)

    def is_valid_at(names: Collection[str]) -> bool:
        """Whether the program is also valid if these lengths are 1, and the others are not."""
        others = {place: name for place, name in axes.items() if name not in names}
        leaves = list(call.leaves)
        for position, axis in axes.keys() - others.keys():
            leaves[position] = leaves[position][(*[slice(None)] * axis, slice(1))]
        short = call._replace(leaves=leaves)
        try:
            single = module.export(short, dict.fromkeys(others, _DYNAMIC))
            ranges = Contract(single).ranges(short, others)
        except Exception:  # Whatever the module raises for one row, as batch norm does in training.
            return False
        sizes: dict[SizeIndex, int | str] = {place: others.get(place, 1) for place in axes}
        is_as_wide = all(limits[name] == found for name, found in ranges.items())
        return is_as_wide and makes_same_calls(program, single, sizes)

    # Export assumes lengths of 2 or more. Admit 1 where it works in every combination.
    allow_one: list[str] = []
    for name in [name for name, (low, _) in limits.items() if low == 2]:
        subsets = (s for n in range(len(allow_one) + 1) for s in combinations(allow_one, n))
        if all(is_valid_at([name, *subset]) for subset in subsets):
            allow_one.append(name)
    limits |= {name: (1, limits[name][1]) for name in allow_one}
    return translate(program, call).stateful, limits
