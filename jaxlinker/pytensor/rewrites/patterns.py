"""Predicates on PyTensor variables, and graph helpers, shared by the rewrites and tunings."""

from collections.abc import Sequence

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.graph import Constant, FunctionGraph, Op, Variable
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.scalar import basic as ps
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.type import TensorType

from jaxlinker.pytensor.values import is_dense

# With fewer rows than this, a tuning adds more kernels than it saves work.
MIN_ROWS = 256
# Scalar Ops that cost about as little as reading their inputs.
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


def op_of(variable: Variable) -> Op | None:
    """Return the Op that made `variable`, or for an Elemwise its scalar Op."""
    op = None if variable.owner is None else variable.owner.op
    return op.scalar_op if isinstance(op, Elemwise) else op


def is_elementwise(variable: Variable) -> bool:
    node = variable.owner
    return node is not None and isinstance(node.op, Elemwise) and len(node.outputs) == 1


def is_costly(variable: Variable) -> bool:
    return is_elementwise(variable) and not isinstance(op_of(variable), CHEAP)


def is_scalar(variable: Variable) -> bool:
    """Whether a tensor has one element, whatever its rank."""
    return isinstance(variable.type, TensorType) and all(variable.type.broadcastable)


def is_long(variable: Variable, rows: int = MIN_ROWS) -> bool:
    """Whether this is a tensor with an axis that is declared to have many rows."""
    shape = getattr(variable.type, "shape", ()) if is_dense(variable.type) else ()
    return any(n is not None and n >= rows for n in shape)


def shuffled(variable: Variable, order: Sequence[int | str]) -> TensorVariable:
    """``variable.dimshuffle(order)``, folded into a constant or an earlier DimShuffle."""
    x = pt.as_tensor(variable)
    if isinstance(earlier := op_of(x), DimShuffle):
        source = x.owner.inputs[0]
        # A DimShuffle that drops an axis of unknown length must stay, to check that length.
        if all(source.type.broadcastable[axis] for axis in earlier.drop):
            x = source
            order = [axis if isinstance(axis, str) else earlier.new_order[axis] for axis in order]
    if list(order) == list(range(x.type.ndim)):
        return x
    if isinstance(x, Constant):
        kept = [axis for axis in order if not isinstance(axis, str)]
        moved = np.moveaxis(x.data, kept, range(len(kept)))
        return constant(moved.reshape([1 if i == "x" else x.data.shape[i] for i in order]))
    return x.dimshuffle(*order)


def constant(data: ArrayLike) -> pt.TensorConstant:
    array = np.array(data, order="C")
    return pt.TensorConstant(pt.TensorType(array.dtype.name, array.shape), array)


def replace(fgraph: FunctionGraph, old: Variable, new: Variable) -> None:
    if old in fgraph.clients and new is not old:
        fgraph.replace(old, copy_stack_trace(old, new), reason="jaxlinker_tuning")
