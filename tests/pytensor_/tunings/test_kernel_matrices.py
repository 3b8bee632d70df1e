"""Kernel matrices: which entries are computed, and that values and derivatives stay the same."""

import pickle

import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor.math import Dot

import jaxlinker.pytensor
from jaxlinker.pytensor.tunings.kernel_matrices import FromEntries
from jaxlinker.pytensor.tunings.overflows import evaluate_in_python
from tests.numerics.test_linalg import assert_close, normal
from tests.pytensor_.compare import REFERENCE, compile_natively

pytestmark = pytest.mark.skipif("jax.default_backend() != 'cpu'")
THETA = pt.tensor("theta", shape=(4,))
POINT = np.array([0.7, 1.3, 0.9, 0.4])
SCATTERED, GRID = normal((40, 2)), np.arange(40.0)[:, None]
cov = pm.gp.cov


def kernel(x, theta=THETA, family=cov.Matern52):
    scales = theta[:2] if x.shape[1] == 2 else theta[0]
    return theta[2] * family(x.shape[1], scales)(x) + theta[3] * pt.eye(len(x), dtype=x.dtype)


def marginal(matrix, n=40):
    logp = pm.logp(pm.MvNormal.dist(np.zeros(n), matrix), normal((n,)))
    return pm.pytensorf.rewrite_pregrad(logp)


def latent(matrix, lower=True):
    return pt.sin(pt.linalg.cholesky(matrix, lower=lower) @ normal((40,), matrix.dtype)).sum()


def weighted(matrix):
    return (matrix @ normal((40,))) @ normal((40,), seed=1)


def nodes_of(function, cls):
    return [node for node in function.maker.fgraph.toposort() if isinstance(node.op, cls)]


def entries_computed(cost, theta=THETA):
    nodes = nodes_of(compile_natively([theta], cost), FromEntries)
    return [len(np.unique(node.inputs[1].data)) for node in nodes]


def assert_agrees(cost, theta=THETA, tolerance=1e-8):
    point = POINT.astype(theta.dtype)
    wanted = pytensor.function([theta], [cost, pt.grad(cost, theta)], mode=REFERENCE)(point)
    with jax.enable_x64(True):
        function = jax.value_and_grad(jaxlinker.pytensor.link([theta], cost).jax_fn)
        assert_close(jax.jit(function)(point), wanted, tolerance)


def used_twice(matrix):
    return latent(matrix) + weighted(matrix)


@pytest.mark.parametrize(
    ("cost", "counts"),
    [
        (lambda: marginal(kernel(SCATTERED)), [820]),
        (lambda: latent(kernel(GRID)), [40]),
        (lambda: latent(kernel(GRID), lower=False), [40]),
        (lambda: used_twice(kernel(GRID)), [40]),
        (lambda: latent(kernel(SCATTERED) + pt.diag(THETA[0] * (1 + GRID[:, 0]))), [820]),
        (lambda: weighted(pt.exp(THETA[0] * normal((40, 40)))), []),
        (lambda: used_twice(pt.exp(THETA[0] * normal((40, 40)) / 9) + 9 * np.eye(40)), []),
    ],
)
def test_only_distinct_entries_that_are_read_are_computed(cost, counts):
    assert entries_computed(cost()) == counts
    assert_agrees(cost())


def test_a_kernel_whose_parts_have_other_uses_stays():
    squares = -THETA[0] * (GRID - GRID.T) ** 2
    assert entries_computed(weighted(pt.exp(squares))) == [40]
    assert entries_computed(weighted(pt.exp(squares)) + weighted(squares)) == []


def test_many_entries_in_chunks_with_second_derivatives_and_vmap():
    cost = marginal(kernel(normal((190, 2)), family=cov.ExpQuad), 190)
    assert entries_computed(cost) == [190 * 191 // 2]
    slope = pt.grad(cost, THETA)
    reference = pytensor.function([THETA], [slope, pt.grad(slope[0], THETA)], mode=REFERENCE)
    points = np.stack([POINT, POINT[::-1]])
    with jax.enable_x64(True):
        gradient = jax.grad(jaxlinker.pytensor.link([THETA], cost).jax_fn)
        got = jax.jit(jax.vmap(lambda x: jax.jvp(gradient, (x,), (np.eye(4)[0],))))(points)
    assert_close(got, [np.stack(x) for x in zip(*map(reference, points))], 1e-8)


def test_float32():
    theta = pt.tensor("theta", shape=(4,), dtype="float32")
    squares = ((GRID - GRID.T) ** 2).astype("float32")
    cost = latent(pt.exp(-theta[0] * squares) + theta[3] * pt.eye(40, dtype="float32"))
    assert entries_computed(cost, theta) == [40]
    assert_agrees(cost, theta, 1e-4)


def test_a_pickled_kernel_that_is_not_positive_definite_raises():
    function = pickle.loads(pickle.dumps(compile_natively([THETA], marginal(kernel(SCATTERED)))))
    assert np.isfinite(function(POINT))
    for factors in ([1, 1, 1, -1], [np.nan, 1, 1, 1], [1, 0, 1, 1]):
        with pytest.raises(pm.logprob.utils.ParameterValueError):
            function(POINT * factors)


def test_the_op_has_a_form_in_python():
    matrix = cov.ExpQuad(1, THETA[0])(GRID, GRID[3:] / 2)
    function = compile_natively([THETA], matrix)
    fgraph = function.maker.fgraph
    assert nodes_of(function, FromEntries)
    got = evaluate_in_python(fgraph.outputs[0], {fgraph.inputs[0]: POINT})
    wanted = matrix.eval({THETA: POINT}, mode=REFERENCE)
    assert_close([got, function(POINT)], [wanted, wanted])


X, Y = normal((40, 3)), normal((50, 3), seed=1)
V = THETA[:3]


@pytest.mark.parametrize(
    ("matrix", "is_folded"),
    [
        (lambda: cov.ExpQuad(3, V).square_dist(pt.constant(X), pt.constant(Y)), True),
        (lambda: (X * V) @ Y.T * THETA[3] + (X * V * THETA[3]).sum(1)[:, None], True),
        # These are not sums of one term for each entry of the vector.
        (lambda: (X * V) @ (Y * V).T + (X * V).sum(1)[:, None] ** 2, False),
        (lambda: (X * V) @ (Y * THETA[1:]).T + (X * V * THETA[1:]).sum(1)[:, None], False),
        (lambda: (X * V) @ (Y * V).T + (X * V**2).sum(1)[:, None] / (Y * V).sum(1), False),
    ],
)
def test_each_lengthscale_gets_a_constant_matrix(matrix, is_folded):
    assert bool(nodes_of(compile_natively([THETA], matrix()), Dot)) != is_folded
    assert_agrees(pt.cos(matrix()).sum())
