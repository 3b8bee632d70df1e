"""Keeping the whole trace of a while loop where PyTensor would shorten it wrongly."""

from typing import Any

from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.scan.op import Scan
from pytensor.tensor.basic import tensor_copy
from pytensor.tensor.subtensor import Subtensor


def _slices_rows(node: Apply) -> bool:
    return isinstance(node.op, Subtensor) and any(
        isinstance(entry, slice) for entry in node.op.idx_list[:1]
    )


@node_rewriter([Subtensor])
def keep_while_trace(fgraph: FunctionGraph, node: Apply) -> Any:
    """Hide ``trace[1:][-k:]``, which would get initial rows if the loop ends within k steps."""
    rows = node.inputs[0]
    if not (_slices_rows(node) and rows.owner is not None and _slices_rows(rows.owner)):
        return None
    loop = rows.owner.inputs[0].owner
    if loop is None or not (isinstance(loop.op, Scan) and loop.op.info.as_while):
        return None
    return [node.op(tensor_copy(rows), *node.inputs[1:])]


# Just before PyTensor shortens traces.
optdb.register(
    "jaxlinker_keep_while_trace", dfs_rewriter(keep_while_trace), "jaxlinker", position=1.6115
)
