"""The PyTensor linkers behind the mode "JAXLINKER" and, after `install`, behind "JAX"."""

from __future__ import annotations

from typing import Any

import numpy as np
from pytensor.compile import SharedVariable
from pytensor.graph import FunctionGraph
from pytensor.link.basic import Container
from pytensor.link.jax.linker import JAXLinker
from pytensor.link.utils import map_storage
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.type import DenseTensorType

from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.lowering.values import cast, is_traced
from jaxlinker.pickles import Portable
from jaxlinker.pytensor import rewrites
from jaxlinker.pytensor.cache.linked import linked
from jaxlinker.pytensor.dialect import PYTENSOR, PyTensorGraph
from jaxlinker.pytensor.inplace import Overwrites
from jaxlinker.pytensor.resident import Resident
from jaxlinker.pytensor.sampling import watch
from jaxlinker.pytensor.values import from_update, is_dense, to_value


class JitFunction:
    """A graph as a function of all its inputs, which PyMC's samplers call or trace."""

    def __init__(self, fgraph: FunctionGraph, pad: bool = True) -> None:
        self.stateful = linked(fgraph, pad)
        self.types = [variable.type for variable in fgraph.inputs]

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        if is_traced(args):
            return self._fun(*args)
        return tuple(self.stateful.run(list(map(to_value, self.types, args))))

    def _fun(self, *args: Any) -> tuple[Any, ...]:
        """The function before ``jax.jit``, under the name that nutpie reads it by."""
        if len(args) != len(self.types):
            raise TypeError(f"expected {len(self.types)} arguments, got {len(args)}")
        values = [
            cast(to_value(kind, x), kind.dtype) if is_dense(kind) else to_value(kind, x)
            for kind, x in zip(self.types, args)
        ]
        return tuple(watch.trace(self.stateful, values))


class Machine:
    """What a PyTensor function calls as its ``vm``: it reads input cells and returns outputs."""

    allow_gc = True

    def __init__(
        self,
        fgraph: FunctionGraph,
        storage_map: dict[Any, Any],
        returns_jax: bool,
        pad: bool = True,
    ) -> None:
        self.storage_map = storage_map
        self.jit_fn = JitFunction(fgraph, pad)
        self.stateful = self.jit_fn.stateful
        self.overwrites = Overwrites(fgraph)
        if self.overwrites.needed:
            graph = PyTensorGraph(fgraph.inputs, [*fgraph.outputs, *self.overwrites.needed])
            self.stateful = StatefulGraph(graph, dialect=PYTENSOR, pad=pad)
        updated = fgraph.update_mapping or {}
        generators = [i for i, v in enumerate(fgraph.inputs) if isinstance(v.type, RandomType)]
        self.cells = [storage_map[variable] for variable in fgraph.inputs]
        # Each cell, the dtype of an array that can go as it is, and how to read anything else.
        self.readers = [
            _reader(variable, cell, i in updated.values())
            for i, (variable, cell) in enumerate(zip(fgraph.inputs, self.cells))
        ]
        self.to_numpy = not returns_jax
        # The outputs to convert, each with the input that it follows on from, if any. Cells keep
        # NumPy values, since functions of other modes read them.
        self.conversions = [
            (
                i,
                t,
                updated.get(i, generators[0] if generators and isinstance(t, RandomType) else None),
            )
            for i, t in enumerate(variable.type for variable in fgraph.outputs)
            if not (
                is_dense(t) and i not in updated if returns_jax else isinstance(t, DenseTensorType)
            )
        ]

    def __call__(self) -> list[Any]:
        values = [
            cell[0] if type(cell[0]) is np.ndarray and cell[0].dtype is dtype else read()
            for cell, dtype, read in self.readers
        ]
        outputs = self.stateful.run(values, self.to_numpy)
        if needed := self.overwrites.needed:
            self.overwrites.repeat(self.storage_map, outputs[-len(needed) :])
            del outputs[-len(needed) :]
        for i, kind, before in self.conversions:
            previous = None if before is None else self.cells[before][0]
            outputs[i] = from_update(kind, outputs[i], previous)
        return outputs


def _reader(variable: Any, cell: list[Any], is_updated: bool) -> tuple[list[Any], Any, Any]:
    kind = variable.type
    if not isinstance(kind, DenseTensorType):
        return cell, None, lambda: to_value(kind, cell[0])
    if isinstance(variable, SharedVariable) and kind.ndim and not is_updated:
        return cell, None, Resident(cell).read
    return cell, np.dtype(kind.dtype), lambda: to_value(kind, cell[0])


class JaxlinkerLinker(Portable, JAXLinker):
    """Links through jaxlinker and returns NumPy arrays.

    PyMC tests for `JAXLinker` to avoid forking, and PyTensor to choose how to rewrite inner graphs.
    """

    required_rewrites = rewrites.REQUIRED
    incompatible_rewrites = rewrites.EXCLUDED
    returns_jax = False
    pad = True

    def machine(self, storage_map: dict[Any, Any]) -> Any:
        return Machine(self.fgraph, storage_map, self.returns_jax, self.pad)

    def make_all(
        self, input_storage: Any = None, output_storage: Any = None, storage_map: Any = None
    ) -> tuple[Any, ...]:
        fgraph = self.fgraph
        nodes = self.schedule(fgraph)
        inputs, outputs, storage_map = map_storage(
            fgraph, nodes, input_storage, output_storage, storage_map
        )
        machine = self.machine(storage_map)
        return (
            machine,
            [Container(v, cell) for v, cell in zip(fgraph.inputs, inputs)],
            [Container(v, cell, readonly=True) for v, cell in zip(fgraph.outputs, outputs)],
            [machine],
            nodes[-1:],
        )


class UnpaddedLinker(JaxlinkerLinker):
    """Compiles for each size. It is a class, since PyTensor copies a linker by calling that."""

    pad = False


class InstalledLinker(JaxlinkerLinker):
    """Links through jaxlinker and returns JAX arrays, as the stock backend does."""

    returns_jax = True
