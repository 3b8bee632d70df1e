"""Matrix products with sparse operands. The operands have one dtype and shapes that fit."""

import numpy as np
from jax import lax

from jaxlinker.numerics.cpu.constant_matrix import ConstantMatrix
from jaxlinker.numerics.sparse.arrays import (
    Array,
    Capacity,
    has_constant_form,
    join,
    namespace,
    segment_sum,
    take,
)
from jaxlinker.numerics.sparse.matrix import SparseMatrix, finite_padding, mask_and
from jaxlinker.numerics.sparse.merging import Merge, counted
from jaxlinker.numerics.sparse.selection import join_keys, lookup

# A product with a wide dense matrix holds at most about this many terms at once.
_MAX_TERMS = 1 << 22


def dense_product(a: SparseMatrix, x: Array) -> Array:
    """Return the dense ``a @ x`` for a dense vector or matrix."""
    rows, columns = a.coordinates

    def multiply(block: Array) -> Array:
        if a.kept is None and has_constant_form(block, rows, columns, a.data):
            return ConstantMatrix(np.asarray(rows), np.asarray(columns), a.shape, a.data) @ block
        if namespace(block) is not np:
            block = lax.optimization_barrier(block)  # Computed once, and not for each entry.
        weights = a.data.reshape(-1, *[1] * (block.ndim - 1))
        return segment_sum(weights * finite_padding(take(block, columns), a.kept), rows, a.shape[0])

    if x.ndim == 2 and x.shape[1] == 1:
        return multiply(x[:, 0])[:, None]
    width = max(_MAX_TERMS // max(len(a.data), 1), 1)
    if x.ndim == 1 or x.shape[1] <= width:
        return multiply(x)
    if namespace(x, a.data, rows, columns) is np:
        return np.hstack([multiply(x[:, i : i + width]) for i in range(0, x.shape[1], width)])
    return lax.map(multiply, x.T, batch_size=width).T


def sparse_product(
    a: SparseMatrix, b: SparseMatrix, capacity: Capacity, exact: bool
) -> SparseMatrix:
    """Return ``a @ b`` in the format of `a`, with no stored zero."""
    b = b.as_format(a.format)
    if a.format == "csc":
        return sparse_product(b.T, a.T, capacity, exact).T
    from_a, from_b, real = join(join_keys(a, 1, -1, exact), join_keys(b, 0, -2, exact), capacity)
    left, right = a.pick(from_a).keep(real), b.pick(from_b).keep(real)
    terms = finite_padding(left.data, right.kept) * finite_padding(right.data, left.kept)
    shape = a.shape[0], b.shape[1]
    merge = Merge.of(SparseMatrix(terms, left.major, right.minor, None, shape, "csr"))
    order = merge.latest_first(mask_and(counted(left, exact), counted(right, exact)))
    return merge.matrix(merge.sums()).pick(order).without_zeros()


def sampled_product(
    x: Array | SparseMatrix,
    y: Array | SparseMatrix,
    rows: Array,
    columns: Array,
    capacity: Capacity,
) -> Array:
    """Return ``(x @ y.T)[rows, columns]`` without forming the product. Either may be sparse."""
    if not isinstance(x, SparseMatrix):
        if isinstance(y, SparseMatrix):
            return sampled_product(y, x, columns, rows, capacity)
        return (take(x, rows) * take(y, columns)).sum(1, dtype=x.dtype)
    samples, entries, real = join(rows, join_keys(x, 0, -1), capacity)
    left = x.pick(entries).keep(real)
    inner, columns = left.coordinates[1], take(columns, samples)
    if not isinstance(y, SparseMatrix):
        terms = left.scaled(take(y.ravel(), columns.astype(int) * y.shape[1] + inner)).data
    else:
        # Only where both store an entry is there a term, even if the other is infinite.
        shared = lookup(y.with_data(y.present.astype(np.int32)), columns, inner) > 0
        factors = finite_padding(lookup(y, columns, inner), left.kept)
        terms = finite_padding(left.data, shared) * factors
    return segment_sum(terms, samples, len(rows))
