"""Reads the shape of a sparse matrix without depending on its entries."""

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.sparse.basic import CSMProperties
from pytensor.tensor.shape import Shape


@node_rewriter([CSMProperties])
def read_shape_alone(fgraph: FunctionGraph, node: Apply) -> dict[Variable, Variable] | None:
    """Shapes must be known at compile time. From CSMProperties, the entries would have to be."""
    shape = node.outputs[3]
    if not fgraph.clients[shape]:
        return None
    return {shape: pt.cast(Shape()(node.inputs[0]), shape.type.dtype)}


optdb.register("jaxlinker_sparse_shape", dfs_rewriter(read_shape_alone), "jaxlinker", position=49.8)
