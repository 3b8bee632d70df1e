"""Inlining OpFromGraph, so that the linker sees binding times and stages through it."""

from typing import Any

from pytensor.compile import optdb
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.rewriting import inline_ofg_node
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter

from jaxlinker.pytensor import lookup
from jaxlinker.pytensor.dispatch.control import has_own_gradient, lower_op_from_graph


@node_rewriter([OpFromGraph])
def inline_op_from_graph(fgraph: FunctionGraph, node: Apply) -> Any:
    if lookup.find(type(node.op)) is lower_op_from_graph and not has_own_gradient(node.op):
        return inline_ofg_node(node)
    return None


# Just after PyTensor has rewritten the inner graphs.
optdb.register("jaxlinker_inline", dfs_rewriter(inline_op_from_graph), "jaxlinker", position=49.7)
