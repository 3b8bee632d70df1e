"""Reading consecutive indices as a slice, only where they are known to be in range.

PyTensor's own rewrite does not look, and a slice past the end is cut short where an index raises.
"""

from typing import Any

from pytensor.compile import optdb
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.graph.rewriting.basic import SequentialGraphRewriter, node_rewriter, out2in
from pytensor.tensor.rewriting.subtensor import (
    local_adv_idx_to_diagonal,
    local_adv_idx_to_slice,
    local_useless_slice,
)
from pytensor.tensor.rewriting.subtensor_lift import extract_diag_lift_pass
from pytensor.tensor.subtensor import AdvancedSubtensor


@node_rewriter([AdvancedSubtensor])
def indices_in_range_to_slice(fgraph: FunctionGraph, node: Apply) -> Any:
    x, *indices = node.inputs
    axes = [axis for axis, entry in enumerate(node.op.idx_list) if not isinstance(entry, slice)]
    if len(indices) != 1 or not isinstance(indices[0], Constant) or not axes:
        return None
    length, index = x.type.shape[axes[0]], indices[0].data
    if length is None or not ((-length <= index) & (index < length)).all():
        return None
    return local_adv_idx_to_slice.transform(fgraph, node)


optdb["canonicalize"].register(
    "jaxlinker_slices", indices_in_range_to_slice, "jaxlinker", use_db_name_as_tag=False
)

# PyTensor's pass for diagonals ends with the unguarded rewrite, whatever a mode excludes.
_lift, _ = extract_diag_lift_pass
_clean_up = out2in(local_adv_idx_to_diagonal, indices_in_range_to_slice, local_useless_slice)
optdb["specialize"].register(
    "jaxlinker_lift_diagonals",
    SequentialGraphRewriter(_lift, _clean_up),
    "jaxlinker",
    "shape_unsafe",
    use_db_name_as_tag=False,
)
