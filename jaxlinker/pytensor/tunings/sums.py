"""Moves work out of reductions over long vectors.

That reorders sums, so it is done in float64 only. `overflows` corrects results that are not finite.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, FunctionGraph, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as ps
from pytensor.tensor import TensorVariable
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.math import All, Dot, Max, Min, Sum
from pytensor.tensor.math import Any as AnyOf
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor

from jaxlinker.graph import toposort
from jaxlinker.pytensor.rewrites.patterns import (
    is_elementwise,
    is_long,
    is_scalar,
    op_of,
    replace,
    shuffled,
)
from jaxlinker.pytensor.tunings.overflows import if_finite
from jaxlinker.pytensor.tunings.row_groups import RowAnalysis
from jaxlinker.pytensor.tunings.statistics import (
    Factors,
    Irreducible,
    Planner,
    Reduction,
    factors_of,
    scaled,
    scatter_add,
    split_scalars,
)

_MAX_DEPTH, _MAX_TERMS = 8, 32
_EXTREME = np.float64(2.0**200)
# A term of an addition, and whether it is subtracted.
Term = tuple[TensorVariable, bool]


def _is_long_vector(variable: Variable) -> bool:
    return is_long(variable) and variable.type.ndim == 1


def _is_separable(rows: RowAnalysis, variable: Variable) -> bool:
    """Whether the terms of an addition can be summed separately with no loss of accuracy.

    The difference of two close inputs is exact, however large they are, so it must stay. A term
    that is the result of arithmetic has already been rounded at its own magnitude.
    """
    unknown = [x for x in variable.owner.inputs if rows.keys(x) is None]
    computed = all(
        is_elementwise(x) and not isinstance(op_of(x), ps.Cast | ps.Neg) for x in unknown
    )
    return computed and Planner(rows, Reduction()).separable(variable)


def _terms(rows: RowAnalysis, variable: TensorVariable) -> list[Term]:
    """Flatten nested additions and subtractions."""
    terms: list[Term] = []
    pending = [(variable, False)]
    while pending:
        x, minus = pending.pop()
        op = op_of(x) if x.type.dtype == "float64" and not is_scalar(x) else None
        room = len(terms) + len(pending) < _MAX_TERMS
        if isinstance(op, ps.Add | ps.Sub) and room and _is_separable(rows, x):
            for i, y in reversed(list(enumerate(x.owner.inputs))):
                is_subtrahend = isinstance(op, ps.Sub) and i == 1
                pending.append((y, minus != is_subtrahend))
        else:
            terms.append((x, minus))
    return terms


def _added(terms: list[Term]) -> TensorVariable:
    (total, minus), *others = terms
    total = -total.astype("float64") if minus else total.astype("float64")
    for term, minus in others:
        total = total - term if minus else total + term
    return total


def _total(rows: RowAnalysis, variable: TensorVariable, depth: int = 0) -> TensorVariable:
    """Return the sum of a vector, with what is the same in every row moved out of the sum."""
    with suppress(Irreducible):
        return Planner(rows, Reduction()).plan(variable)()
    static = variable.type.shape == (rows.length,) and variable.type.dtype == "float64"
    op = op_of(variable) if static and depth < _MAX_DEPTH else None
    inputs = variable.owner.inputs if op is not None else []

    def total(x: TensorVariable) -> TensorVariable:
        return _total(rows, x, depth + 1)

    if isinstance(op, CheckAndRaise):
        return variable.owner.op(total(inputs[0]), *inputs[1:])
    if isinstance(op, Join) and all(x.type.shape[0] for x in inputs):
        return pt.add(*(_total(RowAnalysis(x.type.shape[0]), x, depth + 1) for x in inputs))
    if isinstance(op, ps.Neg):
        return -total(inputs[0])
    if isinstance(op, ps.Switch) and is_scalar(inputs[0]):
        # A branch of unknown length must stay in the switch, which checks that length.
        if all(x.type.shape in ((1,), (rows.length,)) for x in inputs):
            return pt.switch(shuffled(inputs[0], ()), total(inputs[1]), total(inputs[2]))
    if isinstance(op, ps.Sqr) and (product := _scalar_factors(inputs[0])):
        vector, scalars = _rescaled(*product)
        return scaled(pt.sqr(vector).sum(), scalars * 2)
    if op is not None and (product := _scalar_factors(variable)):
        return scaled(total(product[0]), product[1])
    if isinstance(op, ps.Add | ps.Sub):
        terms = _terms(rows, variable)
        plans, kept = [], []
        for term, minus in terms:
            try:
                plans.append((Planner(rows, Reduction(), factorizes=False).plan(term), minus))
            except Irreducible:
                kept.append((term, minus))
        # Taking out only constants saves little, and loses digits if the rest fits them closely.
        saves = sum(not isinstance(term, Constant) for term, _ in terms) > len(kept)
        if saves and plans and any(term.type.shape == (rows.length,) for term, _ in kept):
            term, minus = kept[0]
            rest = (total(term), minus) if len(kept) == 1 else (_added(kept).sum(), False)
            return _added([rest, *((plan(), minus) for plan, minus in plans)])
    return variable.sum(dtype="float64")


def _scalar_factors(variable: Variable) -> tuple[TensorVariable, Factors] | None:
    """Return a product as a vector and its scalar factors, if it has some."""
    if not isinstance(op_of(variable), ps.Mul | ps.TrueDiv) or variable.type.dtype != "float64":
        return None
    scalars, vectors = split_scalars(factors_of(variable))
    if not scalars or not vectors or vectors[0][1]:
        return None
    return scaled(pt.cast(vectors[0][0], "float64"), vectors[1:]), scalars


def _rescaled(vector: TensorVariable, scalars: Factors) -> tuple[TensorVariable, Factors]:
    """Move a power of two from each extreme factor to the vector, to keep its squares in range."""
    rest = []
    for scalar, divides in scalars:
        x = pt.cast(scalar, "float64")
        large = abs(x) > _EXTREME
        small = (abs(x) < 1 / _EXTREME) & pt.neq(x, 0)
        size, inverse = (
            pt.switch(large, n, pt.switch(small, 1 / n, 1)) for n in (_EXTREME**3, _EXTREME**-3)
        )
        vector = vector * (inverse if divides else size)
        rest.append((x * inverse, divides))
    return vector, tuple(rest)


def _reduced(result: Variable, analysis: Callable[[int], RowAnalysis]) -> Variable:
    """Return a cheaper form of the reduction of a long vector, or raise `Irreducible`."""
    node = result.owner
    op, inputs = node.op, node.inputs
    whole = (
        isinstance(op, CAReduce) and _is_long_vector(inputs[0]) and node.outputs[0].type.ndim == 0
    )
    if whole and isinstance(op, All | AnyOf | Max | Min):
        rows = analysis(inputs[0].type.shape[0])
        keys = rows.keys(inputs[0])
        if keys is not None and rows.groups(keys) is not None:
            return node.op(rows.per_group(inputs[0], keys))
    if not all(getattr(x.type, "dtype", None) == "float64" for x in (*inputs[:2], *node.outputs)):
        raise Irreducible
    if whole and isinstance(op, Sum):
        return _total(analysis(inputs[0].type.shape[0]), inputs[0])
    if isinstance(op, Dot) and isinstance(inputs[0], Constant) and inputs[1].type.shape[1] == 1:
        matrix = inputs[0].data.T
        values = shuffled(inputs[1], [0])
        if _is_long_vector(values) and values.type.shape == matrix.shape[:1]:
            return Planner(analysis(len(matrix)), Reduction(matrix=matrix)).plan(values)()
    if isinstance(op, AdvancedIncSubtensor) and op.idx_list == (0,):
        target, values, index = inputs
        adds = not (op.set_instead_of_inc or op.ignore_duplicates) and target.type.ndim == 1
        known = isinstance(index, Constant) and index.data.dtype.kind in "iu"
        if adds and known and _is_long_vector(values) and values.type.shape == index.type.shape:
            plan = Planner(analysis(len(index.data)), Reduction(index=index)).plan(values)
            return scatter_add(target, np.unique(index.data), plan())
    raise Irreducible


def _is_row_work(variable: Variable) -> bool:
    """Whether this is work on every row, which a regrouped sum may no longer need."""
    op, first = variable.owner.op, variable.owner.inputs[:1]
    passed = isinstance(op, DimShuffle | AdvancedSubtensor | CheckAndRaise | Join)
    is_design = isinstance(op, Dot) and isinstance(first[0], Constant)
    return is_long(variable) and (is_elementwise(variable) or passed or is_design)


def _with_fallback(fgraph: FunctionGraph, old: Variable, new: Variable) -> Variable:
    """Return `new`, with `old` as its fallback if a product has moved.

    Reordering additions alone does not change which of NaN and the infinities comes out.
    """
    added = (op_of(node.outputs[0]) for node in toposort([new], list(fgraph.variables)))
    moved = any(isinstance(op, ps.Mul | ps.TrueDiv | Dot) for op in added)
    is_sum = isinstance(old.owner.op, Sum | Dot | AdvancedIncSubtensor)
    return if_finite(new, old, _is_row_work) if is_sum and moved else new


# Runs after `switch_gradient` has added its `Gate` Ops, since a branch may move out of its switch.
def shorten_reductions(fgraph: FunctionGraph) -> None:
    """Reduce over groups of rows, or over sufficient statistics, instead of over all rows."""
    analysis = cache(RowAnalysis)
    for node in fgraph.toposort():
        if node in fgraph.apply_nodes and any(map(is_long, node.inputs)):
            with suppress(Irreducible):
                new = _reduced(node.outputs[0], analysis)
                if new.owner is None or (new.owner.op, new.owner.inputs) != (node.op, node.inputs):
                    replace(fgraph, node.outputs[0], _with_fallback(fgraph, node.outputs[0], new))
