"""Making the long axis of elementwise work the last one, along which a CPU's vectors run."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as ps
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.subtensor import AdvancedSubtensor

from jaxlinker.pytensor.dispatch.exponentials import AlongAxes
from jaxlinker.pytensor.rewrites.patterns import (
    MIN_ROWS,
    constant,
    is_costly,
    is_long,
    op_of,
    replace,
    shuffled,
)

MAX_SHORT = 8
# Costly functions gain from a longer last axis up to this many columns.
_MAX_NARROW = 16
# A larger matrix is read from memory at one speed in either order.
_MAX_COPIED_SIZE = 1 << 20
# XLA hands a vector times a larger matrix to a library that takes twice as long on one thread.
_MAX_BLOCK_SIZE, _MAX_BLOCKS = 500_000, 8
_SWAP = (1, 0)


def drop_unit_axes(fgraph: FunctionGraph) -> None:
    """Do elementwise work on columns as vectors, the one form that other tunings look for."""
    for node in fgraph.toposort():
        if isinstance(node.op, Elemwise) and is_long(node.outputs[0]):
            shape = node.outputs[0].type.shape
            axes = [axis for axis, n in enumerate(shape) if n != 1]
            if len(axes) == 1 < len(shape):
                results = node.op(*(shuffled(x, axes) for x in node.inputs), return_list=True)
                for old, new in zip(node.outputs, results):
                    replace(fgraph, old, shuffled(new, ["x" if n == 1 else 0 for n in shape]))
    _join_shuffles(fgraph)


def add_columns(fgraph: FunctionGraph) -> None:
    """Write ``(slopes[group] * design).sum(1)`` by columns, which the tunings of sums can read."""
    for node in fgraph.toposort():
        if not (isinstance(node.op, Sum) and node.op.axis == (1,) and _is_tall(node.inputs[0])):
            continue
        (product,), (total,) = node.inputs, node.outputs
        if isinstance(op_of(product), ps.Mul) and product.dtype == total.dtype == "float64":
            factors, columns = product.owner.inputs, range(product.type.shape[1])
            if all(map(_has_known_rows, factors)) and len(columns) <= MAX_SHORT:
                terms = (pt.mul(*(_column(x, i) for x in factors)) for i in columns)
                replace(fgraph, total, pt.add(*terms))


def pick_columns_by_mask(fgraph: FunctionGraph) -> None:
    """Write ``x[arange(n), category]`` as a masked sum, whose gradient needs no scatter."""
    for node in fgraph.toposort():
        if isinstance(node.op, AdvancedSubtensor) and node.op.idx_list == (0, 1):
            (x, *indices), (old,) = node.inputs, node.outputs
            known = all(isinstance(i, Constant) and i.data.dtype.kind in "iu" for i in indices)
            if not (known and _is_tall(x) and x.type.dtype.startswith("float")):
                continue
            (rows, columns), (n, width) = (i.data for i in indices), x.type.shape
            mask = columns.reshape(-1, 1) == np.arange(width)
            each_row = rows.shape == columns.shape and np.array_equal(rows.ravel(), np.arange(n))
            if each_row and mask.sum() == n and n in rows.shape:
                picked = pt.switch(constant(mask), x, x.type.numpy_dtype.type(0)).sum(1)
                replace(fgraph, old, shuffled(picked, [0 if m == n else "x" for m in rows.shape]))


def _has_known_rows(matrix: Any) -> bool:
    """Whether this is a tall constant, or rows of a matrix at constant indices."""
    if isinstance(op_of(matrix), AdvancedSubtensor) and matrix.owner.op.idx_list == (0,):
        index = matrix.owner.inputs[1]
        return _is_tall(matrix) and isinstance(index, Constant) and index.type.ndim == 1
    return _is_tall(matrix) and isinstance(matrix, Constant)


def _column(matrix: Any, i: int) -> Any:
    if isinstance(matrix, Constant):
        return constant(matrix.data[:, i])
    source, index = matrix.owner.inputs
    return matrix.owner.op(source[:, i], index)


def _join_shuffles(fgraph: FunctionGraph) -> None:
    for node in fgraph.toposort():
        if isinstance(node.op, DimShuffle) and is_long(node.outputs[0]):
            (x,) = node.inputs
            if x.owner is not None and isinstance(x.owner.op, DimShuffle):
                replace(fgraph, node.outputs[0], shuffled(x, node.op.new_order))


def _is_tall(variable: Any) -> bool:
    shape: Any = variable.type.shape if is_long(variable) else ()
    return (
        len(shape) == 2
        and None not in shape
        and shape[0] >= MIN_ROWS
        and 1 < shape[1] <= _MAX_NARROW
    )


def _reduces_tall(node: Apply) -> bool:
    return isinstance(node.op, CAReduce | AlongAxes) and _is_tall(node.inputs[0])


def _transposes_tall(node: Apply) -> bool:
    swaps = isinstance(node.op, DimShuffle) and tuple(node.op.new_order) == _SWAP
    return swaps and _is_tall(node.inputs[0])


def _transposed(node: Apply) -> list[Any]:
    """Return a node's outputs, computed from the transposes of its matrices."""
    op = node.op
    if isinstance(op, CheckAndRaise):
        return [shuffled(op(shuffled(node.inputs[0], _SWAP), *node.inputs[1:]), _SWAP)]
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
    """Where a short last axis is reduced, as a mixture's components are, make it the first.

    Do so too where costly functions would run along it.
    """
    order = fgraph.toposort()
    sinks = [node for node in order if _reduces_tall(node)]
    shapes = {node.inputs[0].type.shape for node in sinks if node.op.axis == (1,)}
    shapes = {shape for shape in shapes if shape[1] <= MAX_SHORT}
    shapes |= {y.type.shape for node in order if is_costly(y := node.outputs[0]) and _is_tall(y)}
    region = {node for node in sinks if node.inputs[0].type.shape in shapes}
    # An inner graph has been through this before it was inlined, and starts with a transpose.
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
    _join_shuffles(fgraph)


# After the tunings of sums, which look for products in PyTensor's own form.
def store_designs_by_column(fgraph: FunctionGraph) -> None:
    """Multiply a tall constant matrix by a vector as its transpose, which the gradient reads."""
    for node in fgraph.toposort():
        if isinstance(node.op, Dot) and isinstance(matrix := node.inputs[0], Constant):
            rows, columns = matrix.data.shape
            tall = max(MIN_ROWS, 4 * columns) <= rows and matrix.data.size <= _MAX_COPIED_SIZE
            if tall and node.inputs[1].type.shape[1] == 1:
                replace(fgraph, node.outputs[0], _transposed(node)[0])


def cut_large_designs(fgraph: FunctionGraph) -> None:
    """Multiply a large constant matrix and a vector by blocks of the matrix's rows."""
    for node in fgraph.toposort():
        if not (isinstance(node.op, Dot) and node.outputs[0].dtype == "float64"):
            continue
        (left, right), (old,) = node.inputs, node.outputs
        on_left = isinstance(left, Constant) and right.type.shape[1] == 1
        on_right = isinstance(right, Constant) and left.type.shape == (1, len(right.data))
        if not (on_left or on_right):
            continue
        matrix = (left if on_left else right).data
        count = -(-matrix.size // _MAX_BLOCK_SIZE)
        if 1 < count <= min(_MAX_BLOCKS, len(matrix) // 2):
            blocks = list(map(constant, np.array_split(matrix, count)))
            if on_left:
                replace(fgraph, old, pt.join(0, *(node.op(block, right) for block in blocks)))
            else:
                parts = pt.split(left, [len(b.data) for b in blocks], n_splits=count, axis=1)
                replace(fgraph, old, pt.add(*map(node.op, parts, blocks)))
