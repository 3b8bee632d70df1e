"""Inlines OpFromGraph, so that the linker can fold constants and cut stages inside it."""

from collections.abc import Sequence

from pytensor.compile import optdb
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor.type import discrete_dtypes

from jaxlinker.pytensor import lookup
from jaxlinker.pytensor.dispatch.control import has_own_gradient, lower_op_from_graph
from jaxlinker.pytensor.dispatch.wider import Wider
from jaxlinker.pytensor.rewrites.patterns import op_of


@node_rewriter([OpFromGraph])
def inline_op_from_graph(
    fgraph: FunctionGraph, node: Apply
) -> Sequence[Variable] | dict[Variable, Variable] | None:
    if lookup.find(type(node.op)) is not lower_op_from_graph:
        return None
    if not has_own_gradient(node.op):
        return inline_ofg_node(node)
    # The node must stay, for its gradient. Inline only the integer outputs that are wider than
    # declared (see `widths`), which the node would truncate.
    wider = [
        i
        for i, y in enumerate(node.op.fgraph.outputs)
        if isinstance(op_of(y), Wider) and y.type.dtype in discrete_dtypes
    ]
    inlined = inline_ofg_node(node) if wider else []
    return {node.outputs[i]: inlined[i] for i in wider} or None


# Just after PyTensor has rewritten the inner graphs.
optdb.register("jaxlinker_inline", dfs_rewriter(inline_op_from_graph), "jaxlinker", position=49.7)
