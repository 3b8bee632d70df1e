"""The slots of one run over a stage."""

from collections.abc import Sequence

import jax

from jaxlinker.graph import Node
from jaxlinker.linker.plan.revise import Revise
from jaxlinker.linker.plan.stages import Stage
from jaxlinker.lowering.masked import Masked
from jaxlinker.lowering.values import Value, as_operand


def origins(values: Sequence[Value]) -> frozenset[Node]:
    """Return the nodes that selected the masked ones among `values`."""
    return frozenset(node for x in values if isinstance(x, Masked) for node in x.origins)


class Values:
    """A slot holds a NumPy or Python value if that is known at compile time, else a JAX array."""

    def __init__(self, stage: Stage, inputs: Sequence[Value]) -> None:
        self.stage = stage
        self._slots = stage.program.constants | dict(zip(stage.inputs, inputs))
        self._on_device: dict[int, Value] = {}

    def read(self, slots: Sequence[int]) -> list[Value]:
        return [self._slots[slot] for slot in slots]

    def on_device(self, slot: int) -> Value:
        """Return a known value as JAX's, which all its readers share."""
        if slot not in self._on_device:
            self._on_device[slot] = as_operand(self._slots[slot])
        return self._on_device[slot]

    def write(self, slots: Sequence[int], values: Sequence[Value]) -> None:
        for slot, value in zip(slots, values):
            cut = slot in self.stage.program.barriers and isinstance(value, jax.core.Tracer)
            self._slots[slot] = jax.lax.optimization_barrier(value) if cut else value

    def drop(self, slots: Sequence[int]) -> None:
        for slot in slots:
            del self._slots[slot]
            self._on_device.pop(slot, None)

    def results(self) -> list[Value]:
        """Return the stage's outputs, which need their true shapes."""
        values = self.read(self.stage.outputs)
        if masked := origins(values):
            raise Revise(unmask=masked)
        return values
