"""Keeping the shape of a sparse matrix apart from its entries."""

from typing import Any

from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.sparse.basic import CSMProperties
from pytensor.tensor.shape import Shape


@node_rewriter([CSMProperties])
def read_shape_alone(fgraph: FunctionGraph, node: Apply) -> Any:
    """A shape is needed at compile time, and with it would be all that its node reads."""
    shape = node.outputs[3]
    if not fgraph.clients[shape]:
        return None
    return {shape: Shape()(node.inputs[0]).astype(shape.dtype)}


optdb.register("jaxlinker_sparse_shape", dfs_rewriter(read_shape_alone), "jaxlinker", position=49.8)
