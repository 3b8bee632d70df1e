"""A routine that raises PyTorch's errors, and reads its weights as they are stored."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from jaxlinker import ops
from jaxlinker.errors import TracedValueError
from jaxlinker.graph import Graph
from jaxlinker.linker.routine import Routine


@contextmanager
def _as_in_pytorch() -> Iterator[None]:
    """Where a node raises ValueError or TypeError, as NumPy would, PyTorch has RuntimeError."""
    try:
        yield
    except (TypeError, ValueError) as error:
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        if isinstance(error, TracedValueError) or "  in node " not in text:
            raise
        raise RuntimeError(text).with_traceback(error.__traceback__) from None


class TorchRoutine(Routine):
    """Its cells are slots. The input for one with an order is a transpose of the stored form."""

    cells: dict[str, Any]

    def run(self, *args: Any, **kwargs: Any) -> list[Any]:
        with _as_in_pytorch():
            return super().run(*args, **kwargs)

    def trace(self, *args: Any, **kwargs: Any) -> list[Any]:
        with _as_in_pytorch():
            return super().trace(*args, **kwargs)

    def call(self, arguments: Sequence[Any]) -> list[Any]:
        if self._on_stored is None:
            return super().call(arguments)
        with _as_in_pytorch():
            return self._on_stored.call(arguments)

    @cached_property
    def _on_stored(self) -> Routine | None:
        if all(slot.order is None for slot in self.cells.values()):
            return None
        inputs = [v if v.owner is None else v.owner.inputs[0] for v in self.graph.inputs]
        outputs = list(self.graph.outputs)
        for position, name in enumerate(self.writes, self.n_outputs):
            if (order := self.cells[name].order) is not None:
                outputs[position] = ops.transpose(outputs[position], order)
        cells = {name: slot.stored for name, slot in self.cells.items()}
        options = self.lowerer.dialect, self.lowerer.checks
        return Routine(Graph(inputs, outputs), cells, self.writes, *options)
