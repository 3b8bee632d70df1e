"""The PyTensor linkers behind the mode "JAXLINKER" and, after `install`, behind "JAX"."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from pytensor.link.basic import Container
from pytensor.link.jax.linker import JAXLinker
from pytensor.link.utils import map_storage
from pytensor.tensor.random.type import RandomType

from jaxlinker.dispatch.values import is_traced
from jaxlinker.linker.routine import Routine
from jaxlinker.pytensor import rewrites
from jaxlinker.pytensor.dialect import PYTENSOR, PyTensorGraph
from jaxlinker.pytensor.values import is_dense, successor, to_value


class JitFunction:
    """A graph as a function of all its inputs, which PyMC's samplers call or trace."""

    def __init__(self, fgraph: Any) -> None:
        self.routine = Routine(PyTensorGraph(fgraph.inputs, fgraph.outputs), dialect=PYTENSOR)
        self.types = [variable.type for variable in fgraph.inputs]

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        if is_traced(args):
            return self._fun(*args)
        return tuple(self.routine.run(list(map(to_value, self.types, args))))

    def _fun(self, *args: Any) -> tuple[Any, ...]:
        """The function before ``jax.jit``, under the name that nutpie reads it by."""
        if len(args) != len(self.types):
            raise TypeError(f"expected {len(self.types)} arguments, got {len(args)}")
        return tuple(self.routine.trace(list(map(to_value, self.types, args))))


class Machine:
    """What a PyTensor function calls as its ``vm``: it reads input cells and returns outputs."""

    allow_gc = True

    def __init__(self, fgraph: Any, storage_map: dict[Any, Any], returns_jax: bool) -> None:
        self.storage_map = storage_map
        self.jit_fn = JitFunction(fgraph)
        self.routine = self.jit_fn.routine
        self.cells = [storage_map[variable] for variable in fgraph.inputs]
        self.output_types = [variable.type for variable in fgraph.outputs]
        updated = fgraph.update_mapping or {}
        generators = [i for i, v in enumerate(fgraph.inputs) if isinstance(v.type, RandomType)]
        # The input that each output follows on from, where that decides its form.
        self.predecessors = [
            updated.get(i, generators[0] if generators and isinstance(t, RandomType) else None)
            for i, t in enumerate(self.output_types)
        ]
        # Cells keep NumPy values, since functions of other modes read them.
        self.stays_jax = [
            returns_jax and is_dense(t) and i not in updated
            for i, t in enumerate(self.output_types)
        ]

    def __call__(self) -> list[Any]:
        inputs = [cell[0] for cell in self.cells]
        outputs = self.routine.run(list(map(to_value, self.jit_fn.types, inputs)))
        return self._convert(jax.block_until_ready(outputs), inputs)

    def _convert(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        plans = zip(outputs, self.output_types, self.predecessors, self.stays_jax)
        return [
            value if stays else successor(type, value, None if before is None else inputs[before])
            for value, type, before, stays in plans
        ]


class JaxlinkerLinker(JAXLinker):
    """Links through jaxlinker and returns NumPy arrays.

    PyMC tests for `JAXLinker` to avoid forking, and PyTensor to choose how to rewrite inner graphs.
    """

    required_rewrites = rewrites.REQUIRED
    incompatible_rewrites = rewrites.EXCLUDED
    returns_jax = False

    def machine(self, storage_map: dict[Any, Any]) -> Any:
        return Machine(self.fgraph, storage_map, self.returns_jax)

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


class InstalledLinker(JaxlinkerLinker):
    """Links through jaxlinker and returns JAX arrays, as the stock backend does."""

    returns_jax = True
