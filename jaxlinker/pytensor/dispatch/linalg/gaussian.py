"""The Op that the tunings put in place of the Cholesky factor in a Gaussian log density."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op, Variable
from pytensor.graph.op import OutputStorageType

from jaxlinker.dispatch import jax_funcify
from jaxlinker.lowering.values import Known
from jaxlinker.numerics.linalg.gaussian import gaussian_terms, with_inverse
from jaxlinker.pickles import Portable


class GaussianTerms(Portable, Op):
    """`gaussian_terms` of a matrix and some columns, or `with_inverse` of them."""

    __props__ = ("inverse",)

    def __init__(self, inverse: bool) -> None:
        self.inverse = inverse

    def make_node(self, *inputs: Variable) -> Apply:
        a, b = (x.type for x in inputs)
        outputs = [pt.scalar(dtype=a.dtype), pt.vector(dtype=a.dtype, shape=b.shape[1:])]
        return Apply(self, inputs, [*outputs, a(), b()] if self.inverse else outputs)

    def perform(self, node: Apply, inputs: Sequence[Known], outputs: OutputStorageType) -> None:
        with jax.enable_x64(True), jax.core.eval_context():
            results = lower_gaussian_terms(self)(*map(jnp.asarray, inputs))
        for cell, result in zip(outputs, results):
            cell[0] = np.array(result)


@jax_funcify.register(GaussianTerms)
def lower_gaussian_terms(op: GaussianTerms) -> Callable[..., Sequence[jax.Array]]:
    return with_inverse if op.inverse else gaussian_terms
