"""Taking slow steps off the chain that each turn of a loop waits for."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.scalar import basic as ps
from pytensor.scan.op import Scan

from jaxlinker.pytensor.dispatch.scan import is_arithmetic
from jaxlinker.pytensor.rewrites.patterns import is_elementwise, op_of, replace


def _is(variable: Any, scalar_op: type) -> bool:
    return is_elementwise(variable) and isinstance(op_of(variable), scalar_op)


def _carries_a_root(node: Apply) -> bool:
    """Whether a Scan's one output is a scalar's whole trace, which a step squares and roots."""
    op, n_steps = node.op, node.inputs[0]
    if op.info.as_while or len(node.outputs) != 1 or op.info.n_sit_sot != 1:
        return False
    (buffer,), (before,) = op.outer_sitsot(node.inputs), op.inner_sitsot(op.fgraph.inputs)
    (after,), users = op.fgraph.outputs, op.fgraph.clients[before]
    return (
        isinstance(n_steps, Constant)
        and n_steps.data > 0
        and buffer.type.shape == (n_steps.data + 1,)
        and _is(after, ps.Sqrt)
        and after.owner.inputs[0].type.dtype == buffer.type.dtype == "float64"
        and all(user.outputs and _is(user.outputs[0], ps.Sqr) for user, _ in users)
        and is_arithmetic(n for n in op.fgraph.apply_nodes if n is not after.owner)
        and len(users) > 0
    )


# After PyTensor has rewritten the inner graph.
def carry_squares(fgraph: FunctionGraph) -> None:
    """Carry a variance in the place of a standard deviation, and take the roots afterwards."""
    for node in fgraph.toposort():
        if not (isinstance(node.op, Scan) and _carries_a_root(node)):
            continue
        op, inner = node.op, node.op.fgraph.unfreeze()
        (buffer,), (before,) = op.outer_sitsot(node.inputs), op.inner_sitsot(inner.inputs)
        inner.replace_all([(user.outputs[0], before) for user, _ in inner.clients[before]])
        inner.replace(inner.outputs[0], inner.outputs[0].owner.inputs[0])
        inputs = list(node.inputs)
        inputs[1 + op.info.n_seqs] = pt.sqr(buffer)
        squares = op.clone_with_inner_graph(inner)(*inputs)[1:]
        # The root of a negative number would have spoilt all later steps.
        steps = np.arange(node.inputs[0].data, dtype="float64")
        spoilt = steps > pt.switch(squares < 0, steps, np.inf).min()
        roots = pt.sqrt(pt.switch(spoilt, np.float64("nan"), squares))
        replace(fgraph, node.outputs[0], pt.concatenate([buffer[:1], roots]))
