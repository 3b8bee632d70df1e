"""Writes a sum of weighted data, such as the lags of several channels, as a matrix product.

XLA's CPU backend stores each term's share of the gradient before it sums it. The product's gradient
is one pass over the data.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, FunctionGraph, Variable
from pytensor.scalar import basic as ps
from pytensor.tensor import TensorVariable
from pytensor.tensor.math import Sum

from jaxlinker.pytensor.rewrites.patterns import (
    MIN_ROWS,
    constant,
    is_elementwise,
    op_of,
    replace,
    shuffled,
)

_MIN_TERMS = 4


class _Term(NamedTuple):
    data: np.ndarray
    weights: TensorVariable


def _term(fgraph: FunctionGraph, variable: Variable) -> _Term | None:
    """Match data that nothing else reads, times weights that are each shared by many rows."""
    if not isinstance(op_of(variable), ps.Mul) or len(fgraph.clients[variable]) > 1:
        return None
    dtype, shape, factors = variable.type.dtype, variable.type.shape, variable.owner.inputs
    data = [x for x in factors if isinstance(x, Constant) and x.type.shape == shape]
    others = [x for x in factors if x not in data]
    if len(data) != 1 or len(fgraph.clients[data[0]]) > 1:
        return None
    if any(x.type.dtype != dtype or None in x.type.shape for x in others):
        return None
    weights = pt.as_tensor(pt.mul(*others) if others[1:] else others[0])
    count = math.prod(weights.type.shape)
    # A sum with scalar weights gains nothing.
    is_shared = 1 < count <= math.prod(shape) / MIN_ROWS
    return _Term(data[0].data.astype(dtype), weights) if is_shared else None


def _product(terms: list[_Term], order: list[int]) -> TensorVariable:
    """Return the sum with its axes in `order`, by one product for each entry of the weights."""
    shape, count = terms[0].data.shape, math.prod(terms[0].weights.type.shape)
    data = np.stack([term.data.transpose(order).reshape(count, -1) for term in terms], 1)
    weights = pt.stack([term.weights.reshape((count, 1)) for term in terms], 2)
    return (weights @ constant(data)).reshape([shape[axis] for axis in order])


def _keep_order(fgraph: FunctionGraph, start: Variable, order: list[int]) -> None:
    """Do the elementwise work and sums that follow `start` with their axes in `order` too."""
    moved, back = {start}, np.argsort(order).tolist()
    for node in fgraph.toposort():
        large = [x for x in node.inputs if x.type == start.type and not isinstance(x, Constant)]
        if not (large and moved.issuperset(large)):
            continue
        old = node.outputs[0]
        if is_elementwise(old):
            new = shuffled(node.op(*(shuffled(x, order) for x in node.inputs)), back)
            moved.add(new)
        elif isinstance(node.op, Sum) and node.op.axis is not None:
            total = node.op.clone(axis=tuple(sorted(back[axis] for axis in node.op.axis)))
            kept = [axis for axis in order if axis not in node.op.axis]
            new = shuffled(total(shuffled(large[0], order)), np.argsort(kept).tolist())
        else:
            continue
        replace(fgraph, old, new)


def _terms(fgraph: FunctionGraph, total: Variable) -> dict[Variable, _Term]:
    """Return the most terms of a sum whose weights have one shape."""
    groups: dict[tuple[int, ...], dict[Variable, _Term]] = defaultdict(dict)
    for x in total.owner.inputs:
        if x.type == total.type and (term := _term(fgraph, x)) is not None:
            groups[term.weights.type.shape][x] = term
    return max(groups.values(), key=len, default={})


def stack_weighted_data(fgraph: FunctionGraph) -> None:
    for node in fgraph.toposort():
        total = node.outputs[0]
        if not (total in fgraph.clients and is_elementwise(total)):
            continue
        if not isinstance(op_of(total), ps.Add) or total.type.dtype not in ("float32", "float64"):
            continue
        if len(terms := _terms(fgraph, total)) < _MIN_TERMS:
            continue
        sizes = next(iter(terms.values())).weights.type.shape
        order = sorted(range(len(sizes)), key=lambda axis: sizes[axis] == 1)
        product = shuffled(_product(list(terms.values()), order), np.argsort(order).tolist())
        rest = [x for x in node.inputs if x not in terms]
        replace(fgraph, total, pt.add(product, *rest) if rest else product)
        _keep_order(fgraph, product, order)
