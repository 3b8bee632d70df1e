"""Precomputes the distances in a Gaussian process's kernel matrix, whose inputs are constant."""

import math
from collections import Counter

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, FunctionGraph, Variable
from pytensor.scalar import basic as ps
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum

from jaxlinker.pytensor.rewrites.patterns import constant, is_scalar, op_of, replace
from jaxlinker.pytensor.tunings.conditioning import is_moderate
from jaxlinker.pytensor.tunings.overflows import evaluate_in_python
from jaxlinker.pytensor.values import is_dense

_SIZES = range(2**10, 2**22)
# The power to which an Op raises each input. The last holds for all further inputs.
_POWERS: dict[type, tuple[int, ...]] = {
    ps.Mul: (1,),
    ps.TrueDiv: (1, -1),
    ps.Reciprocal: (-1,),
    ps.Sqr: (2,),
    ps.Neg: (1,),
    DimShuffle: (1,),
    Dot: (1,),
    Sum: (1,),
}
# Describes a variable that is a constant array times powers of scalars: each scalar's exponent.
Monomial = dict[Variable, int]


def _is_float(variable: Variable) -> bool:
    return is_dense(variable.type) and variable.type.dtype in ("float32", "float64")


def _monomial(variable: Variable, known: dict[Variable, Monomial | None]) -> Monomial | None:
    """Return the monomial of a node's output from those of its inputs, or None if it has none."""
    op = op_of(variable)
    parts = [_lookup(x, known) for x in variable.owner.inputs]
    operands = [part for part in parts if part is not None]
    if len(operands) < len(parts) or not _is_float(variable):
        return None
    if isinstance(op, ps.Add | ps.Sub):
        return operands[0] if all(part == operands[0] for part in operands) else None
    if (powers := _POWERS.get(type(op))) is None:
        return None
    total: Counter[Variable] = Counter()
    for i, part in enumerate(operands):
        total.update({x: n * powers[min(i, len(powers) - 1)] for x, n in part.items()})
    return dict(total)


def _lookup(variable: Variable, known: dict[Variable, Monomial | None]) -> Monomial | None:
    if not _is_float(variable):
        return None
    if isinstance(variable, Constant):
        return {}
    if monomial := known.get(variable):
        return monomial
    return {variable: 1} if is_scalar(variable) else None


def factor_out_scalars(fgraph: FunctionGraph) -> None:
    """Fold sums and products of ``x / lengthscale`` into one constant matrix times a scalar."""
    known: dict[Variable, Monomial | None] = {}
    for node in fgraph.toposort():
        known[node.outputs[0]] = _monomial(node.outputs[0], known)
    for variable, scalars in reversed(known.items()):
        if not scalars or not isinstance(op_of(variable), ps.Add | ps.Sub):
            continue
        shape = variable.type.shape
        fits = len(shape) == 2 and None not in shape and math.prod(shape) in _SIZES
        if not (fits and variable in fgraph.clients):
            continue
        matrix = evaluate_in_python(
            variable, {x: np.ones((1,) * x.type.ndim, x.type.dtype) for x in scalars}
        )
        if is_moderate(matrix):
            dtype = variable.type.dtype
            scale = math.prod(
                pt.as_tensor(x).dimshuffle().astype(dtype) ** n for x, n in scalars.items()
            )
            replace(fgraph, variable, (constant(matrix) * scale).astype(dtype))
