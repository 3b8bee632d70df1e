"""Rearranges work on tall matrices so that the long axis is last, which XLA vectorises on a CPU."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor

from jaxlinker.pytensor.dispatch.exponentials import AlongAxes
from jaxlinker.pytensor.rewrites.patterns import (
    MIN_ROWS,
    constant,
    is_costly,
    is_long,
    replace,
    shuffled,
)

# A reduction over at most this many columns gains from a transpose.
_MAX_SHORT = 8
# Costly functions gain from a longer last axis up to this many columns.
_MAX_NARROW = 16
# A larger matrix is bound by memory bandwidth in either order, so a transposed copy gains nothing.
_MAX_COPIED_SIZE = 1 << 20
_SWAP = (1, 0)


def drop_unit_axes(fgraph: FunctionGraph) -> None:
    """Do elementwise work of shape (n, 1) on vectors, the only form that other tunings match."""
    for node in fgraph.toposort():
        if isinstance(node.op, Elemwise) and is_long(node.outputs[0]):
            shape = node.outputs[0].type.shape
            axes = [axis for axis, n in enumerate(shape) if n != 1]
            if len(axes) == 1 < len(shape):
                results = node.op.make_node(*(shuffled(x, axes) for x in node.inputs)).outputs
                for old, new in zip(node.outputs, results):
                    replace(fgraph, old, shuffled(new, ["x" if n == 1 else 0 for n in shape]))
    _merge_dimshuffles(fgraph)


def pick_columns_by_mask(fgraph: FunctionGraph) -> None:
    """Write ``x[arange(n), category]`` as a masked sum, whose gradient needs no scatter."""
    for node in fgraph.toposort():
        if isinstance(node.op, AdvancedSubtensor) and node.op.idx_list == (0, 1):
            (x, *indices), (old,) = node.inputs, node.outputs
            known = [i.data for i in indices if isinstance(i, Constant)]
            if len(known) < len(indices) or any(i.dtype.kind not in "iu" for i in known):
                continue
            if not (_is_tall(x) and x.type.dtype.startswith("float")):
                continue
            rows, columns = known
            n, width = x.type.shape
            mask = columns.reshape(-1, 1) == np.arange(width)
            each_row = rows.shape == columns.shape and np.array_equal(rows.ravel(), np.arange(n))
            if each_row and mask.sum() == n and n in rows.shape:
                picked = pt.switch(constant(mask), x, x.type.numpy_dtype.type(0)).sum(1)
                replace(fgraph, old, shuffled(picked, [0 if m == n else "x" for m in rows.shape]))


def _merge_dimshuffles(fgraph: FunctionGraph) -> None:
    for node in fgraph.toposort():
        if isinstance(node.op, DimShuffle) and is_long(node.outputs[0]):
            (x,) = node.inputs
            if x.owner is not None and isinstance(x.owner.op, DimShuffle):
                replace(fgraph, node.outputs[0], shuffled(x, node.op.new_order))


def _is_tall(variable: Variable) -> bool:
    """Whether this is a matrix of known shape, with many rows and a few columns."""
    if not is_long(variable) or variable.type.ndim != 2 or None in variable.type.shape:
        return False
    rows, columns = variable.type.shape
    return rows >= MIN_ROWS and 1 < columns <= _MAX_NARROW


def _reduces_tall(node: Apply) -> bool:
    return isinstance(node.op, CAReduce | AlongAxes) and _is_tall(node.inputs[0])


def _transposes_tall(node: Apply) -> bool:
    swaps = isinstance(node.op, DimShuffle) and tuple(node.op.new_order) == _SWAP
    return swaps and _is_tall(node.inputs[0])


def _transposed(node: Apply) -> list[Variable]:
    """Return a node's outputs, computed from the transposes of its matrices."""
    op = node.op
    if isinstance(op, CheckAndRaise):
        return [shuffled(node.op(shuffled(node.inputs[0], _SWAP), *node.inputs[1:]), _SWAP)]
    inputs = [shuffled(x, _SWAP) for x in node.inputs]
    if isinstance(op, Join):
        op = Join(1 - op.axis)
    elif isinstance(op, Dot):
        inputs.reverse()
    elif _reduces_tall(node) and op.axis is not None:
        axis = tuple(sorted(1 - i for i in op.axis))
        op = op.clone(axis=axis) if isinstance(op, CAReduce) else type(op)(axis)
    return [shuffled(y, _SWAP) if y.type.ndim == 2 else y for y in op(*inputs, return_list=True)]


def transpose_tall_matrices(fgraph: FunctionGraph) -> None:
    """Transpose the work that leads to a reduction of a tall matrix.

    That pays where the short axis is reduced, as a mixture's components are, or where costly
    functions would be vectorised along it.
    """
    order = fgraph.toposort()
    reductions = [node for node in order if _reduces_tall(node)]
    shapes = {node.inputs[0].type.shape for node in reductions if node.op.axis == (1,)}
    shapes = {shape for shape in shapes if shape[1] <= _MAX_SHORT}
    results = (node.outputs[0] for node in order)
    shapes |= {y.type.shape for y in results if is_costly(y) and _is_tall(y)}
    region = {node for node in reductions if node.inputs[0].type.shape in shapes}
    # An inlined inner graph has already been rewritten, so it starts with a transpose.
    readers = region | {node for node in order if _transposes_tall(node)}
    if not readers:
        return
    for node in reversed(order):
        movable = isinstance(node.op, Elemwise | CheckAndRaise | Join) or (
            isinstance(node.op, Dot) and isinstance(node.inputs[0], Constant)
        )
        if movable and _is_tall(node.outputs[0]):
            if any(client in readers for y in node.outputs for client, _ in fgraph.clients[y]):
                region.add(node)
                readers.add(node)
    for node in filter(region.__contains__, order):
        for old, new in zip(node.outputs, _transposed(node)):
            replace(fgraph, old, new)
    _merge_dimshuffles(fgraph)


# Runs after the tunings of `sums`, which look for products in PyTensor's own form.
def store_designs_by_column(fgraph: FunctionGraph) -> None:
    """Write ``design @ v`` as ``(v.T @ design.T).T``, so it and its gradient read one copy."""
    for node in fgraph.toposort():
        if isinstance(node.op, Dot) and isinstance(node.inputs[0], Constant):
            rows, columns = node.inputs[0].data.shape
            tall = max(MIN_ROWS, 4 * columns) <= rows and rows * columns <= _MAX_COPIED_SIZE
            if tall and node.inputs[1].type.shape[1] == 1:
                replace(fgraph, node.outputs[0], _transposed(node)[0])
