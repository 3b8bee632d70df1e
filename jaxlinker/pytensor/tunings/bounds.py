"""Parameter checks that need not evaluate the function whose range they test."""

import math

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, FunctionGraph
from pytensor.scalar import basic as ps
from pytensor.scalar.math import Sigmoid

from jaxlinker.pytensor.rewrites.patterns import is_elementwise, is_long, op_of, replace

# By comparison, function and bound: the argument from which on it holds. It fails for NaN too.
_LEAST = {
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
            if least is not None and (x := value.owner.inputs[0]).type.dtype == "float64":
                replace(fgraph, old, pt.ge(x, np.float64(least)))
