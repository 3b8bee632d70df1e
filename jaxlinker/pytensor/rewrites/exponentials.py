"""Computing each exponential once, for softplus, the logistic function and logsumexp."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import pytensor.tensor as pt
import scipy.special
from pytensor.graph import Apply, Op
from pytensor.scalar import basic as ps
from pytensor.scalar.math import Sigmoid, Softplus
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.special import LogSumExp
from pytensor.tensor.symbolic import FusibleSymbolicOpDerivative

from jaxlinker.dispatch import masked
from jaxlinker.dispatch.registry import Lowering, jax_funcify
from jaxlinker.numerics import exponentials
from jaxlinker.pytensor.rewrites.patterns import is_elementwise, is_long, op_of, replace, tuning

_DTYPES = ("float32", "float64")


class Logistics(ps.ScalarOp):
    """Softplus of x and of -x, and then the logistic function of each."""

    nin, nout = 1, 4

    def resolve_dtypes(self, dtypes: Any) -> Any:
        return dtypes, dtypes * 4

    def impl(self, x: Any) -> Any:
        return np.logaddexp(0, x), np.logaddexp(0, -x), *scipy.special.expit([x, -x])


class WeightedLogSumExp(Op):
    """Logsumexp, and its gradient."""

    __props__ = ("axis",)

    def __init__(self, axis: tuple[int, ...]) -> None:
        self.axis = axis

    def _kept(self, shape: Any) -> tuple[Any, ...]:
        return tuple(n for i, n in enumerate(shape) if i not in self.axis)

    def make_node(self, x: Any) -> Any:
        return Apply(self, [x], [x.type.clone(shape=self._kept(x.type.shape))(), x.type()])

    def infer_shape(self, node: Any, shapes: Any) -> Any:
        return [self._kept(shapes[0]), shapes[0]]

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        with jax.core.eval_context(), jax.enable_x64(True):
            results = exponentials.logsumexp(jax.numpy.asarray(inputs[0]), self.axis)
        for cell, result in zip(outputs, results):
            cell[0] = np.array(result)


@jax_funcify.register(Logistics)
def lower_logistics(op: Logistics) -> Lowering:
    return Lowering(exponentials.logistics)


@jax_funcify.register(WeightedLogSumExp)
def lower_weighted_logsumexp(op: WeightedLogSumExp) -> Lowering:
    def of_masked(x: masked.Masked) -> tuple[Any, Any]:
        if x.axis not in op.axis:
            value, weights = exponentials.logsumexp(x.data, op.axis)
            axis = x.axis - sum(i < x.axis for i in op.axis)
            return masked.Masked(value, x.mask, axis), masked.Masked(weights, x.mask, x.axis)
        value, weights = exponentials.logsumexp(x.filled(-np.inf), op.axis)
        rows = masked.select(weights, x.mask.ravel(), x.axis)
        return value, masked.Masked(rows.data, x.mask, x.axis)

    return Lowering(lambda x: exponentials.logsumexp(x, op.axis), masked=of_masked)


# Before PyTensor writes logsumexp out, whose derivative would then pass through the maximum.
@tuning(position=1.9)
def keep_logsumexp_whole(fgraph: Any) -> None:
    for node in fgraph.toposort():
        if type(node.op) is not LogSumExp or node.inputs[0].type.dtype not in _DTYPES:
            continue
        (x,), (old,), axis = node.inputs, node.outputs, node.op.axis
        value, weights = WeightedLogSumExp(axis)(x)
        for client, _ in list(fgraph.clients[old]):
            is_derivative = isinstance(client.op, FusibleSymbolicOpDerivative)
            if is_derivative and len(client.inputs) == 3 and client.inputs[:2] == [x, old]:
                gradient = weights * pt.expand_dims(client.inputs[2], axis)
                replace(fgraph, client.outputs[0], gradient.astype(client.outputs[0].type.dtype))
        replace(fgraph, old, value)


def _one_function(fgraph: Any, condition: Any, first: Any, second: Any) -> Any:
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


@tuning(position=99.92)
def switch_before_function(fgraph: Any) -> None:
    """Choose the argument where both branches apply one function, as Bernoulli's density does."""
    for node in fgraph.toposort():
        old = node.outputs[0]
        if isinstance(op_of(old), ps.Switch) and is_elementwise(old) and is_long(old):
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


# After the tunings of sums, which see through Ops with one output only.
@tuning(position=99.98)
def share_logistic_exponentials(fgraph: Any) -> None:
    families: dict[Any, list[Any]] = {}
    for node in fgraph.toposort():
        old, op = node.outputs[0], op_of(node.outputs[0])
        if isinstance(op, Softplus | Sigmoid) and is_elementwise(old) and is_long(old):
            x, pick = _unsigned(node.inputs[0])
            if x.type.dtype in _DTYPES and x.type == old.type:
                if x not in families:
                    families[x] = Elemwise(Logistics())(x)
                pair = families[x][:2] if isinstance(op, Softplus) else families[x][2:]
                replace(fgraph, old, pick(*pair))
