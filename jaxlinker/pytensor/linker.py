"""The PyTensor linkers behind the mode "JAXLINKER" and, after `install`, behind "JAX"."""

from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import FunctionGraph, Type, Variable
from pytensor.graph.op import StorageCellType, StorageMapType
from pytensor.link.basic import Container
from pytensor.link.jax.linker import JAXLinker
from pytensor.link.utils import map_storage
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType

from jaxlinker.linker.run.shortcut import Reader, Shortcut, read_all
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.lowering.values import Value, cast, is_traced
from jaxlinker.pickles import Portable
from jaxlinker.pytensor import rewrites
from jaxlinker.pytensor.cache.linked import linked
from jaxlinker.pytensor.dialect import PYTENSOR, PyTensorGraph
from jaxlinker.pytensor.inplace import InPlaceWrites, updated_inputs
from jaxlinker.pytensor.resident import Resident
from jaxlinker.pytensor.values import from_update, is_dense, to_value


class JitFunction:
    """A graph as a function of all its inputs, which PyMC's samplers call or trace."""

    def __init__(self, fgraph: FunctionGraph, pad: bool = True) -> None:
        self.stateful = linked(fgraph, pad)
        self.types = [variable.type for variable in fgraph.inputs]

    def __call__(self, *args: Value) -> tuple[Value, ...]:
        if is_traced(args):
            return self._fun(*args)
        return tuple(self.stateful.run(list(map(to_value, self.types, args))))

    def _fun(self, *args: Value) -> tuple[Value, ...]:
        """The function without ``jax.jit``. nutpie reads it under this private name."""
        if len(args) != len(self.types):
            raise TypeError(f"expected {len(self.types)} arguments, got {len(args)}")
        values = [
            cast(to_value(kind, x), kind.dtype) if is_dense(kind) else to_value(kind, x)
            for kind, x in zip(self.types, args)
        ]
        return tuple(self.stateful.trace(values))


class VM:
    """The ``vm`` of a PyTensor function: reads the input storage cells and returns the outputs."""

    allow_gc = True

    def __init__(
        self, fgraph: FunctionGraph, storage_map: StorageMapType, returns_jax: bool, pad: bool
    ) -> None:
        self.storage_map = storage_map
        self.jit_fn = JitFunction(fgraph, pad)
        self.stateful = self.jit_fn.stateful
        self.in_place = InPlaceWrites(fgraph)
        if self.in_place.needed:
            graph = PyTensorGraph(fgraph.inputs, [*fgraph.outputs, *self.in_place.needed])
            self.stateful = StatefulGraph(graph, dialect=PYTENSOR, pad=pad)
        updated = updated_inputs(fgraph)
        self.cells = [storage_map[variable] for variable in fgraph.inputs]
        self.readers = [
            _reader(variable, cell, i in updated.values())
            for i, (variable, cell) in enumerate(zip(fgraph.inputs, self.cells))
        ]
        self.shortcut = None if returns_jax else Shortcut(self.stateful, self.readers)
        # For each output to convert: its position, its Type, and the input that it replaces.
        self.conversions: list[tuple[int, Type, int | None]] = []
        generators = (i for i, v in enumerate(fgraph.inputs) if isinstance(v.type, RandomType))
        first_generator = next(generators, None)
        for i, kind in enumerate(variable.type for variable in fgraph.outputs):
            if returns_jax:  # Updates still become NumPy values, since other modes read the cells.
                is_ready = is_dense(kind) and i not in updated
            else:
                is_ready = isinstance(kind, DenseTensorType)
            if not is_ready:
                default = first_generator if isinstance(kind, RandomType) else None
                self.conversions.append((i, kind, updated.get(i, default)))

    def __call__(self) -> list[Value]:
        if self.shortcut is None:
            outputs = self.stateful.run(read_all(self.readers))
        else:
            outputs = self.shortcut.run()
        if needed := self.in_place.needed:
            self.in_place.replay(self.storage_map, outputs[-len(needed) :])
            del outputs[-len(needed) :]
        for i, kind, before in self.conversions:
            previous = None if before is None else self.cells[before][0]
            outputs[i] = from_update(kind, outputs[i], previous)
        return outputs


def _reader(variable: Variable, cell: StorageCellType, is_updated: bool) -> Reader:
    """Return an input's cell, the dtype of arrays that pass unconverted, and how to read others."""
    kind = variable.type
    if not isinstance(kind, DenseTensorType):
        return cell, None, lambda: to_value(kind, cell[0])
    if isinstance(variable, SharedVariable) and kind.ndim and not is_updated:
        return cell, None, Resident(cell).read
    return cell, np.dtype(kind.dtype), lambda: to_value(kind, cell[0])


class JaxlinkerLinker(Portable, JAXLinker):
    """Links through jaxlinker and returns NumPy arrays.

    It is a `JAXLinker` so that PyMC avoids forking, and PyTensor rewrites inner graphs as for JAX.
    """

    fgraph: FunctionGraph
    required_rewrites = rewrites.REQUIRED  # type: ignore[assignment]
    incompatible_rewrites = rewrites.EXCLUDED  # type: ignore[assignment]
    returns_jax = False
    pad = True

    def make_vm(self, storage_map: StorageMapType) -> object:
        return VM(self.fgraph, storage_map, self.returns_jax, self.pad)

    def make_all(
        self, input_storage: Any = None, output_storage: Any = None, storage_map: Any = None
    ) -> tuple[Any, ...]:
        fgraph = self.fgraph
        nodes = self.schedule(fgraph)
        inputs, outputs, storage_map = map_storage(
            fgraph, nodes, input_storage, output_storage, storage_map
        )
        vm = self.make_vm(storage_map)
        arguments = [Container(v, cell) for v, cell in zip(fgraph.inputs, inputs)]
        results = [Container(v, cell, readonly=True) for v, cell in zip(fgraph.outputs, outputs)]
        return vm, arguments, results, [vm], nodes[-1:]


class UnpaddedLinker(JaxlinkerLinker):
    """Compiles for each size. A subclass, since PyTensor copies a linker by calling its class."""

    pad = False


class InstalledLinker(JaxlinkerLinker):
    """Links through jaxlinker and returns JAX arrays, as the stock backend does."""

    returns_jax = True
