"""Simplifies range checks such as ``exp(x) > 0`` to a comparison of x, with no exponential."""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, FunctionGraph
from pytensor.scalar import basic as ps
from pytensor.scalar.math import Sigmoid

from jaxlinker.pytensor.rewrites.patterns import is_elementwise, is_long, op_of, replace

# For (comparison, function, bound), the least x for which it holds. Both forms are false for NaN.
_LEAST: dict[tuple[type, type, float], float] = {
    (ps.LE, Sigmoid, 1): -math.inf,
    (ps.GE, Sigmoid, 0): -math.inf,
    (ps.GE, ps.Exp, 0): -math.inf,
    # Below this the exponential rounds to zero.
    (ps.GT, ps.Exp, 0): -745.1332191019411,
}


def compare_arguments(fgraph: FunctionGraph) -> None:
    for node in fgraph.toposort():
        old = node.outputs[0]
        if not (is_elementwise(old) and is_long(old) and len(node.inputs) == 2):
            continue
        value, bound = node.inputs
        if isinstance(bound, Constant) and bound.data.size == 1 and is_elementwise(value):
            least = _LEAST.get((type(op_of(old)), type(op_of(value)), bound.data.item()))
            if least is not None and value.owner.inputs[0].type.dtype == "float64":
                replace(fgraph, old, pt.ge(value.owner.inputs[0], np.float64(least)))
