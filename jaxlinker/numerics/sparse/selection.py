"""Reading and moving parts of a sparse matrix. Indices are in range and not negative."""

from dataclasses import replace
from typing import Any

import numpy as np

from jaxlinker.numerics.sparse.arrays import (
    Array,
    Capacity,
    join,
    namespace,
    pair_keys,
    segment_ids,
    segment_sum,
    take,
)
from jaxlinker.numerics.sparse.matrix import SparseMatrix, mask_and, oriented
from jaxlinker.numerics.sparse.merging import Merge, counted, is_last, sum_duplicates


def from_dense(dense: Any, format: str, capacity: Capacity | None) -> SparseMatrix:
    """Return the nonzero elements of a dense matrix, or without `capacity` all of them."""
    flat = (dense if format == "csr" else dense.T).ravel()
    xp, n_minor = namespace(flat), max(oriented(dense.shape, format)[1], 1)

    def at(places: Array) -> SparseMatrix:
        major, minor = (index.astype(np.int32) for index in divmod(places, n_minor))
        return SparseMatrix(take(flat, places), major, minor, None, dense.shape, format)

    if capacity is None:
        return at(np.arange(flat.size))
    count = xp.count_nonzero(flat)
    size = capacity(count, flat.size)
    if xp is np:
        return at(np.flatnonzero(flat))
    if size >= flat.size:
        return at(np.arange(flat.size)).without_zeros()
    return at(segment_ids(xp.cumsum(flat != 0), size)).keep(xp.arange(size) < count)


def lookup(matrix: SparseMatrix, rows: Array, columns: Array) -> Array:
    """Return the elements at vectors of rows and columns."""
    major, minor = oriented((rows, columns), matrix.format)
    wanted = pair_keys(major, minor, matrix.limits)
    if not (len(matrix.data) and len(wanted)):
        return np.zeros(len(wanted), matrix.dtype)
    xp = namespace(matrix.data, matrix.major, matrix.minor, wanted)
    if len(wanted) == 1:
        return xp.where(matrix.keys == wanted, matrix.data, 0).sum(keepdims=True)
    merge = Merge.of(matrix)
    search = namespace(merge.keys, wanted)
    places = search.minimum(search.searchsorted(merge.keys, wanted), len(merge.keys) - 1)
    return xp.where(take(merge.keys, places) == wanted, take(merge.sums(), places), 0)


def diagonal(matrix: SparseMatrix) -> Array:
    """Return the diagonal of a square matrix."""
    part = matrix.keep(matrix.major == matrix.minor)
    return segment_sum(part.data, part.major, matrix.shape[0])


def submatrix(matrix: SparseMatrix, rows: slice, columns: slice) -> SparseMatrix:
    """Return ``matrix[rows, columns]``."""
    spans = range(matrix.shape[0])[rows], range(matrix.shape[1])[columns]
    inside, moved = None, []
    for index, span, length in zip(matrix.coordinates, spans, matrix.shape):
        if span != range(length):
            step = span.step if len(span) > 1 else 1
            index, rest = divmod(index - (span.start if span else 0), step)
            inside = mask_and(inside, (rest == 0) & (index >= 0) & (index < len(span)))
            index = namespace(index).clip(index, 0, len(span) - 1)
        moved.append(index)
    major, minor = oriented(moved, matrix.format)
    part = replace(matrix, major=major, minor=minor).keep(inside)
    shape = len(spans[0]), len(spans[1])
    return SparseMatrix.from_entries(part.data, *part.coordinates, part.kept, shape, part.format)


def join_keys(matrix: SparseMatrix, axis: int, nowhere: int, exact: bool = False) -> Array:
    """Return the entries' indices on an axis, with the negative `nowhere` for padding."""
    index, mask = matrix.coordinates[axis], counted(matrix, exact)
    return index if mask is None else namespace(index, mask).where(mask, index, nowhere)


def take_rows(matrix: SparseMatrix, rows: Array, capacity: Capacity) -> SparseMatrix:
    """Return ``matrix[rows]``."""
    stored, dtype = join_keys(matrix, 0, -1), matrix.major.dtype
    if matrix.format == "csr":
        new_rows, entries, real = join(rows, stored, capacity)
        picked = replace(matrix.pick(entries), major=new_rows.astype(dtype))
    else:
        entries, new_rows, real = join(stored, rows, capacity)
        picked = replace(matrix.pick(entries), minor=new_rows.astype(dtype))
    return replace(picked, shape=(len(rows), matrix.shape[1])).keep(real)


def put_rows(source: SparseMatrix, rows: Array, n_rows: int, format: str) -> SparseMatrix:
    """Return an empty matrix after ``matrix[rows] = source``.

    The last write to a row wins, and leaves stored zeros where earlier ones had entries.
    """
    old_rows, columns = source.coordinates
    wins = take(is_last(rows, n_rows), old_rows)
    data = namespace(wins, source.data).where(wins, source.data, 0)
    shape = n_rows, source.shape[1]
    moved = data, take(rows, old_rows), columns, source.kept
    return sum_duplicates(SparseMatrix.from_entries(*moved, shape, format))
