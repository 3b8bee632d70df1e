"""Precomputes the distances in a Gaussian process's kernel matrix, whose inputs are constant."""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.scalar import basic as ps
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum

from jaxlinker.graph.protocols import Port
from jaxlinker.pytensor.rewrites.patterns import constant, is_scalar, op_of, replace
from jaxlinker.pytensor.tunings.conditioning import is_moderate
from jaxlinker.pytensor.tunings.overflows import evaluate_in_python
from jaxlinker.pytensor.values import is_dense

_SIZES = range(2**6, 2**23)
_MAX_TOTAL_SIZE = 2**24
_VECTOR_LENGTHS = range(2, 9)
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


class _Monomial(NamedTuple):
    """Describes a constant array times powers of scalars, and of at most one short vector.

    The vector runs along `axis`. If that is None, the array is a sum over the vector's entries.
    """

    powers: dict[Variable, int]
    axis: int | None = None

    @property
    def vectors(self) -> list[Variable]:
        return [x for x in self.powers if not is_scalar(x)]


_Known = dict[Variable, _Monomial | None]


def _is_float(variable: Variable) -> bool:
    return is_dense(variable.type) and variable.type.dtype in ("float32", "float64")


def _monomial(variable: Variable, known: _Known) -> _Monomial | None:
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
    axes, sums = set(), []
    for i, part in enumerate(operands):
        power = powers[min(i, len(powers) - 1)]
        total.update({x: n * power for x, n in part.powers.items()})
        if part.axis is not None:
            axes.add(_moved_axis(variable.owner, i, part.axis))
        elif part.vectors:
            sums.append(power)
    result = _Monomial(dict(total), next(iter(axes), None))
    is_linear = len(axes) + len(sums) <= 1 and sums in ([], [1])
    return result if is_linear and len(result.vectors) <= 1 else None


def _moved_axis(node: Apply, position: int, axis: int) -> int | None:
    """Return where an input's axis is in the output, or None if the node sums over it."""
    op = node.op
    if isinstance(op, DimShuffle):
        return op.new_order.index(axis)
    if isinstance(op, Dot):
        return axis if axis == position else None
    if isinstance(op, Sum):
        return None if op.axis is None or axis in op.axis else axis - sum(i < axis for i in op.axis)
    return axis


def _lookup(variable: Variable, known: _Known) -> _Monomial | None:
    if not _is_float(variable):
        return None
    if isinstance(variable, Constant):
        return _Monomial({})
    monomial = known.get(variable)
    if monomial and monomial.powers and not (monomial.vectors and is_scalar(variable)):
        return monomial
    lengths = {axis: n for axis, n in enumerate(variable.type.shape) if n != 1}
    is_short = len(lengths) <= 1 and all(n in _VECTOR_LENGTHS for n in lengths.values())
    return _Monomial({variable: 1}, next(iter(lengths), None)) if is_short else None


def _expanded(variable: Variable, monomial: _Monomial) -> Variable | None:
    """Return `variable` as a sum of constant matrices times scalars, unless those are extreme."""
    dtype, vectors = variable.type.dtype, monomial.vectors
    count = math.prod(n for x in vectors for n in x.type.shape)
    if vectors and min(variable.type.shape) <= 2 * count:
        return None
    if count * math.prod(variable.type.shape) > _MAX_TOTAL_SIZE:
        return None
    terms = []
    for entry in range(count):
        values: dict[Port, np.ndarray] = {
            x: np.ones(x.type.shape, x.type.dtype) for x in monomial.powers
        }
        for x in vectors:  # The terms of all other entries vanish.
            values[x].flat[np.arange(count) != entry] = 0 if monomial.powers[x] > 0 else np.inf
        with np.errstate(all="ignore"):
            matrix = evaluate_in_python(variable, values)
        if not is_moderate(matrix):
            return None
        factors = (
            (pt.as_tensor(x).flatten()[entry] if x in vectors else pt.as_tensor(x).dimshuffle(), n)
            for x, n in monomial.powers.items()
        )
        terms.append(constant(matrix) * math.prod(x.astype(dtype) ** n for x, n in factors))
    return pt.add(*terms).astype(dtype) if vectors else terms[0].astype(dtype)


def factor_out_scalars(fgraph: FunctionGraph) -> None:
    """Fold sums and products of ``x / lengthscale`` into a constant matrix for each lengthscale."""
    known: _Known = {}
    for node in fgraph.toposort():
        known[node.outputs[0]] = _monomial(node.outputs[0], known)
    for variable, monomial in reversed(known.items()):
        if not (monomial and monomial.powers and isinstance(op_of(variable), ps.Add | ps.Sub)):
            continue
        shape = variable.type.shape
        fits = len(shape) == 2 and None not in shape and math.prod(shape) in _SIZES
        if fits and monomial.axis is None and variable in fgraph.clients:
            if (expanded := _expanded(variable, monomial)) is not None:
                replace(fgraph, variable, expanded)
