"""The private names in pickles of release aa23ab2, which came before `pickles`.

Pickle looks a name up in ``sys.modules``, so each module that is gone has a stand-in there. The
other names in those pickles must stay where they are, which tests/released checks.
"""

from __future__ import annotations

import sys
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
    "torch.program": {"Linked": "torch: translated program"},
    "torch.routine": {"TorchRoutine": "torch: graph with slots"},
    "torch.sources": {"Blueprint": "torch: Blueprint"},
    "torch.state": {"Slot": "torch: Slot", "State": "torch: State"},
    "torch.trees": {"Structure": "torch: Structure"},
    "torch.tuning": {"_DenseConvolutions": "torch: layers", "_Layers": "torch: layers"},
    "torch.types": {"Number": "torch: Number"},
}
_FIELDS = {"routine": "stateful", "_routine": "_stateful"}


def with_current_fields(state: dict[str, Any]) -> dict[str, Any]:
    """Return the pickled attributes of an object under today's names."""
    return {_FIELDS.get(name, name): value for name, value in state.items()}


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        label = MOVED[self.__name__.removeprefix("jaxlinker.")].get(name)
        if label is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return labelled(label)


sys.modules.update({f"jaxlinker.{name}": _StandIn(f"jaxlinker.{name}") for name in MOVED})
