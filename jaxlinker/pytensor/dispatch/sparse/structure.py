"""Lowerings of Ops that convert, index, stack and sort sparse matrices."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike
from pytensor.graph import Apply, Op
from pytensor.sparse import basic
from pytensor.sparse.linalg import SparseBlockDiagonal

from jaxlinker.lowering.registry import Lowering, from_position, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.subscripts import make_slice
from jaxlinker.lowering.values import Array, Known, cast, namespace
from jaxlinker.numerics import sparse
from jaxlinker.numerics.sparse import SparseMatrix
from jaxlinker.pytensor.dispatch.sparse.values import (
    as_lowering,
    capacity,
    cast_data,
    check_shapes,
    sparsify,
    storage_format,
)


def astype(x: SparseMatrix, dtype: DTypeLike) -> SparseMatrix:
    """SciPy's ``astype``, which also sums duplicates if the dtype changes."""
    return x if x.dtype == dtype else sparse.sum_duplicates(cast_data(x, dtype))


@jax_funcify.register(basic.Cast)
def lower_cast(op: basic.Cast) -> Lowering:
    return as_lowering(lambda x: astype(x, op.out_type))


@jax_funcify.register(basic.SparseFromDense)
def lower_sparse_from_dense(op: basic.SparseFromDense, node: Apply) -> Lowering:
    format = storage_format(node.outputs[0].type)
    return as_lowering(lambda x: sparsify(x, format))


def _diag(x: SparseMatrix) -> Array:
    if x.shape[0] != x.shape[1]:
        raise ValueError(f"Diag needs a square matrix, got shape {x.shape}")
    return sparse.diagonal(x)


def _checked(index: Array, shape: tuple[int, int], axis: int) -> Array:
    """Check indices into an axis, and return them as a vector with none negative."""
    index = cast(index, "int64").ravel()
    length = shape[axis]
    message = f"{('row', 'column')[axis]} index {{value}} is out of bounds for shape {shape}"
    require((index >= -length) & (index < length), IndexError, message, index)
    return index % max(length, 1)


def _get_rows_grad(x: SparseMatrix, rows: Array, gradient: SparseMatrix) -> SparseMatrix:
    check_shapes(ValueError, "the gradient's number of columns", gradient.shape[1], x.shape[1])
    if gradient.shape[0] < len(rows):
        raise IndexError(f"a gradient of shape {gradient.shape} has no {len(rows)} rows")
    used = cast_data(sparse.submatrix(gradient, slice(len(rows)), slice(None)), x.dtype)
    return sparse.put_rows(used, _checked(rows, x.shape, 0), x.shape[0], x.format)


def _get_elements(x: SparseMatrix, rows: Array, columns: Array) -> Array:
    if rows.size != columns.size and 1 not in (rows.size, columns.size):
        raise IndexError(f"{rows.size} rows and {columns.size} columns do not pair up")
    indices = _checked(rows, x.shape, 0), _checked(columns, x.shape, 1)
    found = sparse.lookup(x, *namespace(*indices).broadcast_arrays(*indices))
    return found if rows.ndim else found[0]


def _get_elements_grad(x: SparseMatrix, rows: Array, columns: Array, values: Array) -> SparseMatrix:
    n = len(rows)
    if min(len(columns), len(values)) < n:
        raise IndexError(
            f"{n} rows need as many columns and values, got {len(columns)} and {len(values)}"
        )
    indices = _checked(rows, x.shape, 0), _checked(columns[:n], x.shape, 1)
    return sparse.assigned(cast(values[:n], x.dtype), *indices, x.shape, x.format)


_FUNCTIONS: dict[type[Op], Callable[..., Array | SparseMatrix]] = {
    basic.DenseFromSparse: SparseMatrix.to_dense,
    basic.Diag: _diag,
    basic.EnsureSortedIndices: SparseMatrix.sorted,
    basic.GetItem2Lists: _get_elements,
    basic.GetItem2ListsGrad: _get_elements_grad,
    basic.GetItemList: lambda x, rows: sparse.take_rows(x, _checked(rows, x.shape, 0), capacity),
    basic.GetItemListGrad: _get_rows_grad,
    basic.GetItemScalar: _get_elements,
    basic.Remove0: SparseMatrix.without_zeros,
    basic.Transpose: lambda x: x.T,
}

for _cls, _function in _FUNCTIONS.items():
    jax_funcify.register(_cls, lambda op, fn=_function: as_lowering(fn))


@jax_funcify.register(basic.GetItem2d)
def lower_get_slices(op: basic.GetItem2d) -> Lowering:
    def get_slices(x: SparseMatrix, *bounds: Known | None) -> SparseMatrix:
        return sparse.submatrix(x, make_slice(*bounds[:3]), make_slice(*bounds[3:]))

    return as_lowering(get_slices, static=from_position(1))


@jax_funcify.register(basic.ConstructSparseFromList)
def lower_construct_from_rows(op: basic.ConstructSparseFromList, node: Apply) -> Lowering:
    def construct(shape: np.ndarray, values: Array, rows: Array) -> SparseMatrix:
        size = int(shape[0]), int(shape[1])
        check_shapes(AssertionError, "the number of rows of values", len(values), len(rows))
        check_shapes(ValueError, "the number of columns of values", values.shape[1], size[1])
        block = sparse.from_dense(cast(values, node.outputs[0].type.dtype), "csc", None)
        minor = cast(namespace(rows).tile(_checked(rows, size, 0), size[1]), block.minor.dtype)
        return SparseMatrix(block.data, block.major, minor, None, size, "csc")

    return as_lowering(construct, static=[0])


@jax_funcify.register(basic.HStack)
@jax_funcify.register(basic.VStack)
def lower_stack(op: basic.HStack | basic.VStack, node: Apply) -> Lowering:
    axis = int(isinstance(op, basic.HStack))
    format = storage_format(node.outputs[0].type)
    # SciPy joins blocks that have the result's format as they are, and all others as coordinates.
    as_they_are = all(v.type.format == op.format for v in node.inputs)
    dtype = np.result_type(*(v.type.dtype for v in node.inputs)) if as_they_are else op.dtype

    def stack(*blocks: SparseMatrix) -> SparseMatrix:
        if len({block.shape[1 - axis] for block in blocks}) > 1:
            shapes = [block.shape for block in blocks]
            raise ValueError(f"cannot stack sparse matrices of shapes {shapes} along axis {axis}")
        joined = sparse.stack([cast_data(block, dtype) for block in blocks], [axis], format)
        return astype(joined, op.dtype) if as_they_are else sparse.sum_duplicates(joined)

    return as_lowering(stack)


@jax_funcify.register(SparseBlockDiagonal)
def lower_block_diagonal(op: SparseBlockDiagonal, node: Apply) -> Lowering:
    format = storage_format(node.outputs[0].type)

    def as_block(m: Array | SparseMatrix) -> SparseMatrix:
        block = m if isinstance(m, SparseMatrix) else sparse.from_dense(m, format, None)
        return cast_data(block, node.outputs[0].type.dtype)

    def block_diagonal(*matrices: Array | SparseMatrix) -> SparseMatrix:
        return sparse.sum_duplicates(sparse.stack(list(map(as_block, matrices)), [0, 1], format))

    return as_lowering(block_diagonal)
