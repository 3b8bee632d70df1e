"""Inner products of rows at constant indices, such as ``(users[i] * items[j]).sum(1)``."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph, Op
from pytensor.scalar import basic as ps
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedSubtensor

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.sparse.pairs import MAX_WIDTH, Pairs
from jaxlinker.pickles import Portable
from jaxlinker.pytensor.rewrites.patterns import MIN_ROWS, constant, op_of, replace
from jaxlinker.pytensor.tunings.layouts import MAX_SHORT


class PairedRows(Portable, Op):
    """``(x[left] * y[right]).sum(1)``, for constant indices in range."""

    __props__ = ()

    def make_node(self, x: Any, left: Any, y: Any, right: Any) -> Any:
        return Apply(self, [x, left, y, right], [pt.tensor(dtype=x.dtype, shape=left.type.shape)])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        x, left, y, right = inputs
        outputs[0][0] = (x[left] * y[right]).sum(1)


@jax_funcify.register(PairedRows)
def lower_paired_rows(op: PairedRows, node: Apply) -> Lowering:
    left, right = (index.data for index in node.inputs[1::2])

    def paired_rows(x: jax.Array, _: Any, y: jax.Array, __: Any) -> jax.Array:
        x, y = jnp.asarray(x), jnp.asarray(y)
        if tunable(x, y):
            return Pairs(left, right, (len(x), len(y)))(x, y)
        return (x[left] * y[right]).sum(1)

    return Lowering(paired_rows)


def _source(factor: Any) -> tuple[Any, np.ndarray] | None:
    """Return the matrix whose rows a factor has, and which rows."""
    if isinstance(factor, Constant):
        return factor, np.arange(len(factor.data), dtype="int32")
    if not (isinstance(op_of(factor), AdvancedSubtensor) and factor.owner.op.idx_list == (0,)):
        return None
    matrix, index = factor.owner.inputs
    rows = matrix.type.shape[0]
    if not (rows and isinstance(index, Constant) and index.data.dtype.kind in "iu"):
        return None
    fits = index.type.ndim == 1 and -rows <= index.data.min() and index.data.max() < rows < 2**31
    return (matrix, (index.data.astype("int64") % rows).astype("int32")) if fits else None


def pair_rows(fgraph: FunctionGraph) -> None:
    for node in fgraph.toposort():
        if not (isinstance(node.op, Sum) and node.op.axis == (1,)):
            continue
        (product,), (total,) = node.inputs, node.outputs
        shape = product.type.shape
        if not (isinstance(op_of(product), ps.Mul) and len(shape) == 2 and None not in shape):
            continue
        factors = product.owner.inputs
        alike = all(x.type.shape == shape and x.dtype == total.dtype == "float64" for x in factors)
        if not (alike and len(factors) == 2 and shape[0] >= MIN_ROWS and 1 < shape[1] <= MAX_WIDTH):
            continue
        first, second = map(_source, factors)
        if first is None or second is None:
            continue
        (x, left), (y, right) = first, second
        groups = math.prod(m.type.shape[0] for m in (x, y) if not isinstance(m, Constant))
        # With few groups and columns, `add_columns` leads to statistics, which need no rows.
        if groups > shape[0] or shape[1] > MAX_SHORT:
            replace(fgraph, total, PairedRows()(x, constant(left), y, constant(right)))
