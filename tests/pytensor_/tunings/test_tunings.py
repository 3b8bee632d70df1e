"""Each tuning against the plain graph: values, both kinds of gradient, and values not finite."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph import FunctionGraph
from pytensor.raise_op import CheckAndRaise

from jaxlinker.pytensor import link
from jaxlinker.pytensor.rewrites.patterns import is_long
from tests.pytensor_.compare import before

N = 600
RNG = np.random.default_rng(0)
# One group has a single row, two have none, and one is also named from the end.
GROUP = np.r_[RNG.integers(9, size=N - 3), 10, -12, -11]
X, Y = RNG.normal(size=(2, N))
DESIGN = RNG.normal(size=(N, 3))
COUNTS, FLAGS = RNG.poisson(4, N), RNG.integers(2, size=N)
POINT = RNG.normal(size=30)
PLAIN = Mode("py", None)
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a tuning for the CPU")


def normal(y, mu, sigma):
    density = -0.5 * ((y - mu) / sigma) ** 2 - pt.log(sigma) - 0.9
    return CheckAndRaise(ValueError, "sigma > 0")(density, pt.all(sigma > 0)).sum()


def counts(p):
    alpha, mu = pt.exp(p[0]), pt.exp(DESIGN @ p[1:4])
    return (pt.gammaln(COUNTS + alpha) - (COUNTS + alpha) * pt.log(mu + alpha)).sum()


def bernoulli(eta):
    return pt.switch(FLAGS, -pt.softplus(-eta), -pt.softplus(eta)).sum()


def mixture(p):
    return pt.logsumexp(p[:3] - ((Y[:, None] - p[3:6]) / pt.exp(p[6:9])) ** 2, axis=1).sum()


def limit(p):
    eta = p[1] * X
    return pt.switch(p[0] > 5, Y * pt.log(pt.exp(eta) + p[0]), eta**2 * p[0] + pt.sin(eta)).sum()


# Sums that need no pass over the rows.
SHORTENED = {
    "mean": lambda p: normal(Y, p[0], pt.exp(p[1])),
    "slopes": lambda p: normal(Y, p[:12][GROUP] + p[12:24][GROUP] * X, pt.exp(p[24])),
    "group scales": lambda p: normal(Y, p[0] * X, pt.exp(p[1:13])[GROUP]),
    "known scales": lambda p: normal(Y, p[0] + p[1] * X, np.exp(DESIGN[:, 0])),
    "design": lambda p: normal(Y, p[0] + DESIGN @ p[1:4], pt.exp(p[4])),
    "collinear": lambda p: normal(Y, p[0] + np.c_[X, 2 * X, np.ones(N)] @ p[1:4], pt.exp(p[4])),
    "design and groups": lambda p: normal(Y, p[:12][GROUP] + DESIGN @ p[12:15], pt.exp(p[15])),
    "groups": lambda p: bernoulli(p[:12][GROUP]),
    "two indices": lambda p: (Y * pt.sin(p[:24].reshape((12, 2))[GROUP, FLAGS])).sum(),
    "distinct values": lambda p: pt.gammaln(COUNTS + pt.exp(p[0])).sum(),
}
OTHERS = {
    "slope matrix": lambda p: normal(
        Y, (p[:24].reshape((12, 2))[GROUP] * DESIGN[:, :2]).sum(1), pt.exp(p[24])
    ),
    "scalars outside": lambda p: normal(Y, pt.tanh(p[0] * X), pt.exp(p[1])),
    "counts": counts,
    "logistic": lambda p: bernoulli(DESIGN @ p[:3]),
    "spread": lambda p: pt.sin(pt.exp(p[:12][GROUP]) * X).sum(),
    "joined": lambda p: pt.concatenate([p[:1], p[1] * pt.cos(p[2] * X)]).sum(),
    "mixture": mixture,
    "softmax": lambda p: (pt.special.log_softmax(DESIGN @ p[:12].reshape((3, 4)), 1) ** 2).sum(),
    "limit": limit,
}
COSTS = SHORTENED | OTHERS


def graph(cost):
    p = pt.tensor("p", shape=POINT.shape)
    value = cost(p)
    return p, [value, pt.grad(value, p)]


def rewritten(p, outputs):
    fgraph = FunctionGraph([p], outputs, clone=True)
    get_mode("JAXLINKER").optimizer.rewrite(fgraph)
    return fgraph


def ops(p, outputs):
    return [str(node.op) for node in rewritten(p, outputs).apply_nodes]


@pytest.fixture(autouse=True)
def rewrites_may_not_fail():
    with pytensor.config.change_flags(on_opt_error="raise"), jax.enable_x64(True):
        yield


@pytest.mark.parametrize("name", COSTS)
def test_values_gradients_and_nan(name):
    p, outputs = graph(COSTS[name])
    plain = pytensor.function([p], outputs, mode=PLAIN)
    symbolic = link([p], outputs)
    traced = jax.jit(jax.value_and_grad(link([p], outputs[0]).jax_fn))
    for point in (POINT, np.r_[6, POINT[1:]]):
        for ours in (symbolic, traced):
            for got, wanted in zip(ours(point), plain(point), strict=True):
                np.testing.assert_allclose(got, wanted, rtol=1e-10, atol=1e-10, strict=True)
    assert np.isnan(traced(np.r_[np.nan, POINT[1:]])[0])


@pytest.mark.parametrize("name", SHORTENED)
def test_no_rows_are_left(name):
    p, outputs = graph(SHORTENED[name])
    assert not any(map(is_long, rewritten(p, outputs[:1]).variables))


@pytest.mark.parametrize("name", ["slopes", "design"])
def test_no_rows_are_left_in_a_symbolic_gradient(name):
    p, outputs = graph(SHORTENED[name])
    assert not any(map(is_long, rewritten(p, outputs).variables))


@pytest.mark.parametrize("name", ["mean", "slopes", "design"])
def test_an_infinite_mean_gives_minus_infinity(name):
    p, (value, _) = graph(SHORTENED[name])
    assert link([p], value)(np.r_[np.inf, POINT[1:]]) == -np.inf


def test_a_large_mean_costs_no_digits():
    p, outputs = graph(lambda p: normal(Y + 1e8, p[:12][GROUP] + p[12] * X, pt.exp(p[13])))
    point = POINT + 1e8 * (np.arange(30) < 12)
    wanted = pytensor.function([p], outputs, mode=PLAIN)(point)
    for got, want in zip(link([p], outputs)(point), wanted):
        np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-5)


def test_errors_survive():
    p = pt.tensor("p", shape=(None,))
    f = link([p], normal(Y, p[GROUP], p[0]))
    with pytest.raises(IndexError):
        f(np.ones(5))
    with pytest.raises(ValueError, match="sigma > 0"):
        f(-np.ones(12))
    with pytest.raises(ValueError):
        link([p], (pt.exp(p) + Y).sum())(np.ones(5))


def test_data_that_are_not_finite():
    p = pt.dscalar("p")
    assert link([p], normal(np.r_[np.inf, Y], p, pt.exp(p)))(0.0) == -np.inf
    assert np.isnan(link([p], normal(np.r_[np.nan, Y], p, pt.exp(p)))(0.0))


def test_an_untaken_branch_gives_no_nan():
    p = pt.dscalar("p")
    value = pt.switch(p > 0, pt.log(p * np.exp(X)) * Y, p * X).sum()
    np.testing.assert_allclose(jax.grad(link([p], value).jax_fn)(0.0), X.sum())


def test_logistic_functions_share_one_exponential():
    p, outputs = graph(OTHERS["logistic"])
    assert ops(p, outputs).count("Logistics") == 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_logistic_functions_at_the_edges(dtype):
    x = pt.tensor("x", dtype=dtype, shape=(N,))
    functions = [f(sign * x) for f in (pt.softplus, pt.sigmoid) for sign in (1, -1)]
    outputs = [*functions, pt.sigmoid(x) <= 1, pt.exp(x) > 0]
    point = np.r_[np.nan, np.inf, -np.inf, 0, 800, -800, -40, 40, 9 * X[8:]].astype(dtype)
    rtol = 100 * np.finfo(dtype).eps
    for got, wanted in zip(
        link([x], outputs)(point), pytensor.function([x], outputs, PLAIN)(point)
    ):
        np.testing.assert_allclose(got, wanted, rtol=rtol, strict=True)
    cost = sum(weight * y.sum() for weight, y in zip((1, 2, 3, 5), functions))
    slope = jax.grad(link([x], cost).jax_fn)(point)
    wanted = pt.grad(cost, x).eval({x: point}, mode=PLAIN)
    np.testing.assert_allclose(slope, wanted, rtol=rtol, atol=rtol)


def test_logsumexp_at_the_edges():
    x = pt.dmatrix("x")
    value = pt.logsumexp(x, axis=1)
    outputs = [value, pt.grad(value.sum(), x)]
    point = np.array([[0, 1], [-np.inf, 2], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0], [1e4, 0]])
    weights = [np.array([1, np.e]) / (1 + np.e), [0, 1], [1, 1], [1, 0], [np.nan] * 2, [1, 0]]
    wanted = [np.log1p(np.e), 2, -np.inf, np.inf, np.nan, 1e4], weights
    for got, want in zip(link([x], outputs)(point), wanted):
        np.testing.assert_allclose(got, want)
    total = link([x], value.sum()).jax_fn
    np.testing.assert_allclose(jax.grad(total)(point), wanted[1])
    curvature = jax.hessian(lambda row: total(row[None]))(point[0])
    np.testing.assert_allclose(curvature, jax.hessian(jax.nn.logsumexp)(point[0]))


@pytest.mark.parametrize(("shape", "axis"), [((3, 9), None), ((2, 0), 1), ((2, 3, 9), (0, 2))])
def test_logsumexp_over_other_axes(shape, axis):
    if 0 in shape and before("3.3.4"):
        pytest.skip("PyTensor has a logsumexp of no terms from 3.3.4 on")
    x, point = pt.tensor("x", shape=(None,) * len(shape)), np.resize(X, shape)
    value = pt.logsumexp(x, axis=axis)
    outputs = [value, pt.grad(pt.sin(value).sum(), x)]
    with np.errstate(all="ignore"):
        wanted = pytensor.function([x], outputs, mode=PLAIN)(point)
    for got, want in zip(link([x], outputs)(point), wanted):
        np.testing.assert_allclose(got, want, strict=True)


@on_cpu
def test_a_mixture_runs_along_its_rows():
    p, outputs = graph(mixture)
    assert (N, 3) not in {v.type.shape for v in rewritten(p, outputs).variables if is_long(v)}


def test_tunings_can_be_left_out():
    p, outputs = graph(SHORTENED["slopes"])
    f = pytensor.function([p], outputs, mode=get_mode("JAXLINKER").excluding("jaxlinker_tuning"))
    assert any(map(is_long, f.maker.fgraph.variables))
