"""Taking diagonals of the last two axes only.

PyTensor moves a diagonal through elementwise work by indexing, which puts the diagonal's axis in
the wrong place unless it comes from the last two.
"""

from typing import Any

from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, dfs_rewriter, node_rewriter
from pytensor.tensor.basic import ExtractDiag, diagonal, moveaxis


@node_rewriter([ExtractDiag])
def diagonal_of_last_axes(fgraph: FunctionGraph, node: Apply) -> Any:
    (x,), axes = node.inputs, (node.op.axis1, node.op.axis2)
    if axes == (x.ndim - 2, x.ndim - 1):
        return None
    result = diagonal(moveaxis(x, axes, (-2, -1)), node.op.offset, -2, -1)
    return [copy_stack_trace(node.outputs[0], result)]


optdb.register(
    "jaxlinker_diagonals", dfs_rewriter(diagonal_of_last_axes), "jaxlinker", position=0.02
)
