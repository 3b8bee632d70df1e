"""A `StatefulGraph` that raises PyTorch's errors, and reads weights in their stored layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import numpy as np
import torch

from jaxlinker import ops
from jaxlinker.errors import TracedValueError, is_located
from jaxlinker.graph import Graph
from jaxlinker.linker.compile.signature import Signature
from jaxlinker.linker.run.entries import checked_entry
from jaxlinker.linker.run.history import History
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.lowering.scope import Scope
from jaxlinker.lowering.values import Array
from jaxlinker.pickles import Portable
from jaxlinker.torch.run.state import Slot
from jaxlinker.torch.run.tensors import own
from jaxlinker.torch.translate.effects import InvalidValue


@dataclass(frozen=True)
class Settings(Portable):
    """The keywords of `compile`, which are also the options of the backend."""

    checks: bool = True
    fallback: bool = True
    pad: bool = True


@contextmanager
def _as_in_pytorch() -> Iterator[None]:
    """Where a node raises ValueError or TypeError, as NumPy would, PyTorch has RuntimeError."""
    try:
        yield
    except (TypeError, ValueError) as error:
        if isinstance(error, TracedValueError | InvalidValue) or not is_located(error):
            raise
        text = "\n".join([str(error), *getattr(error, "__notes__", ())])
        raise RuntimeError(text).with_traceback(error.__traceback__) from None


class TorchGraph(StatefulGraph):
    """Its cells are `Slot`s. The input for one with an `order` transposes the stored array."""

    pickled_as = "graph with slots"
    label: str | None = None
    cells: dict[str, Slot]  # type: ignore[assignment]  # A dict is invariant.

    def run(
        self, values: Sequence[Array], to_numpy: bool = False, key: Signature | None = None
    ) -> list[jax.Array]:
        with _as_in_pytorch():
            return super().run(values, to_numpy, key)

    def trace(self, values: Sequence[Array], scope: Scope | None = None) -> list[jax.Array]:
        # JAX may keep these beyond the call, and their memory may be a tensor's.
        values = [x.copy() if isinstance(x, np.ndarray) else x for x in values]
        with _as_in_pytorch():
            return super().trace(values, scope)

    def _entry(self, name: str, value: torch.Tensor | Array, variable: object) -> Array:
        value = own(value) if isinstance(value, torch.Tensor) else value
        return checked_entry(name, value, self.cells[name].type, widened_from=64)

    def call(self, arguments: Sequence[Array]) -> list[jax.Array]:
        if self._on_stored is None:
            return super().call(arguments)
        with _as_in_pytorch():
            return self._on_stored.call(arguments)

    def label_as(self, label: str) -> None:
        """Name this graph for the disk cache. Only equal graphs may share a label."""
        self.label = label
        (self._on_stored or self).linked.label_as(label)

    @property
    def calls(self) -> History:
        """The compilations that `call` has made."""
        return (self._on_stored or self).history

    @cached_property
    def _on_stored(self) -> StatefulGraph | None:
        """The same graph on the stored arrays, which saves a direct call the transposes."""
        if all(slot.order is None for slot in self.cells.values()):
            return None
        inputs = [v if v.owner is None else v.owner.inputs[0] for v in self.graph.inputs]
        outputs: list[Any] = list(self.graph.outputs)
        for position, name in enumerate(self.writes, self.n_outputs):
            if (order := self.cells[name].order) is not None:
                outputs[position] = ops.transpose(outputs[position], order)
        cells = {name: slot.stored for name, slot in self.cells.items()}
        options = self.options.dialect, self.options.checks, True, self.options.pad
        return StatefulGraph(Graph(inputs, outputs), cells, self.writes, *options)
