"""The Op with which `rewrites.widths` returns a result that is wider than it is declared."""

from collections.abc import Sequence
from typing import Any

from pytensor.graph import Apply, FunctionGraph, Op, Variable
from pytensor.graph.op import OutputStorageType

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import Known
from jaxlinker.pickles import Portable


class Wider(Portable, Op):
    """The identity, declared with a narrower dtype. No two are equal, so none is merged."""

    def make_node(self, x: Variable, declared: str) -> Apply:  # type: ignore[override]
        return Apply(self, [x], [x.type.clone(dtype=declared)()])

    def infer_shape(self, node: Apply, shapes: Any) -> Any:
        return shapes

    def do_constant_folding(self, fgraph: FunctionGraph, node: Apply) -> bool:
        return False

    def perform(self, node: Apply, inputs: Sequence[Known], outputs: OutputStorageType) -> None:
        outputs[0][0] = inputs[0].copy()


@jax_funcify.register(Wider)
def lower_wider(op: Wider) -> Lowering:
    return Lowering(lambda x: x)
