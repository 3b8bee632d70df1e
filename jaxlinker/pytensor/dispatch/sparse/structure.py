"""Lowerings of Ops that convert, index, stack and tidy sparse matrices."""

from typing import Any

import numpy as np
from pytensor.graph import Apply
from pytensor.sparse import basic
from pytensor.sparse.linalg import SparseBlockDiagonal

from jaxlinker.lowering.registry import Lowering, from_position, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.subscripts import make_slice
from jaxlinker.lowering.values import cast, namespace
from jaxlinker.numerics import sparse
from jaxlinker.numerics.sparse import SparseMatrix
from jaxlinker.pytensor.dispatch.sparse.values import (
    check_shapes,
    layout,
    lowering,
    room,
    sparsify,
    typed,
)

_METHODS = {
    basic.DenseFromSparse: SparseMatrix.to_dense,
    basic.EnsureSortedIndices: SparseMatrix.sorted,
    basic.Remove0: SparseMatrix.without_zeros,
    basic.Transpose: lambda x: x.T,
}


def lower_method(op: Any) -> Lowering:
    return lowering(next(f for cls, f in _METHODS.items() if isinstance(op, cls)))


for _cls in _METHODS:
    jax_funcify.register(_cls, lower_method)


def astype(x: SparseMatrix, dtype: Any) -> SparseMatrix:
    """SciPy's ``astype``, which also sums duplicates if the dtype changes."""
    return x if x.dtype == dtype else sparse.sum_duplicates(typed(x, dtype))


@jax_funcify.register(basic.Cast)
def lower_cast(op: basic.Cast) -> Lowering:
    return lowering(lambda x: astype(x, op.out_type))


@jax_funcify.register(basic.SparseFromDense)
def lower_sparse_from_dense(op: basic.SparseFromDense, node: Apply) -> Lowering:
    format = layout(node.outputs[0].type)
    return lowering(lambda x: sparsify(x, format))


@jax_funcify.register(basic.Diag)
def lower_diag(op: basic.Diag) -> Lowering:
    def diag(x: SparseMatrix) -> Any:
        if x.shape[0] != x.shape[1]:
            raise ValueError(f"Diag needs a square matrix, got shape {x.shape}")
        return sparse.diagonal(x)

    return lowering(diag)


def _checked(index: Any, shape: tuple[int, int], axis: int) -> Any:
    """Return indices into an axis as a vector, in range and not negative."""
    index, length = cast(index, "int64").ravel(), shape[axis]
    message = f"{('row', 'column')[axis]} index {{value}} is out of bounds for shape {shape}"
    require((index >= -length) & (index < length), IndexError, message, index)
    return index % max(length, 1)


@jax_funcify.register(basic.GetItemList)
def lower_get_rows(op: basic.GetItemList) -> Lowering:
    return lowering(lambda x, rows: sparse.take_rows(x, _checked(rows, x.shape, 0), room))


@jax_funcify.register(basic.GetItemListGrad)
def lower_get_rows_grad(op: basic.GetItemListGrad) -> Lowering:
    def get_rows_grad(x: SparseMatrix, rows: Any, gradient: SparseMatrix) -> SparseMatrix:
        check_shapes(ValueError, "the gradient's number of columns", gradient.shape[1], x.shape[1])
        if gradient.shape[0] < len(rows):
            raise IndexError(f"a gradient of shape {gradient.shape} has no {len(rows)} rows")
        used = typed(sparse.submatrix(gradient, slice(len(rows)), slice(None)), x.dtype)
        return sparse.put_rows(used, _checked(rows, x.shape, 0), x.shape[0], x.format)

    return lowering(get_rows_grad)


@jax_funcify.register(basic.GetItemScalar)
@jax_funcify.register(basic.GetItem2Lists)
def lower_get_elements(op: basic.GetItemScalar | basic.GetItem2Lists) -> Lowering:
    def get_elements(x: SparseMatrix, rows: Any, columns: Any) -> Any:
        if rows.size != columns.size and 1 not in (rows.size, columns.size):
            raise IndexError(f"{rows.size} rows and {columns.size} columns do not pair up")
        indices = _checked(rows, x.shape, 0), _checked(columns, x.shape, 1)
        found = sparse.lookup(x, *namespace(*indices).broadcast_arrays(*indices))
        return found if rows.ndim else found[0]

    return lowering(get_elements)


@jax_funcify.register(basic.GetItem2ListsGrad)
def lower_get_elements_grad(op: basic.GetItem2ListsGrad) -> Lowering:
    def get_elements_grad(x: SparseMatrix, rows: Any, columns: Any, gradient: Any) -> SparseMatrix:
        n = len(rows)
        if min(len(columns), len(gradient)) < n:
            raise IndexError(
                f"{n} rows need as many columns and values, got {len(columns)} and {len(gradient)}"
            )
        indices = _checked(rows, x.shape, 0), _checked(columns[:n], x.shape, 1)
        return sparse.assigned(cast(gradient[:n], x.dtype), *indices, x.shape, x.format)

    return lowering(get_elements_grad)


@jax_funcify.register(basic.GetItem2d)
def lower_get_slices(op: basic.GetItem2d) -> Lowering:
    def get_slices(x: SparseMatrix, *bounds: Any) -> SparseMatrix:
        return sparse.submatrix(x, make_slice(*bounds[:3]), make_slice(*bounds[3:]))

    return lowering(get_slices, static=from_position(1))


@jax_funcify.register(basic.ConstructSparseFromList)
def lower_construct_from_rows(op: basic.ConstructSparseFromList, node: Apply) -> Lowering:
    def construct(shape: np.ndarray, values: Any, rows: Any) -> SparseMatrix:
        size = int(shape[0]), int(shape[1])
        check_shapes(AssertionError, "the number of rows of values", len(values), len(rows))
        check_shapes(ValueError, "the number of columns of values", values.shape[1], size[1])
        block = sparse.from_dense(cast(values, node.outputs[0].type.dtype), "csc", None)
        minor = cast(namespace(rows).tile(_checked(rows, size, 0), size[1]), block.minor.dtype)
        return SparseMatrix(block.data, block.major, minor, None, size, "csc")

    return lowering(construct, static=[0])


@jax_funcify.register(basic.HStack)
@jax_funcify.register(basic.VStack)
def lower_stack(op: basic.HStack | basic.VStack, node: Apply) -> Lowering:
    axis, format = int(isinstance(op, basic.HStack)), layout(node.outputs[0].type)
    # SciPy joins blocks that have the result's format as they are, and all others as coordinates.
    as_they_are = all(v.type.format == op.format for v in node.inputs)
    dtype = np.result_type(*(v.type.dtype for v in node.inputs)) if as_they_are else op.dtype

    def stack(*blocks: SparseMatrix) -> SparseMatrix:
        if len({block.shape[1 - axis] for block in blocks}) > 1:
            shapes = [block.shape for block in blocks]
            raise ValueError(f"cannot stack sparse matrices of shapes {shapes} along axis {axis}")
        joined = sparse.stack([typed(block, dtype) for block in blocks], [axis], format)
        return astype(joined, op.dtype) if as_they_are else sparse.sum_duplicates(joined)

    return lowering(stack)


@jax_funcify.register(SparseBlockDiagonal)
def lower_block_diagonal(op: SparseBlockDiagonal, node: Apply) -> Lowering:
    format, dtype = layout(node.outputs[0].type), node.outputs[0].type.dtype

    def block_diagonal(*matrices: Any) -> SparseMatrix:
        blocks = [
            typed(m if isinstance(m, SparseMatrix) else sparse.from_dense(m, format, None), dtype)
            for m in matrices
        ]
        return sparse.sum_duplicates(sparse.stack(blocks, [0, 1], format))

    return lowering(block_diagonal)
