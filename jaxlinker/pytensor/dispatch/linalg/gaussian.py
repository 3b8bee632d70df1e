"""The Op that our rewrites put in the place of a Gaussian log density's Cholesky factor."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Op

from jaxlinker.dispatch import jax_funcify
from jaxlinker.numerics.linalg.gaussian import gaussian_terms, with_inverse
from jaxlinker.pickles import Portable


class GaussianTerms(Portable, Op):
    """`gaussian_terms` of a matrix and some columns, or `with_inverse` of them."""

    __props__ = ("inverse",)

    def __init__(self, inverse: bool) -> None:
        self.inverse = inverse

    def make_node(self, a: Any, b: Any) -> Apply:
        outputs = [pt.scalar(dtype=a.dtype), pt.vector(dtype=a.dtype, shape=b.type.shape[1:])]
        return Apply(self, [a, b], [*outputs, a.type(), b.type()] if self.inverse else outputs)

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        with jax.enable_x64(True), jax.core.eval_context():
            results = lower_gaussian_terms(self)(*map(jnp.asarray, inputs))
        for cell, result in zip(outputs, results):
            cell[0] = np.array(result)


@jax_funcify.register(GaussianTerms)
def lower_gaussian_terms(op: GaussianTerms) -> Callable:
    return with_inverse if op.inverse else gaussian_terms
