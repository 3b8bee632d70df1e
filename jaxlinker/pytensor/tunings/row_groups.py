"""Finds groups of rows in which a long vector is equal, whatever the parameters are.

In ``exp(a[index])`` and ``gammaln(counts + alpha)`` the constants have few distinct values. Rows
that agree in all such constants form a group, and the vector need only be computed once per group.
"""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from pytensor.graph import Constant, Variable
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import AdvancedSubtensor

from jaxlinker.pytensor.rewrites.patterns import constant, is_elementwise, is_scalar, op_of

T = TypeVar("T")

# Grouping pays if there are at most this many groups per row.
MAX_SHARE = 0.5
_MAX_KEYS = 16


class Key(NamedTuple):
    """A constant with an entry for each row, to group by. It is either an index or data."""

    constant: Constant
    is_index: bool


Keys = frozenset[Key]


class Groups(NamedTuple):
    """`labels` has the group of each row, and `rows` one row of each group."""

    labels: np.ndarray
    rows: np.ndarray

    def totals(self, columns: np.ndarray) -> np.ndarray:
        """Return the sums of a matrix's rows within each group."""
        return np.stack([np.bincount(self.labels, column) for column in columns.T], axis=1)


def design_product(variable: Variable) -> tuple[Constant, Variable] | None:
    """Match ``design @ coefficients`` with a constant design matrix, and return the two."""
    if isinstance(op_of(variable), DimShuffle) and tuple(variable.owner.op.new_order) == (0,):
        product = variable.owner.inputs[0]
        if isinstance(op_of(product), Dot) and isinstance(product.owner.inputs[0], Constant):
            return tuple(product.owner.inputs) if product.type.shape[1] == 1 else None
    return None


def constant_times(matrix: np.ndarray, column: Variable) -> TensorVariable:
    """Return ``matrix @ column`` as a `Dot` node, which later tunings look for."""
    return Dot().make_node(constant(matrix), column).outputs[0]


def _gather_indices(variable: Variable) -> list[Constant] | None:
    """Return the indices of a gather, if all are constant integers."""
    op = op_of(variable)
    if not isinstance(op, AdvancedSubtensor) or any(isinstance(i, slice) for i in op.idx_list):
        return None
    indices = variable.owner.inputs[1:]
    known = all(isinstance(i, Constant) and i.data.dtype.kind in "iu" for i in indices)
    return indices if known else None


def _bottom_up(variable: Variable, found: dict[Variable, T], visit: Callable[[Variable], T]) -> T:
    """Visit the elementwise ancestors of a vector, inputs first, and memoize in `found`."""
    stack = [variable]
    while stack:
        top = stack.pop()
        if top in found:
            continue
        parts = top.owner.inputs if is_elementwise(top) and not is_scalar(top) else ()
        if missing := [part for part in parts if part not in found]:
            stack += [top, *missing]
        else:
            found[top] = visit(top)
    return found[variable]


def _seems_distinct(data: np.ndarray) -> bool:
    """Whether a sample, which is quicker to sort, shows that there are too many distinct rows."""
    # If each row had one duplicate, the sample would hold some 200 such pairs.
    size = 20 * math.isqrt(len(data))
    if 4 * size > len(data):
        return False
    sample = data[np.random.default_rng(0).choice(len(data), size, replace=False)]
    return len(np.unique(sample.reshape(size, -1)[:, :1])) > size - 50


class RowAnalysis:
    """Finds and caches the keys and groups of a graph's vectors of one length."""

    def __init__(self, length: int) -> None:
        self.length = length
        self._keys: dict[Variable, Keys | None] = {}
        self._groups: dict[Keys, Groups | None] = {}
        self._shortened: dict[Keys, dict[Variable, Variable]] = {}

    def keys(self, variable: Variable) -> Keys | None:
        """Return the constants by which a vector's rows differ, or None if they differ by more."""
        return _bottom_up(variable, self._keys, self._own_keys)

    def _own_keys(self, variable: Variable) -> Keys | None:
        if is_scalar(variable):
            return frozenset()
        if variable.type.shape != (self.length,):
            return None
        if isinstance(variable, Constant):
            return frozenset([Key(variable, False)])
        if indices := _gather_indices(variable):
            return frozenset(Key(index, True) for index in indices if not is_scalar(index))
        if product := design_product(variable):
            return frozenset([Key(product[0], False)])
        if not is_elementwise(variable):
            return None
        keys: Keys = frozenset()
        for part in variable.owner.inputs:
            if (more := self._keys[part]) is None:
                return None
            keys |= more
        return keys if len(keys) <= _MAX_KEYS else None

    def groups(self, keys: Keys) -> Groups | None:
        """Return the groups of rows that agree in `keys`, or None if there are too many."""
        if keys not in self._groups:
            failed = (some for some, groups in self._groups.items() if groups is None)
            hopeless = any(some <= keys for some in failed) or any(
                _seems_distinct(key.constant.data) for key in keys
            )
            self._groups[keys] = None if hopeless else self._partition(keys)
        return self._groups[keys]

    def _partition(self, keys: Keys) -> Groups | None:
        labels = np.zeros(self.length, "int64")
        for key in keys:
            for column in key.constant.data.reshape(self.length, -1).T:
                # Compare floats by their bits, which tell 0 from -0 and make NaN equal to NaN.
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
        return Groups(labels, rows)

    def per_group(self, variable: Variable, keys: Keys) -> Variable:
        """Rebuild a vector with one entry for each group of `keys`, which must include its own."""
        groups = self.groups(keys)
        assert groups is not None
        found = self._shortened.setdefault(keys, {})

        def visit(x: Variable) -> Variable:
            if is_scalar(x):
                return x
            if isinstance(x, Constant):
                return constant(x.data[groups.rows])
            if product := design_product(x):
                return constant_times(product[0].data[groups.rows], product[1]).dimshuffle(0)
            if is_elementwise(x):
                return x.owner.op(*(found[part] for part in x.owner.inputs))
            source, *indices = x.owner.inputs
            indices = list(map(visit, indices))
            return source if selects_all(source, indices[0].data) else x.owner.op(source, *indices)

        return _bottom_up(variable, found, visit)


def selects_all(vector: Variable, index: np.ndarray) -> bool:
    """Whether ``vector[index]`` is the vector itself."""
    return vector.type.shape == index.shape and np.array_equal(index, np.arange(len(index)))
