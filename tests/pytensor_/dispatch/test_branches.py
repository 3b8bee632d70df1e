"""An ifelse whose branches differ in shape, under a caller's ``jax.jit``."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor import ifelse

from jaxlinker.pytensor import link
from tests.pytensor_.compare import REFERENCE

x = pt.dvector("x")
part, other = ifelse(x[0] > 0, x[:2], x), ifelse(x[1] > 0, pt.exp(x[1:]), x[:1])
square = pt.outer(x, x)
COSTS = {
    "mean and variance": lambda: part.mean() + part.var() + part[-1],
    "two axes": lambda: pt.logsumexp(ifelse(x[0] > 0, square[:2, :1], square), axis=0).max(),
    "one condition twice": lambda: part @ ifelse(x[0] > 0, x[1:], pt.sin(x)),
    "two conditions": lambda: pt.concatenate([part, other]).cumsum().prod(),
    "a size": lambda: (pt.arange(ifelse(x[0] > 0, 2, 5)) * x[2]).sum(),
    "many": lambda: sum(ifelse(x[0] > k / 20, x[:2] * k, x).sum() for k in range(7)),
}


@pytest.mark.parametrize("name", COSTS)
def test_values_and_both_gradients(name):
    cost = COSTS[name]()
    outputs = [cost, pt.grad(cost, x)]
    reference = pytensor.function([x], outputs, REFERENCE)
    forms = [jax.value_and_grad(link([x], cost).jax_fn), link([x], outputs).jax_fn]
    with jax.enable_x64(True):
        for ours in map(jax.jit, forms[: 1 if name == "many" else 2]):
            for point in np.array([[0.3, -0.2, 0.9], [-0.3, 0.5, 0.9], [0.4, 0.1, 2.0]]):
                for found, expected in zip(ours(point), reference(point), strict=True):
                    np.testing.assert_allclose(found, expected, 1e-10)
