"""The sparse matrix as a pytree."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from jaxlinker.numerics.sparse.arrays import (
    library,
    owners,
    pair_keys,
    segment_count,
    segment_sum,
    stable_order,
    take,
)


def oriented(pair: Any, format: str) -> Any:
    """Turn (row, column) into (major, minor), or back."""
    return (pair[0], pair[1]) if format == "csr" else (pair[1], pair[0])


def both(first: Any, second: Any) -> Any:
    """Return the conjunction of two masks, of which None is true everywhere."""
    return second if first is None else first if second is None else first & second


def harmless(factors: Any, kept: Any) -> Any:
    """Return `factors` without the infinities and NaNs that would multiply an absent entry."""
    if kept is None or factors.dtype.kind not in "fc":
        return factors
    xp = library(factors, kept)
    return xp.where(kept.reshape(-1, *[1] * (factors.ndim - 1)) | xp.isfinite(factors), factors, 0)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class SparseMatrix:
    """The stored entries of a CSR or CSC matrix, in their stored order.

    `major` holds each entry's row for CSR and its column for CSC, and never decreases. `minor`
    holds its other index. Entries may repeat a position, and then add up.

    Which entries a result stores often depends on the data, while XLA fixes every length. Such a
    result has spare entries, for which `kept` is false. They hold zero, at a position in range.
    """

    data: Any
    major: Any
    minor: Any
    kept: Any
    shape: tuple[int, int] = field(metadata={"static": True})
    format: str = field(metadata={"static": True})

    ndim = 2

    @classmethod
    def from_compressed(
        cls, data: Any, indices: Any, indptr: Any, shape: tuple[int, int], format: str
    ) -> SparseMatrix:
        """Return the matrix of SciPy's three arrays. Entries beyond ``indptr[-1]`` are unused."""
        if library(indptr) is np:
            used = indptr[-1]
            major = np.repeat(np.arange(len(indptr) - 1, dtype=indptr.dtype), np.diff(indptr))
            return cls(data[:used], major, indices[:used], None, shape, format)
        used = 0 if 0 in shape else len(data)
        major = owners(indptr[1:], used)
        minor = library(indices).clip(indices[:used], 0, oriented(shape, format)[1] - 1)
        matrix = cls(data[:used], major, minor, None, shape, format)
        return matrix.keep(np.arange(used, dtype=np.int32) < indptr[-1])

    @classmethod
    def from_entries(
        cls, data: Any, rows: Any, columns: Any, kept: Any, shape: tuple[int, int], format: str
    ) -> SparseMatrix:
        """Return the matrix of entries in any order, which each row or column keeps."""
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
    def coordinates(self) -> tuple[Any, Any]:
        """The row and the column of each entry."""
        return oriented((self.major, self.minor), self.format)

    @property
    def keys(self) -> Any:
        """A number for each entry's position, which grows in SciPy's canonical order."""
        return pair_keys(self.major, self.minor, self.limits)

    @property
    def places(self) -> Any:
        """Each entry's position in the flattened dense matrix."""
        return pair_keys(*self.coordinates, self.shape)

    @property
    def present(self) -> Any:
        """`kept` as an array, also where there is no spare entry."""
        return np.ones(len(self.data), bool) if self.kept is None else self.kept

    @property
    def indptr(self) -> Any:
        """SciPy's index pointer, which does not count spare entries."""
        counts = segment_count(self.major + 1, self.limits[0] + 1, self.kept)
        return library(counts).cumsum(counts, dtype=self.major.dtype)

    @property
    def T(self) -> SparseMatrix:
        other = "csc" if self.format == "csr" else "csr"
        return replace(self, shape=(self.shape[1], self.shape[0]), format=other)

    def with_data(self, data: Any) -> SparseMatrix:
        """Return other values in the same structure. Spare entries must be given zero."""
        return replace(self, data=data)

    def pick(self, positions: Any) -> SparseMatrix:
        """Return the entries at `positions`."""
        return jax.tree.map(lambda leaf: take(leaf, positions), self)

    def keep(self, mask: Any) -> SparseMatrix:
        """Return the entries for which `mask` is true, which None is for all."""
        if mask is None:
            return self
        if library(mask) is np:
            return self.pick(np.flatnonzero(mask))
        data = library(mask).where(mask, self.data, 0)
        return replace(self, data=data, kept=both(self.kept, mask))

    def without_zeros(self) -> SparseMatrix:
        """Drop stored zeros. Derivatives still pass through an entry that happens to be zero."""
        mask = self.data != 0
        if library(mask) is np:
            return replace(self, kept=None).keep(mask)
        return replace(self, kept=mask)

    def compacted(self, size: int) -> SparseMatrix:
        """Return the first `size` entries that are not spare."""
        xp = library(self.kept)
        return replace(self, kept=None).pick(owners(xp.cumsum(self.present), size))

    def scaled(self, factors: Any) -> SparseMatrix:
        """Multiply the entries by a scalar, or each by its own factor."""
        return self.with_data(self.data * harmless(factors, self.kept))

    def sorted(self) -> SparseMatrix:
        """Sort the entries of each row or column."""
        return self.pick(stable_order(self.keys))

    def as_format(self, format: str) -> SparseMatrix:
        if format == self.format:
            return self
        return self.from_entries(self.data, *self.coordinates, self.kept, self.shape, format)

    def sum(self, axis: int) -> Any:
        return segment_sum(self.data, self.coordinates[1 - axis], self.shape[1 - axis])

    def to_dense(self) -> Any:
        size = self.shape[0] * self.shape[1]
        return segment_sum(self.data, self.places, size).reshape(self.shape)
