"""The Gaussian rewrites: where they apply, and that values and gradients stay the same."""

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky

import jaxlinker.pytensor
from tests.numerics.test_linalg import assert_close, normal, positive
from tests.pytensor_.compare import REFERENCE, compile_natively

N = 4
COVARIANCE = np.tril(positive((N, N))) + np.triu(normal((N, N)), 1)


def densities(rows):
    """A weighted log density of some rows, as PyMC writes it."""
    cov, mean = pt.tensor("cov", shape=(N, N)), pt.tensor("mean", shape=(N,))
    logp = pm.logp(pm.MvNormal.dist(mean, cov), normal((*rows, N)))
    logp = (logp * (2 + normal(rows, seed=1) if rows else 1)).sum()
    return [cov, mean], pm.pytensorf.rewrite_pregrad(logp)


def factors_of(function):
    return sum(isinstance(node.op, Cholesky) for node in function.maker.fgraph.apply_nodes)


@pytest.mark.parametrize("rows", [(), (3,)])
def test_density_and_both_kinds_of_gradient(rows):
    inputs, logp = densities(rows)
    outputs, args = [logp, *pt.grad(logp, inputs)], (COVARIANCE, normal((N,), seed=2))
    wanted = pytensor.function(inputs, outputs, mode=REFERENCE)(*args)
    value, with_gradient = compile_natively(inputs, logp), compile_natively(inputs, outputs)
    assert factors_of(value) == factors_of(with_gradient) == 0
    assert_close(with_gradient(*args), wanted)
    assert_close(value(*args), wanted[0])
    with pytest.raises(pm.logprob.utils.ParameterValueError):
        value(-COVARIANCE, args[1])
    with jax.enable_x64(True):
        function = jax.jit(jax.value_and_grad(jaxlinker.pytensor.link(inputs, logp).jax_fn, (0, 1)))
        assert_close(function(*args), wanted)
        assert function(-COVARIANCE, args[1])[0] == -np.inf


@pytest.mark.parametrize(
    "other",
    [
        lambda factor, white: factor[1, 0],
        lambda factor, white: (white**2).sum(1)[1],
        lambda factor, white: pt.log(pt.diag(factor))[:2].sum(),
    ],
)
def test_a_factor_with_other_uses_stays(other):
    cov = pt.tensor("cov", shape=(N, N))
    factor = pt.linalg.cholesky(cov)
    white = pt.linalg.solve_triangular(factor, normal((N, 2)), lower=True)
    cost = (white**2).sum() + pt.log(pt.diag(factor)).sum() + other(factor, white)
    for outputs in ([cost], [cost, pt.grad(cost, cov)]):
        ours = compile_natively([cov], outputs)
        assert factors_of(ours) == 1
        assert_close(
            ours(COVARIANCE), pytensor.function([cov], outputs, mode=REFERENCE)(COVARIANCE)
        )
