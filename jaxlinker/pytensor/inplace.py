"""Replays the writes of in-place Ops on the caller's arrays, since XLA never writes to those."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from pytensor.graph import Constant, FunctionGraph, Variable
from pytensor.graph.op import StorageMapType
from pytensor.tensor.type import DenseTensorType

from jaxlinker.lowering.fallback import perform
from jaxlinker.lowering.values import Value
from jaxlinker.pytensor.values import from_value


def updated_inputs(fgraph: FunctionGraph) -> dict[int, int]:
    """Map the position of each output that is an update to the position of its input."""
    return cast("dict[int, int]", fgraph.update_mapping or {})  # PyTensor's annotation is wrong.


class InPlaceWrites:
    """The writes of a graph's in-place Ops to its inputs, and the values `needed` to replay them.

    Only a function compiled with ``accept_inplace=True`` has any.
    """

    def __init__(self, fgraph: FunctionGraph) -> None:
        updated = {fgraph.inputs[i] for i in updated_inputs(fgraph).values()}
        # Each is an input, the views that lead from it to what is overwritten, and the new value.
        self.writes: list[tuple[Variable, list[Variable], Variable]] = []
        in_place = any(node.op.destroy_map for node in fgraph.apply_nodes)
        for node in fgraph.toposort() if in_place else ():
            for output, (position, *_) in node.op.destroy_map.items():
                root, views = _view_chain(node.inputs[position])
                new = node.outputs[output]
                dense = all(isinstance(v.type, DenseTensorType) for v in (root, new))
                if dense and root in fgraph.inputs and root not in updated:
                    self.writes.append((root, views, new))
        read = [v for _, views, new in self.writes for v in (new, *_view_arguments(views))]
        self.needed = list(dict.fromkeys(read))

    def replay(self, storage_map: StorageMapType, needed: Sequence[Value]) -> None:
        """Write to the arrays in the inputs' storage cells, given the values of `self.needed`."""
        known = {v: from_value(v.type, x) for v, x in zip(self.needed, needed)}
        for root, views, new in self.writes:
            target = storage_map[root][0]
            for view in views:
                given = known | {_base(view): target}
                inputs = [given[v] if v in given else v.data for v in view.owner.inputs]
                target = perform(view.owner, inputs)[view.owner.outputs.index(view)]
            # An Op whose result has another shape has only used the memory as scratch space.
            if isinstance(target, np.ndarray) and target.shape == known[new].shape:
                target[...] = known[new]


def _base(variable: Variable) -> Variable | None:
    """Return the input whose memory `variable` views or overwrites, if any."""
    if (node := variable.owner) is None:
        return None
    positions = (node.op.view_map | node.op.destroy_map).get(variable.index)
    return node.inputs[positions[0]] if positions else None


def _view_chain(variable: Variable) -> tuple[Variable, list[Variable]]:
    """Return the owner of a variable's memory, and the views that lead from it to the variable."""
    views = []
    while (base := _base(variable)) is not None:
        if variable.index in variable.owner.op.view_map:
            views.append(variable)
        variable = base
    return variable, views[::-1]


def _view_arguments(views: list[Variable]) -> list[Variable]:
    """Return the views' other run-time inputs, such as the bounds of a slice."""
    inputs = (v for view in views for v in view.owner.inputs if v is not _base(view))
    return [v for v in inputs if not isinstance(v, Constant)]
