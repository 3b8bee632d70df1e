"""Solving with a positive definite matrix by the triangle that the user named."""

from typing import Any

import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.graph import Apply, FunctionGraph
from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.linalg.solvers.general import Solve


@node_rewriter([Blockwise])
def solve_by_the_given_triangle(fgraph: FunctionGraph, node: Apply) -> Any:
    """PyTensor's rewrite of this solve reads the lower triangle, and takes it to be real."""
    op = node.op.core_op
    if not (isinstance(op, Solve) and op.assume_a == "pos"):
        return None
    a, b = node.inputs
    if op.lower and a.type.numpy_dtype.kind != "c":
        return None
    # Not the lower factor of the transpose: PyTensor takes `a` for symmetric, and would drop that.
    factor = pt.linalg.cholesky(a, lower=op.lower)
    factor = factor if op.lower else factor.mT.conj()
    half = pt.linalg.solve_triangular(factor, b, lower=True, b_ndim=op.b_ndim)
    return [pt.linalg.solve_triangular(factor.mT.conj(), half, lower=False, b_ndim=op.b_ndim)]


# Before "stabilize".
optdb.register(
    "jaxlinker_solve", dfs_rewriter(solve_by_the_given_triangle), "jaxlinker", position=1.4
)
