"""Inner products of rows gathered at constant indices, such as ``(users[i] * items[j]).sum(1)``."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph, Op, Variable
from pytensor.graph.op import OutputStorageType
from pytensor.scalar import basic as ps
from pytensor.tensor.math import Sum
from pytensor.tensor.subtensor import AdvancedSubtensor

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.cpu.row_products import MAX_WIDTH, RowProducts
from jaxlinker.pickles import Portable
from jaxlinker.pytensor.rewrites.patterns import MIN_ROWS, constant, op_of, replace


class GatheredProducts(Portable, Op):
    """``(x[left] * y[right]).sum(1)``, for constant indices in range."""

    __props__ = ()
    pickled_as = "PairedRows"

    def make_node(self, *inputs: Variable) -> Apply:
        x, left, _, _ = inputs
        return Apply(self, inputs, [pt.tensor(dtype=x.type.dtype, shape=left.type.shape)])

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], outputs: OutputStorageType
    ) -> None:
        x, left, y, right = inputs
        outputs[0][0] = (x[left] * y[right]).sum(1)


@jax_funcify.register(GatheredProducts)
def lower_gathered_products(op: GatheredProducts, node: Apply) -> Lowering:
    left, right = (index.data for index in node.inputs[1::2] if isinstance(index, Constant))

    def gathered_products(x: jax.Array, _: object, y: jax.Array, __: object) -> jax.Array:
        x, y = jnp.asarray(x), jnp.asarray(y)
        if tunable(x, y):
            return RowProducts(left, right, (len(x), len(y)))(x, y)
        return (x[left] * y[right]).sum(1)

    return Lowering(gathered_products)


def _source(factor: Variable) -> tuple[Variable, np.ndarray] | None:
    """Match ``matrix[index]`` with a constant index in range, or a constant. Return the two."""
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
    """Compute such products, and each of their gradients, without storing the gathered rows."""
    for node in fgraph.toposort():
        if not (isinstance(node.op, Sum) and node.op.axis == (1,)):
            continue
        (product,), (total,) = node.inputs, node.outputs
        shape = product.type.shape
        if not (isinstance(op_of(product), ps.Mul) and len(shape) == 2 and None not in shape):
            continue
        factors = product.owner.inputs
        dtypes = {x.type.dtype for x in (*factors, total)}
        alike = dtypes == {"float64"} and all(x.type.shape == shape for x in factors)
        if not (alike and len(factors) == 2 and shape[0] >= MIN_ROWS and 1 < shape[1] <= MAX_WIDTH):
            continue
        first, second = map(_source, factors)
        if first is None or second is None:
            continue
        (x, left), (y, right) = first, second
        new = GatheredProducts().make_node(x, constant(left), y, constant(right))
        replace(fgraph, total, new.outputs[0])
