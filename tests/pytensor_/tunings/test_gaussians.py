"""The Gaussian rewrites: where they apply, and that values and gradients stay the same."""

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular

import jaxlinker.pytensor
from tests.numerics.test_linalg import assert_close, normal, positive
from tests.pytensor_.compare import REFERENCE, compare, compile_natively

slow = pytest.mark.slow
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


@pytest.mark.parametrize("rows", [(), pytest.param((3,), marks=slow)])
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
        pytest.param(lambda factor, white: factor[1, 0], marks=slow),
        lambda factor, white: (white**2).sum(1)[1],
        pytest.param(lambda factor, white: pt.log(pt.diag(factor))[:2].sum(), marks=slow),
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


@pytest.mark.parametrize("columns", [1, pytest.param(2, marks=slow)])
def test_distances_become_a_constant_times_a_power_of_the_lengthscale(columns):
    scale = pt.dscalar("scale")
    squares = pm.gp.cov.ExpQuad(columns, scale).square_dist(
        pt.constant(normal((40, columns))), None
    )
    outputs = [squares, pt.grad(pt.cos(squares).sum(), scale)]
    wanted = pytensor.function([scale], outputs, mode=REFERENCE)(0.7)
    assert_close(compile_natively([scale], outputs)(0.7), wanted)
    nodes = compile_natively([scale], squares).maker.fgraph.apply_nodes
    assert sum(40 in node.outputs[0].type.shape for node in nodes) == 2  # A product and a clip.


def test_a_positive_definite_solve_of_an_input_reads_its_upper_triangle():
    a, b = pt.dmatrix("a"), normal((N,))
    compare([a], pt.linalg.solve(a, b, assume_a="pos"), [COVARIANCE.T])


@pytest.mark.parametrize(
    ("total", "columns"),
    [
        (pt.sum, N + 1),
        (lambda logp: (logp * np.arange(50)).sum(), 50),
        pytest.param(lambda logp: logp, 50, marks=slow),
    ],
)
def test_many_rows_are_summarised_where_only_their_total_counts(total, columns):
    factor, mean = pt.tensor("factor", shape=(N, N)), pt.tensor("mean", shape=(N,))
    logp = total(pm.logp(pm.MvNormal.dist(mean, chol=factor), 1e4 + normal((50, N))))
    args = np.tril(COVARIANCE), 1e4 + normal((N,))
    ours = compile_natively([factor, mean], logp)
    [solve] = (n for n in ours.maker.fgraph.apply_nodes if isinstance(n.op, SolveTriangular))
    assert solve.outputs[0].type.shape == (N, columns)
    assert_close(ours(*args), pytensor.function([factor, mean], logp, mode=REFERENCE)(*args))
