"""What the tunings ask about a variable, and how they replace one."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.scalar import basic as ps
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.type import TensorType

from jaxlinker.pytensor.values import is_dense

# With fewer rows than this, a tuning adds more kernels than it saves work.
MIN_ROWS = 256
# What costs about as little as reading its inputs.
CHEAP = (
    ps.Add,
    ps.Sub,
    ps.Mul,
    ps.TrueDiv,
    ps.Reciprocal,
    ps.Neg,
    ps.Sqr,
    ps.Sqrt,
    ps.Abs,
    ps.Maximum,
    ps.Minimum,
    ps.Switch,
    ps.Cast,
    ps.Second,
    ps.LogicalComparison,
    ps.FixedLogicalComparison,
    ps.BinaryBitOp,
    ps.UnaryBitOp,
)


def op_of(variable: Any) -> Any:
    """Return the Op that made `variable`, or for an Elemwise its scalar Op."""
    op = variable.owner and variable.owner.op
    return op.scalar_op if isinstance(op, Elemwise) else op


def is_elementwise(variable: Any) -> bool:
    node = variable.owner
    return node is not None and isinstance(node.op, Elemwise) and len(node.outputs) == 1


def is_costly(variable: Any) -> bool:
    return is_elementwise(variable) and not isinstance(op_of(variable), CHEAP)


def is_scalar(variable: Any) -> bool:
    """Whether a tensor has one element, whatever its rank."""
    return isinstance(variable.type, TensorType) and all(variable.type.broadcastable)


def is_long(variable: Any, rows: int = MIN_ROWS) -> bool:
    """Whether this is a tensor with an axis that is declared to have many rows."""
    shape = getattr(variable.type, "shape", ()) if is_dense(variable.type) else ()
    return any(n is not None and n >= rows for n in shape)


def shuffled(variable: Any, order: Sequence[Any]) -> Any:
    """``variable.dimshuffle(order)``, folded into a constant or an earlier shuffle."""
    if isinstance(op_of(variable), DimShuffle):
        earlier, source = variable.owner.op.new_order, variable.owner.inputs[0]
        # One that drops an axis of unknown length also checks it.
        if all(source.type.broadcastable[axis] for axis in variable.owner.op.drop):
            variable, order = source, ["x" if axis == "x" else earlier[axis] for axis in order]
    if list(order) == list(range(variable.type.ndim)):
        return variable
    if isinstance(variable, Constant):
        kept = [axis for axis in order if axis != "x"]
        moved = np.moveaxis(variable.data, kept, range(len(kept)))
        return constant(moved.reshape([1 if i == "x" else variable.data.shape[i] for i in order]))
    return variable.dimshuffle(*order)


def constant(data: Any) -> Any:
    data = np.array(data, order="C")
    return pt.TensorConstant(pt.TensorType(data.dtype.name, data.shape), data)


def replace(fgraph: FunctionGraph, old: Any, new: Any) -> None:
    if old in fgraph.clients and new is not old:
        fgraph.replace(old, copy_stack_trace(old, new), reason="jaxlinker_tuning")
