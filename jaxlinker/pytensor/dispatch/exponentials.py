"""Ops that compute several results from one exponential. `tunings.exponentials` inserts them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
import scipy.special
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.op import OutputStorageType
from pytensor.scalar import basic as ps

from jaxlinker.lowering import masked
from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import Known
from jaxlinker.numerics import exponentials
from jaxlinker.pickles import Portable
from jaxlinker.pytensor.versions import ResolvesDtypes

Length = TypeVar("Length")  # Static in `make_node`, and symbolic in `infer_shape`.


class Logistics(ResolvesDtypes, ps.ScalarOp):
    """Softplus of x and of -x, and then the logistic function of each."""

    nin, nout = 1, 4

    def resolve_dtypes(self, dtypes: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return dtypes, dtypes * 4

    def impl(self, x: float) -> tuple[float, ...]:
        return np.logaddexp(0, x), np.logaddexp(0, -x), *scipy.special.expit([x, -x])


class AlongAxes(Portable, Op):
    """Applies `function`, which has two results, along the axes `axis` of its one input."""

    __props__ = ("axis",)
    function: Callable[..., tuple[jax.Array, jax.Array]]

    def __init__(self, axis: tuple[int, ...]) -> None:
        self.axis = axis

    def _shapes(self, shape: Sequence[Length]) -> list[Sequence[Length]]:
        return [shape, shape]

    def make_node(self, *inputs: Variable) -> Apply:
        [x] = inputs
        return Apply(self, [x], [x.type.clone(shape=s)() for s in self._shapes(x.type.shape)])

    def infer_shape(self, node: Apply, shapes: list[Sequence[Length]]) -> list[Sequence[Length]]:
        return self._shapes(shapes[0])

    def perform(self, node: Apply, inputs: Sequence[Known], outputs: OutputStorageType) -> None:
        with jax.core.eval_context(), jax.enable_x64(True):
            results = self.function(jax.numpy.asarray(inputs[0]), self.axis)
        for cell, result in zip(outputs, results):
            cell[0] = np.array(result)


class WeightedLogSumExp(AlongAxes):
    """Logsumexp, and its gradient."""

    function = staticmethod(exponentials.logsumexp)

    def _shapes(self, shape: Sequence[Length]) -> list[Sequence[Length]]:
        return [tuple(n for i, n in enumerate(shape) if i not in self.axis), shape]


class Softmaxes(AlongAxes):
    """Softmax, and its logarithm."""

    function = staticmethod(exponentials.softmaxes)


@jax_funcify.register(Softmaxes)
def lower_softmaxes(op: Softmaxes) -> Lowering:
    return Lowering(lambda x: exponentials.softmaxes(x, op.axis))


@jax_funcify.register(Logistics)
def lower_logistics(op: Logistics) -> Lowering:
    return Lowering(exponentials.logistics)


@jax_funcify.register(WeightedLogSumExp)
def lower_weighted_logsumexp(op: WeightedLogSumExp) -> Lowering:
    def of_masked(x: masked.Masked) -> tuple[jax.Array | masked.Masked, masked.Masked]:
        if x.axis not in op.axis:
            value, weights = exponentials.logsumexp(x.data, op.axis)
            axis = x.axis - sum(i < x.axis for i in op.axis)
            return masked.Masked(value, x.mask, axis), masked.Masked(weights, x.mask, x.axis)
        value, weights = exponentials.logsumexp(x.filled(-np.inf), op.axis)
        rows = masked.select(weights, x.mask.ravel(), x.axis)
        return value, masked.Masked(rows.data, x.mask, x.axis)

    return Lowering(lambda x: exponentials.logsumexp(x, op.axis), masked=of_masked)
