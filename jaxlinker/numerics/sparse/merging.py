"""Operations that merge entries at the same position: sums, assignments and stacking."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from jaxlinker.numerics.sparse.arrays import (
    Array,
    first_members,
    namespace,
    pair_keys,
    segment_count,
    segment_sum,
    stable_order,
    take,
)
from jaxlinker.numerics.sparse.matrix import SparseMatrix


@dataclass(frozen=True)
class Merge:
    """``np.unique`` of some entries' positions: the sorted `keys`, and the inverse as `slots`.

    If the positions are traced, `keys` is padded at its end to the number of entries.
    """

    entries: SparseMatrix
    keys: Array
    slots: Array

    @classmethod
    def of(cls, entries: SparseMatrix) -> Merge:
        """Merge entries, which need not be in the order of their major index."""
        keys = entries.keys
        xp = namespace(keys)
        if xp is np:
            return cls(entries, *np.unique(keys, return_inverse=True))
        order = stable_order(keys)
        ordered = take(keys, order)
        starts = xp.diff(ordered, prepend=-1) != 0
        ranks = xp.cumsum(starts, dtype=np.int32) - 1
        last = entries.shape[0] * entries.shape[1] - 1
        distinct = xp.full_like(keys, last).at[ranks].set(ordered)
        return cls(entries, distinct, segment_sum(ranks, order, len(keys)))

    def sums(self, part: slice = slice(None)) -> Array:
        """Return the sum of a part of the entries at each position."""
        return segment_sum(self.entries.data[part], self.slots[part], len(self.keys))

    def matrix(self, data: Array) -> SparseMatrix:
        """Return the matrix that stores `data` at the positions."""
        entries, kept = self.entries, None
        if entries.kept is not None or namespace(self.keys) is not np:
            kept = segment_count(self.slots, len(self.keys), entries.kept) > 0
        major, minor = (
            index.astype(entries.major.dtype)
            for index in divmod(self.keys, max(entries.limits[1], 1))
        )
        return SparseMatrix(data, major, minor, kept, entries.shape, entries.format)

    def latest_first(self, counted: Array | None, wanted: Array | np.bool_ | bool = True) -> Array:
        """Return the order in which SciPy's kernels for unsorted input emit the positions.

        Within a row, that is the reverse of the order in which the positions first occur.
        """
        size, (n_major, n_minor) = len(self.slots), self.entries.limits
        first = first_members(self.slots, len(self.keys), counted)
        keys = pair_keys(self.keys // max(n_minor, 1), size - first, (n_major, size + 1))
        return stable_order(keys * wanted)


def counted(matrix: SparseMatrix, exact: bool) -> Array | None:
    """Return the mask of the entries that decide the layout of a result, or None for all.

    Counting the padding too keeps a constant structure constant. It changes no value, but may
    change the order within a row, so it is not `exact`.
    """
    return matrix.kept if exact or namespace(matrix.major, matrix.minor) is not np else None


def sum_duplicates(matrix: SparseMatrix) -> SparseMatrix:
    """Return the canonical form: sorted, with one entry at a position. Zeros stay stored."""
    merge = Merge.of(matrix)
    return merge.matrix(merge.sums())


def is_last(slots: Array, length: int) -> Array:
    """Return whether no later element has the same slot."""
    from_end = first_members(slots[::-1], length)
    return take(from_end, slots) == np.arange(len(slots))[::-1]


def assigned(
    values: Array, rows: Array, columns: Array, shape: tuple[int, int], format: str
) -> SparseMatrix:
    """Return an empty matrix after ``matrix[rows, columns] = values``. The last write wins."""
    merge = Merge.of(SparseMatrix.from_entries(values, rows, columns, None, shape, format))
    wins, data = is_last(merge.slots, len(merge.keys)), merge.entries.data
    final = namespace(wins, data).where(wins, data, 0)
    return merge.matrix(segment_sum(final, merge.slots, len(merge.keys)))


def _joined(parts: Sequence[Array]) -> Array:
    return namespace(*parts).concatenate(parts)


def _joined_masks(matrices: Sequence[SparseMatrix]) -> Array | None:
    if all(matrix.kept is None for matrix in matrices):
        return None
    return _joined([matrix.present for matrix in matrices])


def _is_canonical(matrix: SparseMatrix, mask: Array | None) -> Array | np.bool_:
    keys = matrix.keys
    if namespace(keys) is np and (keys[1:] > keys[:-1]).all():
        return np.True_
    if mask is None:
        return (keys[1:] > keys[:-1]).all()
    xp = namespace(keys, mask)
    seen = xp.where(mask, keys, -1)
    highest = np.maximum.accumulate(seen) if xp is np else jax.lax.cummax(seen)
    return (~mask[1:] | (keys[1:] > highest[:-1])).all()


def combine(
    operation: Callable[[Array, Array], Array], a: SparseMatrix, b: SparseMatrix, exact: bool
) -> SparseMatrix:
    """Apply an elementwise operation that maps two zeros to zero, and store no zero.

    The operands have one shape and dtype. The result has the format of the first.
    """
    pair = [a, b.as_format(a.format)]
    entries = jax.tree.map(lambda *parts: _joined(parts), *(replace(m, kept=None) for m in pair))
    merge = Merge.of(entries)
    split = len(a.data)
    data = operation(merge.sums(slice(split)), merge.sums(slice(split, None)))
    result = merge.matrix(data)
    pair = [replace(m, kept=counted(m, exact)) for m in pair]
    unsorted = ~(_is_canonical(pair[0], pair[0].kept) & _is_canonical(pair[1], pair[1].kept))
    if namespace(unsorted) is not np or unsorted:
        result = result.pick(merge.latest_first(_joined_masks(pair), unsorted))
    return result.without_zeros()


def stack(blocks: Sequence[SparseMatrix], axes: Sequence[int], format: str) -> SparseMatrix:
    """Put each block after the one before it along `axes`: along both for a block diagonal."""
    sizes = np.array([block.shape for block in blocks])
    ends = np.where([0 in axes, 1 in axes], sizes.cumsum(0), sizes)
    offsets = (ends - sizes).tolist()
    rows, columns = (
        _joined([b.coordinates[axis].astype(int) + at[axis] for b, at in zip(blocks, offsets)])
        for axis in (0, 1)
    )
    data, shape = _joined([block.data for block in blocks]), tuple(ends[-1].tolist())
    return SparseMatrix.from_entries(data, rows, columns, _joined_masks(blocks), shape, format)
