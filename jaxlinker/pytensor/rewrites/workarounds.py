"""Workarounds for rewrites of PyTensor's that would give wrong results."""

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import (
    SequentialGraphRewriter,
    copy_stack_trace,
    dfs_rewriter,
    node_rewriter,
    out2in,
)
from pytensor.scan.op import Scan
from pytensor.tensor.basic import ExtractDiag, tensor_copy
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.rewriting.subtensor import (
    local_adv_idx_to_diagonal,
    local_adv_idx_to_slice,
    local_useless_slice,
)
from pytensor.tensor.rewriting.subtensor_lift import extract_diag_lift_pass
from pytensor.tensor.subtensor import AdvancedSubtensor, Subtensor


@node_rewriter([ExtractDiag])
def diagonal_of_last_axes(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Move a diagonal's two axes to the end.

    PyTensor lifts a diagonal through elementwise Ops by indexing, which puts the diagonal's axis in
    the wrong place unless it comes from the last two.
    """
    x = pt.as_tensor(node.inputs[0])
    axes = node.op.axis1, node.op.axis2
    if axes == (x.ndim - 2, x.ndim - 1):
        return None
    result = pt.diagonal(pt.moveaxis(x, axes, (-2, -1)), node.op.offset, -2, -1)
    return [copy_stack_trace(node.outputs[0], result)]


optdb.register(
    "jaxlinker_diagonals", dfs_rewriter(diagonal_of_last_axes), "jaxlinker", position=0.02
)


@node_rewriter([Blockwise])
def solve_positive_definite(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Factor the triangle that `lower` names. PyTensor's rewrite assumes a real lower one."""
    op = node.op.core_op
    if not (isinstance(op, Solve) and op.assume_a == "pos"):
        return None
    a, b = map(pt.as_tensor, node.inputs)
    if op.lower and a.type.numpy_dtype.kind != "c":
        return None
    # Factoring `a.mT` would not do: PyTensor assumes `a` symmetric, and would drop the transpose.
    factor = pt.linalg.cholesky(a, lower=op.lower)
    factor = factor if op.lower else factor.mT.conj()
    half = pt.linalg.solve_triangular(factor, b, lower=True, b_ndim=op.b_ndim)
    return [pt.linalg.solve_triangular(factor.mT.conj(), half, lower=False, b_ndim=op.b_ndim)]


# Before "stabilize".
optdb.register("jaxlinker_solve", dfs_rewriter(solve_positive_definite), "jaxlinker", position=1.4)


def _slices_rows(node: Apply) -> bool:
    return isinstance(node.op, Subtensor) and any(
        isinstance(entry, slice) for entry in node.op.idx_list[:1]
    )


@node_rewriter([Subtensor])
def keep_while_trace(fgraph: FunctionGraph, node: Apply) -> list[Variable] | None:
    """Hide ``trace[1:][-k:]`` of a while Scan from `scan_save_mem`, behind a copy.

    The shortened trace would include initial rows if the loop ends within k steps.
    """
    rows = node.inputs[0]
    if not (_slices_rows(node) and rows.owner is not None and _slices_rows(rows.owner)):
        return None
    loop = rows.owner.inputs[0].owner
    if loop is None or not (isinstance(loop.op, Scan) and loop.op.info.as_while):
        return None
    return [node.op(tensor_copy(rows), *node.inputs[1:])]


# Just before `scan_save_mem`.
optdb.register(
    "jaxlinker_keep_while_trace", dfs_rewriter(keep_while_trace), "jaxlinker", position=1.6115
)


@node_rewriter([AdvancedSubtensor])
def indices_in_range_to_slice(fgraph: FunctionGraph, node: Apply) -> object:
    """Turn consecutive constant indices into a slice, if they are known to be in range.

    PyTensor's rewrite does not check. A slice past the end is cut short, where an index raises.
    """
    x, *indices = node.inputs
    axes = [axis for axis, entry in enumerate(node.op.idx_list) if not isinstance(entry, slice)]
    if len(indices) != 1 or not isinstance(indices[0], Constant) or not axes:
        return None
    length = x.type.shape[axes[0]]
    index = indices[0].data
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
