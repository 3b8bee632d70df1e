"""What it takes to open the pickles of earlier releases, samples of which are in tests/released.

Release aa23ab2 came before `pickles`, so it names private modules. Pickle looks those up in
``sys.modules``, where each that is gone has a stand-in. Its other names must stay where they are.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from jaxlinker.pickles import labelled

# For each module, its classes and their labels.
MOVED = {
    "linker.dialect": {"Dialect": "native dialect"},
    "linker.export.load": {"LoadedFunction": "loaded function", "Stored": "Stored"},
    "linker.history": {"History": "History"},
    "linker.routine": {"Routine": "graph with state"},
    "ops.matrices": {"MatrixFunction": "MatrixFunction"},
    "ops.pointwise": {"Pointwise": "Pointwise"},
    "pytensor.rewrites.exponentials": {
        "Logistics": "pytensor: Logistics",
        "WeightedLogSumExp": "pytensor: WeightedLogSumExp",
    },
    "torch.arguments": {"Layout": "torch: Layout", "Reader": "torch: Reader"},
    "torch.contract": {"Contract": "torch: Contract"},
    "torch.function": {
        "ModuleFunction": "torch: ModuleFunction",
        "ProgramFunction": "torch: ProgramFunction",
        "_Wrapper": "torch: module of a function",
    },
    "torch.program": {"Linked": "torch: translated program"},
    "torch.routine": {"TorchRoutine": "torch: graph with slots"},
    "torch.sources": {"Blueprint": "torch: Blueprint"},
    "torch.state": {"Slot": "torch: Slot", "State": "torch: State"},
    "torch.trees": {"Structure": "torch: Structure"},
    "torch.tuning": {"_DenseConvolutions": "torch: layers", "_Layers": "torch: layers"},
    "torch.types": {"Number": "torch: Number"},
}
_FIELDS = {"routine": "stateful", "_routine": "_stateful"}


def with_current_fields(state: Mapping[str, object]) -> dict[str, object]:
    """Return the pickled attributes of an object under today's names."""
    return {_FIELDS.get(name, name): value for name, value in state.items()}


def module_function(state: Mapping[str, object]) -> dict[str, Any]:
    """Release aa23ab2 had no option but `checks`, and 45498a8 no versions of a module."""
    options = labelled("torch: Settings")(state.get("_checks", True))
    return {"_options": options, "_version": 0, **state}


def module_copy(state: Mapping[str, object]) -> dict[str, object]:
    return {"_unkept": set(), "_parts": {}, **state}


def translated_program(state: Mapping[str, object]) -> dict[str, object]:
    notes = labelled("torch: notes of an export")()
    added = {"lengths": [], "variants": {}, "written": [], "notes": notes, "audits": {}}
    return added | with_current_fields(state)


def export_group(state: dict[str, Any]) -> dict[str, object]:
    """Release 45498a8 held the first sizes and the set of those that had varied."""
    if "_accepted" not in state:
        first, varied = state.pop("_first"), state.pop("_varying")
        state["_accepted"] = [first, first | {index: first[index] + 1 for index in varied}]
    return state


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> object:
        label = MOVED[self.__name__.removeprefix("jaxlinker.")].get(name)
        if label is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return labelled(label)


sys.modules.update({f"jaxlinker.{name}": _StandIn(f"jaxlinker.{name}") for name in MOVED})
