"""Computing each exponential once, for softplus, the logistic function, logsumexp and softmax."""

from collections.abc import Callable
from typing import Any

import pytensor.tensor as pt
from pytensor.graph import FunctionGraph
from pytensor.scalar import basic as ps
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax

from jaxlinker.pytensor.dispatch.exponentials import Logistics, Softmaxes, WeightedLogSumExp
from jaxlinker.pytensor.rewrites.patterns import is_elementwise, is_long, op_of, replace
from jaxlinker.pytensor.versions import is_derivative

_DTYPES = ("float32", "float64")
_MIN_ROWS = 16


def keep_logsumexp_whole(fgraph: FunctionGraph) -> None:
    for node in fgraph.toposort():
        if type(node.op) is not LogSumExp or node.inputs[0].type.dtype not in _DTYPES:
            continue
        (x,), (old,), axis = node.inputs, node.outputs, node.op.axis
        value, weights = WeightedLogSumExp(axis)(x)
        for client, _ in list(fgraph.clients[old]):
            reads_both = len(client.inputs) == 3 and client.inputs[:2] == [x, old]
            if reads_both and is_derivative(client.op, node):
                gradient = weights * pt.expand_dims(client.inputs[2], axis)
                replace(fgraph, client.outputs[0], gradient.astype(client.outputs[0].type.dtype))
        replace(fgraph, old, value)


def keep_softmax_whole(fgraph: FunctionGraph) -> None:
    for node in fgraph.toposort():
        if type(node.op) in (Softmax, LogSoftmax):
            (x,), (old,) = node.inputs, node.outputs
            if is_long(x) and all(x.type.shape) and x.type.dtype in _DTYPES:
                axis = range(x.type.ndim) if node.op.axis is None else node.op.axis
                both = Softmaxes(tuple(sorted(i % x.type.ndim for i in axis)))(x)
                replace(fgraph, old, both[isinstance(node.op, LogSoftmax)])


def _is_vectorised(variable: Any) -> bool:
    """Whether this is elementwise work on enough rows for one exponential less to show."""
    return is_elementwise(variable) and is_long(variable, _MIN_ROWS)


def _one_function(fgraph: FunctionGraph, condition: Any, first: Any, second: Any) -> Any:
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
    result = pt.switch(condition, first, second) if functions else None
    for function in reversed(functions):
        result = function(result)
    return result


def switch_before_function(fgraph: FunctionGraph) -> None:
    """Choose the argument where both branches apply one function, as Bernoulli's density does."""
    for node in fgraph.toposort():
        old = node.outputs[0]
        if isinstance(op_of(old), ps.Switch) and _is_vectorised(old):
            if (new := _one_function(fgraph, *node.inputs)) is not None:
                replace(fgraph, old, new)


def _negates(variable: Any, other: Any) -> bool:
    return isinstance(op_of(variable), ps.Neg) and variable.owner.inputs[0] is other


def _unsigned(x: Any) -> tuple[Any, Callable[[Any, Any], Any]]:
    """Write x as plus or minus a variable. Return that, and what picks from f(it) and f(-it)."""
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
    families: dict[Any, list[Any]] = {}
    for node in fgraph.toposort():
        old, op = node.outputs[0], op_of(node.outputs[0])
        if isinstance(op, Softplus | Sigmoid) and _is_vectorised(old):
            x, pick = _unsigned(node.inputs[0])
            if x.type.dtype in _DTYPES and x.type == old.type:
                if x not in families:
                    families[x] = Elemwise(Logistics())(x)
                pair = families[x][:2] if isinstance(op, Softplus) else families[x][2:]
                replace(fgraph, old, pick(*pair))
