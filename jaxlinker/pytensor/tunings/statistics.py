"""Computes sums over long vectors from sufficient statistics of their constant data.

Two kinds of term need no pass over the rows. One is equal within each group of rows (see
`row_groups`), up to a constant weight. The other is a product of *linear* vectors: sums of constant
columns, with coefficients that are equal within groups. The squared residual
``(y - a[index] - b[index] * x) ** 2`` is one. If a group's constant columns have the factorization
QR, then the few rows of R give the same inner products as the group's own rows. Where the data have
a large mean, R loses half as many digits as sums of squares would, and `conditioning` says when
that is still too many.

Both vectors of a product are multiplied by the square root of its constant weights. R is rounded at
the magnitude of its columns, so a row of small weight must be small in every column.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, Op, Variable
from pytensor.scalar import basic as ps
from pytensor.tensor import TensorVariable

from jaxlinker.pytensor.rewrites.patterns import constant, is_scalar, op_of, shuffled
from jaxlinker.pytensor.tunings import conditioning
from jaxlinker.pytensor.tunings.row_groups import (
    MAX_SHARE,
    Groups,
    Key,
    Keys,
    RowAnalysis,
    constant_times,
    design_product,
    selects_all,
)

# Builds the graph of a sum. Building waits until every part of the sum is known to be reducible.
Plan = Callable[[], TensorVariable]
# An operand of a product, and whether it divides instead of multiplying.
Factor = tuple[Variable, bool]
Factors = tuple[Factor, ...]
# Factors that are constant vectors.
Data = tuple[tuple[Constant, bool], ...]

_ADDITIVE = (ps.Add, ps.Sub, ps.Neg)
_PRODUCTS = (ps.Mul, ps.TrueDiv)
_MAX_VISITS = 150
_MAX_FACTORIZATION_FLOPS = 2e9
# Zeros in R are replaced by this share of their column's magnitude, so that an infinite parameter
# gives an infinite result and not NaN.
_NEGLIGIBLE = 1e-100
# Caches `Planner.separable`, which a symbolic gradient asks many times.
_SEPARABLE: WeakKeyDictionary[RowAnalysis, dict[tuple[Variable, Data, Data], bool]]
_SEPARABLE = WeakKeyDictionary()


class Irreducible(Exception):
    """The sum cannot be computed without a pass over its rows."""


@dataclass(frozen=True)
class Reduction:
    """How a vector is summed: whole, by a scatter-add at `index`, or as ``matrix.T @ vector``."""

    index: Constant | None = None
    matrix: np.ndarray | None = None

    @property
    def keys(self) -> Keys:
        return frozenset() if self.index is None else frozenset([Key(self.index, True)])

    def collect(
        self, values: TensorVariable, weights: np.ndarray, groups: Groups
    ) -> TensorVariable:
        """Return the weighted sum of `values`, whose last axis runs over the groups.

        `weights` has a further axis, for the columns of `matrix`. A sum by index has an entry for
        each distinct index, in ascending order.
        """
        if self.matrix is not None:
            flat = weights.reshape(-1, weights.shape[-1]).T
            return constant_times(flat, values.reshape((flat.shape[1], 1)))
        if not (weights == 1).all():
            values = values * constant(weights[..., 0])
        if self.index is None:
            return values.sum()
        values = values.sum(axis=0) if values.type.ndim == 2 else values
        distinct, places = np.unique(self.index.data[groups.rows], return_inverse=True)
        return scatter_add(constant(np.zeros(len(distinct))), places, values)


def scatter_add(target: TensorVariable, index: np.ndarray, values: Variable) -> TensorVariable:
    return target + values if selects_all(target, index) else target[constant(index)].inc(values)


def factors_of(variable: Variable) -> Factors:
    """Return the operands of a product or a quotient."""
    divides = isinstance(op_of(variable), ps.TrueDiv)
    return tuple((x, divides and i == 1) for i, x in enumerate(variable.owner.inputs))


def scaled(value: TensorVariable, factors: Factors) -> TensorVariable:
    """Multiply or divide `value` by each factor in turn."""
    for factor, divides in factors:
        value = value / factor if divides else value * factor
    return value


def split_scalars(factors: Factors) -> tuple[Factors, Factors]:
    """Return the factors that have one element, as scalars, and the others."""
    scalars = tuple((shuffled(x, ()), divides) for x, divides in factors if is_scalar(x))
    return scalars, tuple(factor for factor in factors if not is_scalar(factor[0]))


def _split_data(factors: Factors) -> tuple[Data, Factors]:
    """Return the factors that are constant vectors, and the others."""
    data = tuple(
        (x, divides) for x, divides in factors if isinstance(x, Constant) and not is_scalar(x)
    )
    return data, tuple(f for f in factors if f not in data)


@dataclass(frozen=True)
class _Columns:
    """Constant columns: `matrix`, or a column of ones, times the constant vectors `factors`."""

    factors: Data
    matrix: Constant | None = None

    def values(self, length: int, matrix: np.ndarray | None = None) -> np.ndarray:
        matrix = matrix if self.matrix is None else self.matrix.data
        column = np.ones((length, 1))
        for x, divides in self.factors:
            column = _weighted(column, x.data, divides)
        return column if matrix is None else _weighted(matrix, column[:, 0])


def _weighted(columns: np.ndarray, weights: np.ndarray, divides: bool = False) -> np.ndarray:
    """Multiply or divide each row by its weight. Refuse results near overflow or underflow."""
    try:
        with np.errstate(all="raise"):
            values = columns / weights[:, None] if divides else columns * weights[:, None]
    except FloatingPointError:
        raise Irreducible from None
    if not conditioning.is_moderate(values):
        raise Irreducible
    return values


def _totals(columns: np.ndarray, groups: Groups) -> np.ndarray:
    """Sum within groups. A second pass corrects the rounding error, which grows with the rows."""
    counts = np.bincount(groups.labels)[:, None]
    means = groups.totals(columns) / counts
    return means * counts + groups.totals(columns - means[groups.labels])


def r_factors(columns: np.ndarray, groups: Groups) -> np.ndarray:
    """Return the R of each group's QR factorization, with the axes (row of R, group, column)."""
    width = columns.shape[1]
    counts = np.bincount(groups.labels)
    order = np.argsort(groups.labels, kind="stable")
    starts = np.cumsum(counts) - counts
    result = np.empty((len(counts), width, width))
    # Groups of similar size are padded with rows of zeros, and factored together.
    sizes = np.ceil(np.log2(np.maximum(counts, width)))
    for size in np.unique(sizes):
        (chosen,) = np.nonzero(sizes == size)
        offsets = np.arange(max(counts[chosen].max(), width))
        rows = order.take(starts[chosen, None] + offsets, mode="clip")
        used = offsets < counts[chosen, None]
        result[chosen] = np.linalg.qr(columns[rows] * used[..., None], mode="r")
    floor = _NEGLIGIBLE * abs(result).max(axis=1, keepdims=True)
    return np.where(result == 0, floor, result).transpose(1, 0, 2)


# Blocks of columns that are factorized together. Beside a single linear vector stand the weights
# of the reduction, under the key None.
_Blocks = dict[_Columns | None, np.ndarray]


@dataclass
class _LinearParts:
    """What `Planner._linear` has found in some linear vectors."""

    columns: _Blocks = field(default_factory=dict)
    # The coefficients of the columns, which must be equal within groups.
    factors: list[Factor] = field(default_factory=list)
    # The data that multiply a whole vector.
    weights: list[tuple[Constant, bool]] = field(default_factory=list)
    # Each addition, with the data that multiply it.
    sums: list[tuple[Variable, Data]] = field(default_factory=list)
    # The columns that are added with no coefficient, as observations are.
    added: set[_Columns] = field(default_factory=set)


class Planner:
    """Finds a `Plan` for one sum, or raises `Irreducible`. It uses QR only if it `factorizes`."""

    def __init__(self, rows: RowAnalysis, reduction: Reduction, factorizes: bool = True) -> None:
        self.rows, self.reduction, self.factorizes = rows, reduction, factorizes
        self._visits = 0

    def plan(self, variable: Variable, outer: Factors = ()) -> Plan:
        """Plan the sum of a vector times the `outer` factors."""
        keys = self._visit(variable)
        op = op_of(variable) if variable.type.dtype == "float64" else None
        data, factors = _split_data((*outer, (variable, False)))
        # Keep the terms together if a function of the data multiplies them: they may cancel in
        # just those rows where it is huge.
        scaled_by_data = not all(key.is_index for key in self._keys(_split_data(outer)[1]))
        whole = scaled_by_data or not self._has_data(op, keys)
        if whole and self.rows.groups(self._keys(factors)) is not None:
            return self._by_groups(data, factors)
        try:
            return self._by_parts(variable, op, outer)
        except Irreducible:
            return self._by_groups(data, factors)

    def _has_data(self, op: Op | None, keys: Keys) -> bool:
        """Whether this is arithmetic on data, whose terms may each have fewer groups than it."""
        arithmetic = isinstance(op, (*_ADDITIVE, *_PRODUCTS, ps.Sqr))
        return arithmetic and not all(key.is_index for key in keys)

    def _visit(self, variable: Variable) -> Keys:
        """Return a vector's keys, and count the call against the limit on the search."""
        self._visits += 1
        keys = self.rows.keys(variable)
        if keys is None or self._visits > _MAX_VISITS or variable.type.numpy_dtype.kind == "c":
            raise Irreducible
        return keys

    def _keys(self, factors: Factors) -> Keys:
        return self.reduction.keys.union(*(self.rows.keys(x) or () for x, _ in factors))

    def _groups(self, keys: Keys) -> Groups:
        groups = self.rows.groups(keys)
        if groups is None:
            raise Irreducible
        return groups

    def _is_linear(self, variable: Variable) -> bool:
        """Whether to expand a vector into constant columns, rather than group by its keys."""
        if variable.type.dtype != "float64" or is_scalar(variable):
            return False
        if design_product(variable):
            return True
        return self._has_data(op_of(variable), self._visit(variable))

    def _operands(self, variable: Variable) -> tuple[list[Variable], Factors]:
        """Return the linear operands of a product, and the others."""
        factors = factors_of(variable)
        linear = [x for x, divides in factors if not divides and self._is_linear(x)]
        return linear, tuple((x, divides) for x, divides in factors if divides or x not in linear)

    def _weights(self, data: Data) -> np.ndarray:
        return _Columns(data).values(self.rows.length)[:, 0]

    def _data(self, factors: Factors, weights: np.ndarray) -> list[np.ndarray]:
        """Return the data that some vectors are computed from, on rows of nonzero weight."""
        keys = [key for key in self._keys(factors) if not key.is_index]
        rows = slice(None) if weights.all() else weights != 0
        return [key.constant.data[rows] for key in keys] if weights.any() else []

    def _refuse_fill_values(self, factors: Factors, weights: np.ndarray) -> None:
        if any(map(conditioning.has_fill_values, self._data(factors, weights))):
            raise Irreducible

    def separable(self, variable: Variable, data: Data = (), inner: Data = ()) -> bool:
        """Whether the terms of an addition can be summed separately with no loss of accuracy.

        Its rows are weighted by `data`, and multiplied by `inner` before they are squared.
        """
        known = _SEPARABLE.setdefault(self.rows, {})
        key = (variable, data, inner)
        if key not in known:
            sizes = np.sqrt(abs(self._weights(data))) * abs(self._weights(inner))
            unsafe = any(
                conditioning.is_nearly_constant(x) or conditioning.has_fill_values(x)
                for x in self._data(((variable, False),), sizes)
            )
            planner = Planner(self.rows, Reduction())
            known[key] = not unsafe and planner._leaves_residuals(variable, sizes)
        return known[key]

    def _leaves_residuals(self, variable: Variable, sizes: np.ndarray) -> bool:
        """Whether the data that a linear vector adds cannot be fitted almost exactly."""
        found = _LinearParts()
        try:
            self._linear(variable, (), found)
            keys = self._keys(tuple(found.factors))
            if not found.added or not all(key.is_index for key in keys):
                return True
            groups = self._groups_to_factor(found)
        except Irreducible:  # Not linear: the plain graph too rounds at the size of the terms.
            return True
        starts = np.cumsum([0, *(block.shape[1] for block in found.columns.values())])
        weighted = _weighted(np.hstack(list(found.columns.values())), sizes)
        whole = r_factors(weighted, groups).transpose(1, 0, 2)
        return all(
            conditioning.leaves_a_residual(whole, np.bincount(groups.labels, sizes != 0), start)
            for columns, start in zip(found.columns, starts)
            if columns in found.added
        )

    def _by_parts(self, variable: Variable, op: Op | None, outer: Factors) -> Plan:
        """Plan a sum from the operands of the Op that makes the vector."""
        if is_scalar(variable):
            raise Irreducible
        if isinstance(op, _ADDITIVE):
            terms = [self.plan(x, outer) for x in variable.owner.inputs]
            data, _ = _split_data(outer)
            self._refuse_fill_values(outer, self._weights(data))
            if not self.separable(variable, data):
                raise Irreducible
            return lambda: variable.owner.op(*(term() for term in terms))
        if isinstance(op, ps.Switch) and is_scalar(condition := variable.owner.inputs[0]):
            first, second = (self.plan(x, outer) for x in variable.owner.inputs[1:])
            return lambda: pt.switch(shuffled(condition, ()), first(), second())
        if isinstance(op, ps.Sqr):
            return self._by_qr(variable.owner.inputs * 2, outer)
        if op is not None and design_product(variable):
            return self._by_qr([variable], outer)
        if not isinstance(op, _PRODUCTS):
            raise Irreducible
        linear, others = self._operands(variable)
        if not linear:
            return self._by_groups(*_split_data((*outer, *others)))
        if len(linear) == 1:
            return self.plan(linear[0], (*outer, *others))
        return self._by_qr(linear, (*outer, *others))

    def _by_groups(self, data: Data, factors: Factors) -> Plan:
        """Plan a sum of `factors` that are equal within groups, weighted by `data`."""
        keys = self._keys(factors)
        groups = self._groups(keys)
        weights = _totals(_Columns(data).values(self.rows.length, self.reduction.matrix), groups)
        return lambda: self._collect(constant(np.ones(len(groups.rows))), factors, weights, keys)

    def _per_group(self, factors: Factors, keys: Keys) -> Factors:
        return tuple((self.rows.per_group(x, keys), divides) for x, divides in factors)

    def _collect(
        self, values: TensorVariable, factors: Factors, weights: np.ndarray, keys: Keys
    ) -> TensorVariable:
        scalars, vectors = split_scalars(factors)
        values = scaled(values, self._per_group(vectors, keys))
        return scaled(self.reduction.collect(values, weights, self._groups(keys)), scalars)

    def _by_qr(self, vectors: Sequence[Variable], outer: Factors) -> Plan:
        """Plan the sum of a product of one or two linear vectors."""
        if not self.factorizes or len(vectors) + (self.reduction.matrix is not None) > 2:
            raise Irreducible
        data, factors = _split_data(outer)
        parts = [_LinearParts() for _ in vectors]
        builders = [self._linear(x, (), part, outermost=True) for x, part in zip(vectors, parts)]
        columns = parts[0].columns
        if columns.keys() != parts[-1].columns.keys():  # One may be huge where the other is zero.
            raise Irreducible
        data += tuple(factor for part in parts for factor in part.weights)
        weights = self._weights(data)
        self._refuse_fill_values((*outer, *((x, False) for x in vectors)), weights)
        roots = np.sqrt(abs(weights))
        signs = np.where(weights < 0, -1.0, 1.0)
        found = _LinearParts({name: _weighted(block, roots) for name, block in columns.items()})
        if len(vectors) == 1:
            other = _Columns(()).values(self.rows.length, self.reduction.matrix)
            if conditioning.has_fill_values(other * (weights != 0)[:, None]):
                raise Irreducible
            found.columns[None] = _weighted(other, signs * roots)
        elif (weights < 0).any():  # Group the rows by the sign of their weight too.
            factors += ((constant(signs if (weights > 0).any() else -1.0), False),)
        found.factors += [*factors, *(factor for part in parts for factor in part.factors)]
        keys = self._keys(tuple(found.factors))
        groups = self._groups_to_factor(found)
        ends = np.cumsum([block.shape[1] for block in found.columns.values()])
        if len(groups.rows) * ends[-1] > MAX_SHARE * self.rows.length:
            raise Irreducible
        if not all(self.separable(x, data, inner) for part in parts for x, inner in part.sums):
            raise Irreducible

        def build() -> TensorVariable:
            whole = r_factors(np.hstack(list(found.columns.values())), groups)
            blocks = dict(zip(found.columns, np.split(whole, ends[:-1], axis=2)))
            values = builders[0](blocks, keys)
            if len(vectors) == 2:
                is_square = vectors[0] is vectors[1]
                values = values * (values if is_square else builders[1](blocks, keys))
            return self._collect(values, factors, blocks.get(None, np.ones((1, 1, 1))), keys)

        return build

    def _groups_to_factor(self, found: _LinearParts) -> Groups:
        width = sum(block.shape[1] for block in found.columns.values())
        if self.rows.length * width**2 > _MAX_FACTORIZATION_FLOPS:
            raise Irreducible
        return self._groups(self._keys(tuple(found.factors)))

    def _linear(
        self, variable: Variable, data: Data, found: _LinearParts, outermost: bool = False
    ) -> Callable[[_Blocks, Keys], TensorVariable]:
        """Expand ``variable * data`` into constant columns and coefficients, recorded in `found`.

        Return a function that rebuilds it with the rows of R in place of those columns. The
        constant factors of an `outermost` vector are left out, and recorded as weights.
        """
        linear = self._is_linear(variable)
        op = op_of(variable) if linear else None
        product = design_product(variable) if linear else None
        if isinstance(op, _ADDITIVE):
            terms = [self._linear(x, data, found) for x in variable.owner.inputs]
            found.sums.append((variable, data))
            bare, _ = _split_data(tuple((x, False) for x in variable.owner.inputs))
            found.added.update(_Columns((*data, factor)) for factor in bare)
            return lambda blocks, keys: variable.owner.op(*(term(blocks, keys) for term in terms))
        inner: list[Variable] = []
        others: Factors = () if product else ((variable, False),)
        if isinstance(op, _PRODUCTS):
            inner, others = self._operands(variable)
            if len(inner) > 1:
                raise Irreducible
        more, factors = _split_data(others)
        found.factors.extend(factors)
        if outermost:
            found.weights.extend(more)
            more = ()
        columns = _Columns((*data, *more), product[0] if product else None)
        rest = self._linear(inner[0], columns.factors, found, outermost) if inner else None
        if rest is None and columns not in found.columns:
            found.columns[columns] = columns.values(self.rows.length)

        def build(blocks: _Blocks, keys: Keys) -> TensorVariable:
            if rest is not None:
                value = rest(blocks, keys)
            elif product:
                *shape, width = blocks[columns].shape
                value = constant_times(blocks[columns].reshape(-1, width), product[1])
                value = value.reshape(shape)
            else:
                value = constant(blocks[columns][..., 0])
            return scaled(value, self._per_group(factors, keys))

        return build
