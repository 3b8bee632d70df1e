"""Gives variables the dtypes that their values really have in PyTensor's Python mode.

A few Ops return a wider dtype than they declare: `cumsum` of booleans returns integers. Most of
their clients keep the wider dtype, until an Elemwise or a reduction casts to its declared one.
"""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import DTypeLike
from pytensor import sparse
from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph, Op, Variable
from pytensor.graph.fg import Output
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.sparse.math import SamplingDot, SpSum
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.linalg.inverse import TensorInv
from pytensor.tensor.linalg.solvers.lstsq import TensorSolve

from jaxlinker.pytensor.dispatch.wider import Wider
from jaxlinker.pytensor.rewrites.inner import is_loop_body
from jaxlinker.pytensor.rewrites.patterns import op_of

_SOURCES = CumOp, SpSum, SamplingDot, TensorInv, TensorSolve, Wider


def _astype(x: Any, dtype: DTypeLike) -> Variable:
    name = np.dtype(dtype).name
    if x.type.dtype == name:
        return x
    return sparse.cast(x, name) if isinstance(x.type, sparse.SparseTensorType) else x.astype(name)


def _operands(op: Op, inputs: list[Variable]) -> list[Variable]:
    """Cast an Op's inputs so that the dtype it declares is the one that it returns."""
    if isinstance(op, CumOp | SpSum):
        (x,) = inputs
        return [_astype(x, np.zeros(0, x.type.dtype).sum().dtype)]
    if isinstance(op, SamplingDot):
        return [*inputs[:2], _astype(inputs[2], np.result_type(*(x.type.dtype for x in inputs)))]
    if isinstance(op, TensorInv | TensorSolve):
        return [x if x.type.numpy_dtype.kind in "fc" else _astype(x, "float64") for x in inputs]
    return inputs


def _narrowed(wide: Variable, dtype: str) -> Any:
    """Cast a value back to its declared dtype, with a run-time check that integers fit."""
    narrow = _astype(wide, dtype)
    if np.dtype(dtype).kind not in "biu":
        return narrow
    is_sparse = isinstance(wide.type, sparse.SparseTensorType)
    values = sparse.csm_data(wide) if is_sparse else pt.as_tensor(wide)
    message = f"a result is declared {dtype} and does not fit: cast its inputs to {wide.type.dtype}"
    return CheckAndRaise(OverflowError, message)(narrow, pt.eq(values.astype(dtype), values).all())


def _remade(node: Apply, inputs: list[Variable]) -> list[Variable] | None:
    """Return the outputs of the node rebuilt on `inputs`, or None if its Op refuses them."""
    if isinstance(node.op, HasInnerGraph):
        return None
    try:
        outputs = node.op.make_node(*inputs).outputs
    except (TypeError, ValueError, AssertionError, NotImplementedError):
        return None
    ranks = [[getattr(y.type, "ndim", None) for y in ys] for ys in (outputs, node.outputs)]
    if ranks[0] != ranks[1]:
        return None
    if isinstance(node.op, Elemwise | CAReduce):
        return [_astype(new, old.type.dtype) for new, old in zip(outputs, node.outputs)]
    return outputs


def _replace(fgraph: FunctionGraph, old: Variable, new: Variable) -> None:
    """Replace `old` by `new`. If `new` is wider, a `Wider` node gives it the old Type."""
    if getattr(old.type, "dtype", None) != getattr(new.type, "dtype", None):
        new = Wider().make_node(new, old.type.dtype).outputs[0]
    fgraph.replace(old, copy_stack_trace(old, new), reason="jaxlinker_widths")


def _unwrapped(x: Variable) -> Variable:
    return x.owner.inputs[0] if isinstance(op_of(x), Wider) else x


def widen(fgraph: FunctionGraph) -> None:
    """Rebuild the nodes that wide values reach. A `Wider` node remains only at an output."""
    if not any(isinstance(node.op, _SOURCES) for node in fgraph.apply_nodes):
        return
    for node in fgraph.toposort():
        inputs = _operands(node.op, [*map(_unwrapped, node.inputs)])
        if node in fgraph.apply_nodes and inputs != node.inputs:
            for old, new in zip(node.outputs, _remade(node, inputs) or ()):
                _replace(fgraph, old, new)
    for node in [node for node in fgraph.toposort() if isinstance(node.op, Wider)]:
        [wide] = node.inputs
        dtype = node.outputs[0].type.dtype
        for client, position in list(fgraph.clients[node.outputs[0]]):
            if not isinstance(client.op, Output) or client.op.idx in (fgraph.update_mapping or {}):
                new = _narrowed(wide, dtype)
            elif is_loop_body(fgraph):  # A Scan stores its results in the declared dtype.
                new = _astype(wide, dtype)
            else:
                new = Wider().make_node(wide, dtype).outputs[0]
            fgraph.change_node_input(client, position, new, reason="jaxlinker_widths")


# Before any rewrite trusts a dtype, and again for the nodes that xtensors and inlining bring.
for _name, _position in {"given": 0.01, "lowered": 0.095, "inlined": 49.705}.items():
    _rewrite = graph_rewriter(widen)
    optdb.register(f"jaxlinker_{_name}_widths", _rewrite, "jaxlinker", position=_position)
