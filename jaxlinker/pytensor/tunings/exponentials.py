"""Saves exponentials: in softplus, sigmoid, logsumexp, softmax, their derivatives and checks."""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, FunctionGraph, Variable
from pytensor.scalar import basic as ps
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax

from jaxlinker.pytensor.dispatch.exponentials import Logistics, Softmaxes, WeightedLogSumExp
from jaxlinker.pytensor.rewrites.patterns import is_elementwise, is_long, op_of, replace
from jaxlinker.pytensor.versions import is_derivative

_DTYPES = ("float32", "float64")
_MIN_ROWS = 16
# For (comparison, function, bound), the least x for which it holds. Both forms are false for NaN.
_LEAST: dict[tuple[type, type, float], float] = {
    (ps.LE, Sigmoid, 1): -np.inf,
    (ps.GE, Sigmoid, 0): -np.inf,
    (ps.GE, ps.Exp, 0): -np.inf,
    # Below this the exponential rounds to zero.
    (ps.GT, ps.Exp, 0): -745.1332191019411,
}


def compare_arguments(fgraph: FunctionGraph) -> None:
    """Check a range such as ``exp(x) > 0`` by comparing x itself."""
    for node in fgraph.toposort():
        old = node.outputs[0]
        if not (is_elementwise(old) and is_long(old) and len(node.inputs) == 2):
            continue
        value, bound = node.inputs
        if isinstance(bound, Constant) and bound.data.size == 1 and is_elementwise(value):
            least = _LEAST.get((type(op_of(old)), type(op_of(value)), bound.data.item()))
            if least is not None and value.owner.inputs[0].type.dtype == "float64":
                replace(fgraph, old, pt.ge(value.owner.inputs[0], np.float64(least)))


def keep_logsumexp_whole(fgraph: FunctionGraph) -> None:
    """Replace `LogSumExp`, and its symbolic gradient if any, by one Op that returns both."""
    for node in fgraph.toposort():
        if type(node.op) is not LogSumExp or node.inputs[0].type.dtype not in _DTYPES:
            continue
        (x,), (old,) = node.inputs, node.outputs
        value, weights = WeightedLogSumExp(node.op.axis).make_node(x).outputs
        for client, _ in list(fgraph.clients[old]):
            reads_both = len(client.inputs) == 3 and client.inputs[:2] == [x, old]
            if reads_both and is_derivative(client.op, node):
                gradient = pt.mul(
                    weights, pt.expand_dims(pt.as_tensor(client.inputs[2]), node.op.axis)
                )
                replace(fgraph, client.outputs[0], gradient.astype(client.outputs[0].type.dtype))
        replace(fgraph, old, value)


def keep_softmax_whole(fgraph: FunctionGraph) -> None:
    """Replace `Softmax` and `LogSoftmax` by one Op that returns both."""
    for node in fgraph.toposort():
        if type(node.op) in (Softmax, LogSoftmax):
            (x,), (old,) = node.inputs, node.outputs
            if is_long(x) and all(x.type.shape) and x.type.dtype in _DTYPES:
                axis = range(x.type.ndim) if node.op.axis is None else node.op.axis
                op = Softmaxes(tuple(sorted(i % x.type.ndim for i in axis)))
                softmax, log_softmax = op.make_node(x).outputs
                replace(fgraph, old, log_softmax if isinstance(node.op, LogSoftmax) else softmax)


def _is_vectorised(variable: Variable) -> bool:
    """Whether this is elementwise work on enough rows that saving an exponential matters."""
    return is_elementwise(variable) and is_long(variable, _MIN_ROWS)


def _one_function(
    fgraph: FunctionGraph, condition: Variable, first: Variable, second: Variable
) -> Variable | None:
    """Return ``f(switch(condition, a, b))`` if the branches are f(a) and f(b), and else None."""
    functions = []
    while is_elementwise(first) and is_elementwise(second) and first.owner.op == second.owner.op:
        a, b = first.owner.inputs, second.owner.inputs
        if len(a) != 1 or a[0].type != b[0].type or first is second:
            break
        if len(fgraph.clients[first]) > 1 or len(fgraph.clients[second]) > 1:
            break
        functions.append(first.owner.op)
        first, second = a[0], b[0]
    if not functions:
        return None
    result = pt.switch(condition, first, second)
    for function in reversed(functions):
        result = function(result)
    return result


def switch_before_function(fgraph: FunctionGraph) -> None:
    """Move a switch inside a function that both branches apply, as in Bernoulli's density."""
    for node in fgraph.toposort():
        old = node.outputs[0]
        if isinstance(op_of(old), ps.Switch) and _is_vectorised(old):
            if (new := _one_function(fgraph, *node.inputs)) is not None:
                replace(fgraph, old, new)


def _negates(variable: Variable, other: Variable) -> bool:
    return isinstance(op_of(variable), ps.Neg) and variable.owner.inputs[0] is other


def _unsigned(x: Variable) -> tuple[Variable, Callable[[Variable, Variable], Variable]]:
    """Match x as plus or minus y. Return y, and a function that makes f(x) of f(y) and f(-y)."""
    if isinstance(op_of(x), ps.Neg):
        return x.owner.inputs[0], lambda plus, minus: minus
    if isinstance(op_of(x), ps.Switch):
        condition, first, second = x.owner.inputs
        if _negates(first, second):
            return second, lambda plus, minus: pt.switch(condition, minus, plus)
        if _negates(second, first):
            return first, lambda plus, minus: pt.switch(condition, plus, minus)
    return x, lambda plus, minus: plus


def share_logistic_exponentials(fgraph: FunctionGraph) -> None:
    """Compute softplus and sigmoid, of x and of -x, by one Op with one exponential."""
    shared: dict[Variable, list[Variable]] = {}
    for node in fgraph.toposort():
        old = node.outputs[0]
        op = op_of(old)
        if isinstance(op, Softplus | Sigmoid) and _is_vectorised(old):
            x, pick = _unsigned(node.inputs[0])
            if x.type.dtype in _DTYPES and x.type == old.type:
                if x not in shared:
                    shared[x] = Elemwise(Logistics()).make_node(x).outputs  # type: ignore[abstract]
                pair = shared[x][:2] if isinstance(op, Softplus) else shared[x][2:]
                replace(fgraph, old, pick(*pair))
