"""Which rows of a long vector must be equal, because the constants behind them are.

In ``exp(a[group])`` and ``gammaln(counts + alpha)`` the constants have few distinct values. Rows
that agree in all of them form a cell, and the vector need only be computed once for each cell.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from pytensor.graph import Constant
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor

from jaxlinker.pytensor.rewrites.patterns import constant, is_elementwise, is_scalar, op_of

# Cells pay if there are at most this many for each row.
MAX_SHARE = 0.5
_MAX_KEYS = 16


class Key(NamedTuple):
    """A constant with an entry for each row."""

    constant: Any
    is_index: bool


Keys = frozenset[Key]


class Cells(NamedTuple):
    """The cell of each row, and one row of each cell."""

    labels: np.ndarray
    rows: np.ndarray

    def totals(self, columns: np.ndarray) -> np.ndarray:
        """Return the sums of a matrix's rows within each cell."""
        return np.stack([np.bincount(self.labels, column) for column in columns.T], axis=1)


def design(variable: Any) -> tuple[Any, Any] | None:
    """Return the constant matrix and the column whose product is this vector, if it is one."""
    if isinstance(op_of(variable), DimShuffle) and tuple(variable.owner.op.new_order) == (0,):
        product = variable.owner.inputs[0]
        if isinstance(op_of(product), Dot) and isinstance(product.owner.inputs[0], Constant):
            return tuple(product.owner.inputs) if product.type.shape[1] == 1 else None
    return None


def _gather_indices(variable: Any) -> list[Any] | None:
    op = op_of(variable)
    if not isinstance(op, AdvancedSubtensor) or any(isinstance(i, slice) for i in op.idx_list):
        return None
    indices = variable.owner.inputs[1:]
    known = all(isinstance(i, Constant) and i.data.dtype.kind in "iu" for i in indices)
    return indices if known else None


def _bottom_up(variable: Any, found: dict[Any, Any], visit: Callable[[Any], Any]) -> Any:
    """Fill `found` for a vector and the vectors that it is an elementwise function of."""
    stack = [variable]
    while stack:
        top = stack[-1]
        parts = top.owner.inputs if is_elementwise(top) and not is_scalar(top) else ()
        if top not in found and (missing := [part for part in parts if part not in found]):
            stack.extend(missing)
        elif stack.pop() not in found:
            found[top] = visit(top)
    return found[variable]


def _seems_distinct(data: np.ndarray) -> bool:
    """Whether a sample, which is quicker to sort, shows that there are too many distinct rows."""
    # If each row had a twin, some 200 pairs of them would be drawn.
    size = 20 * math.isqrt(len(data))
    if 4 * size > len(data):
        return False
    sample = data[np.random.default_rng(0).choice(len(data), size, replace=False)]
    return len(np.unique(sample.reshape(size, -1)[:, :1])) > size - 50


class Rows:
    """The analysis of vectors of one length."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._keys: dict[Any, Keys | None] = {}
        self._cells: dict[Keys, Cells | None] = {}
        self._shortened: dict[Keys, dict[Any, Any]] = {}

    def keys(self, variable: Any) -> Keys | None:
        """Return the constants that tell a vector's rows apart, or None if anything else does."""
        return _bottom_up(variable, self._keys, self._own_keys)

    def _own_keys(self, variable: Any) -> Keys | None:
        if is_scalar(variable):
            return frozenset()
        if variable.type.shape != (self.length,):
            return None
        if isinstance(variable, Constant):
            return frozenset([Key(variable, False)])
        if indices := _gather_indices(variable):
            return frozenset(Key(index, True) for index in indices if not is_scalar(index))
        if product := design(variable):
            return frozenset([Key(product[0], False)])
        if not is_elementwise(variable):
            return None
        parts: list[Any] = [self._keys[part] for part in variable.owner.inputs]
        keys = None if None in parts else frozenset().union(*parts)
        return keys if keys is not None and len(keys) <= _MAX_KEYS else None

    def cells(self, keys: Keys) -> Cells | None:
        """Return the cells of rows that agree in `keys`, or None if there are too many."""
        if keys not in self._cells:
            hopeless = any(cells is None and some <= keys for some, cells in self._cells.items())
            hopeless = hopeless or any(_seems_distinct(key.constant.data) for key in keys)
            self._cells[keys] = None if hopeless else self._partition(keys)
        return self._cells[keys]

    def _partition(self, keys: Keys) -> Cells | None:
        labels = np.zeros(self.length, "int64")
        for key in keys:
            for column in key.constant.data.reshape(self.length, -1).T:
                # By their bits, which tell 0 from -0 and find one NaN equal to another.
                bits = column.view(f"u{column.itemsize}") if column.dtype.kind == "f" else column
                values, codes = np.unique(bits, return_inverse=True)
                if labels.any():
                    values, codes = np.unique(labels * len(values) + codes, return_inverse=True)
                if len(values) > MAX_SHARE * self.length:
                    return None
                labels = codes
        rows = np.unique(labels, return_index=True)[1]
        if len(keys) > 1:
            # A set has no order, and the same graph must always give the same program.
            labels, rows = np.argsort(np.argsort(rows))[labels], np.sort(rows)
        return Cells(labels, rows)

    def in_cells(self, variable: Any, keys: Keys) -> Any:
        """Return a vector with one entry for each cell of `keys`, which include its own."""
        cells, found = self.cells(keys), self._shortened.setdefault(keys, {})
        assert cells is not None

        def visit(x: Any) -> Any:
            if is_scalar(x):
                return x
            if isinstance(x, Constant):
                return constant(x.data[cells.rows])
            if product := design(x):
                return Dot()(constant(product[0].data[cells.rows]), product[1]).dimshuffle(0)
            if is_elementwise(x):
                return x.owner.op(*(found[part] for part in x.owner.inputs))
            source, *indices = x.owner.inputs
            indices = list(map(visit, indices))
            return source if is_whole(source, indices[0].data) else x.owner.op(source, *indices)

        return _bottom_up(variable, found, visit)


def is_whole(vector: Any, index: np.ndarray) -> bool:
    """Whether ``vector[index]`` is the vector itself."""
    return vector.type.shape == index.shape and np.array_equal(index, np.arange(len(index)))
