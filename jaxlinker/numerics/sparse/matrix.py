"""The sparse matrix as a pytree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlinker.numerics.sparse.arrays import (
    Array,
    namespace,
    pair_keys,
    segment_count,
    segment_ids,
    segment_sum,
    stable_order,
    take,
)

T = TypeVar("T")


def oriented(pair: Sequence[T], format: str) -> tuple[T, T]:
    """Turn (row, column) into (major, minor), or back."""
    return (pair[0], pair[1]) if format == "csr" else (pair[1], pair[0])


def mask_and(first: Array | None, second: Array | None) -> Array | None:
    """Return ``first & second``, where None stands for a mask that is true everywhere."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def finite_padding(factors: Array, kept: Array | None) -> Array:
    """Zero the infinities and NaNs of `factors` outside `kept`, so that padding stays zero."""
    if kept is None or factors.dtype.kind not in "fc":
        return factors
    xp = namespace(factors, kept)
    return xp.where(kept.reshape(-1, *[1] * (factors.ndim - 1)) | xp.isfinite(factors), factors, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseMatrix:
    """The stored entries of a CSR or CSC matrix, in their stored order.

    `major` holds each entry's row for CSR and its column for CSC, and never decreases. `minor`
    holds its other index. Entries may repeat a position, and then add up.

    Which entries a result stores often depends on the data, while XLA fixes every length. Such a
    result is padded with entries for which `kept` is false. They hold zero, at a position in range.
    """

    data: Array
    major: Array
    minor: Array
    kept: Any  # A boolean array, or None if there is no padding.
    shape: tuple[int, int] = field(metadata={"static": True})
    format: str = field(metadata={"static": True})

    ndim = 2

    @classmethod
    def from_compressed(
        cls, data: Array, indices: Array, indptr: Array, shape: tuple[int, int], format: str
    ) -> SparseMatrix:
        """Return the matrix of SciPy's three arrays. Entries beyond ``indptr[-1]`` are unused."""
        major: Array
        if namespace(indptr) is np:
            used = indptr[-1]
            major = np.repeat(np.arange(len(indptr) - 1, dtype=indptr.dtype), np.diff(indptr))
            return cls(data[:used], major, indices[:used], None, shape, format)
        used = 0 if 0 in shape else len(data)
        major = segment_ids(indptr[1:], used)
        minor = namespace(indices).clip(indices[:used], 0, oriented(shape, format)[1] - 1)
        matrix = cls(data[:used], major, minor, None, shape, format)
        return matrix.keep(np.arange(used, dtype=np.int32) < indptr[-1])

    @classmethod
    def from_entries(
        cls,
        data: Array,
        rows: Array,
        columns: Array,
        kept: Array | None,
        shape: tuple[int, int],
        format: str,
    ) -> SparseMatrix:
        """Return the matrix of COO entries, which keep their order within a row or column."""
        dtype = np.int32 if max(shape) <= np.iinfo(np.int32).max else np.int64
        major, minor = oriented((rows.astype(dtype), columns.astype(dtype)), format)
        order = stable_order(major) if 0 not in shape else np.zeros(0, np.int32)
        return cls(data, major, minor, kept, shape, format).pick(order)

    @property
    def dtype(self) -> np.dtype:
        return self.data.dtype

    @property
    def limits(self) -> tuple[int, int]:
        """The lengths of the major and the minor axis."""
        return oriented(self.shape, self.format)

    @property
    def coordinates(self) -> tuple[Array, Array]:
        """The row and the column of each entry."""
        return oriented((self.major, self.minor), self.format)

    @property
    def keys(self) -> Array:
        """A number for each entry's position, which grows in SciPy's canonical order."""
        return pair_keys(self.major, self.minor, self.limits)

    @property
    def places(self) -> Array:
        """Each entry's position in the flattened dense matrix."""
        return pair_keys(*self.coordinates, self.shape)

    @property
    def present(self) -> Array:
        """`kept` as an array, also where there is no padding."""
        return np.ones(len(self.data), bool) if self.kept is None else self.kept

    @property
    def indptr(self) -> Array:
        """SciPy's index pointer, which does not count padding."""
        counts = segment_count(self.major + 1, self.limits[0] + 1, self.kept)
        return namespace(counts).cumsum(counts, dtype=self.major.dtype)

    @property
    def T(self) -> SparseMatrix:
        other = "csc" if self.format == "csr" else "csr"
        return replace(self, shape=(self.shape[1], self.shape[0]), format=other)

    def with_data(self, data: Array) -> SparseMatrix:
        """Return other values in the same structure. Padding must be given zero."""
        return replace(self, data=data)

    def pick(self, positions: Array) -> SparseMatrix:
        """Return the entries at `positions`."""
        return jax.tree.map(lambda leaf: take(leaf, positions), self)

    def keep(self, mask: Array | None) -> SparseMatrix:
        """Return the entries for which `mask` is true, or all of them for None."""
        if mask is None:
            return self
        if namespace(mask) is np:
            return self.pick(np.flatnonzero(mask))
        data = namespace(mask).where(mask, self.data, 0)
        return replace(self, data=data, kept=mask_and(self.kept, mask))

    def without_zeros(self) -> SparseMatrix:
        """Drop stored zeros. Derivatives still pass through an entry that happens to be zero."""
        mask = self.data != 0
        if namespace(mask) is np:
            return replace(self, kept=None).keep(mask)
        return replace(self, kept=mask)

    def compacted(self, size: int) -> SparseMatrix:
        """Return the first `size` entries that are not padding."""
        xp = namespace(self.kept)
        return replace(self, kept=None).pick(segment_ids(xp.cumsum(self.present), size))

    def scaled(self, factors: Array) -> SparseMatrix:
        """Multiply the entries by a scalar, or each by its own factor."""
        return self.with_data(self.data * finite_padding(factors, self.kept))

    def sorted(self) -> SparseMatrix:
        """Sort the entries of each row or column."""
        return self.pick(stable_order(self.keys))

    def as_format(self, format: str) -> SparseMatrix:
        if format == self.format:
            return self
        return self.from_entries(self.data, *self.coordinates, self.kept, self.shape, format)

    def sum(self, axis: int) -> Array:
        return segment_sum(self.data, self.coordinates[1 - axis], self.shape[1 - axis])

    def to_dense(self) -> Array:
        size = self.shape[0] * self.shape[1]
        return segment_sum(self.data, self.places, size).reshape(self.shape)
