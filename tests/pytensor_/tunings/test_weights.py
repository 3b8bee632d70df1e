"""Tunings against the plain graph, where rows have weights, are masked, or hold fillers."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import CheckAndRaise

from jaxlinker.pytensor import link
from jaxlinker.pytensor.rewrites.patterns import is_long
from tests.pytensor_.tunings.test_tunings import (
    COUNTS,
    DESIGN,
    GROUP,
    PLAIN,
    POINT,
    N,
    X,
    Y,
    rewrites_may_not_fail,  # noqa: F401  (a fixture)
    rewritten,
)

P = pt.tensor("p", shape=POINT.shape)
SEEN = np.arange(N) % 20 != 0
SPREAD = np.random.default_rng(1).uniform(-1, 1, N)
WEIGHTS = {
    "zero": 1.0 * SEEN,
    "boolean": SEEN,
    "mostly zero": 1.0 * ~SEEN,
    "tiny": np.where(SEEN, 1, 1e-300),
    "small": np.where(SEEN, 1, 1e-45),
    "huge": 1e30 * SEEN,
    "negative": -2.0 * SEEN,
    "both signs": SPREAD * SEEN,
    "spread": 10 ** (12 * SPREAD) * SEEN,
}


def residuals(fill):
    return fill(Y) - P[0] - P[1] * fill(X)


def density(r):
    return -0.5 * (r / pt.exp(P[2])) ** 2 - P[2]


# Functions of the weights, and of what puts fillers into data.
COSTS = {
    "squares": lambda w, fill: w * residuals(fill) ** 2,
    "density": lambda w, fill: w * density(fill(Y) - P[0] - P[1] * X),
    "inside": lambda w, fill: density(w * residuals(fill)),
    "one side": lambda w, fill: (w * residuals(fill)) * residuals(fill),
    "each term": lambda w, fill: (w * fill(Y) - w * P[0]) * (fill(Y) - P[0]),
    "two residuals": lambda w, fill: w * (fill(Y) - P[0]) * (X - P[1]),
    "groups": lambda w, fill: w * density(fill(Y) - P[3:15][GROUP] - P[1] * fill(X)),
    "design": lambda w, fill: w * density(Y - fill(DESIGN) @ P[3:6]),
    "empty design rows": lambda w, fill: (fill(Y) - P[0] * w) * ((DESIGN * w[:, None]) @ P[3:6]),
    "linear": lambda w, fill: w * (fill(DESIGN) @ P[3:6] + P[0] * fill(Y)),
    "tempered": lambda w, fill: (P[4] - P[4] * (w == 0)) * pt.sqr(fill(np.round(Y)) - P[0]),
    "function": lambda w, fill: (P[4] - P[4] * (w == 0)) * pt.cosh(P[0] * fill(np.round(Y)) / 9),
    "complement": lambda w, fill: (P[4] - P[4] * (w == 0)) * fill(Y),
    "distinct values": lambda w, fill: w * pt.log1p((fill(1.0 * COUNTS) - P[0]) ** 2),
}
FILLERS = (-999, 1e20, 1e30, 1e200, np.nan, np.inf)


def filling(hidden, filler):
    return lambda data: np.where(hidden, filler, data.T).T


def numpy_results(inputs, outputs):
    with np.errstate(all="ignore"):
        return pytensor.function(inputs, outputs, PLAIN, on_unused_input="ignore")(POINT)


def assert_same(found, wanted):
    (value, gradient), size = found, abs(wanted[1]).max()
    np.testing.assert_allclose(value, wanted[0], rtol=1e-9)
    if np.isfinite(wanted[0]) and np.isfinite(size):
        np.testing.assert_allclose(gradient, wanted[1], rtol=1e-9, atol=1e-13 * size)


def weighted(name, weights, filler):
    w = WEIGHTS[weights]
    return COSTS[name](w, filling(abs(w) < 1e-40, filler)).sum()


@pytest.mark.parametrize("filler", [-999, 1e20])
@pytest.mark.parametrize("name", COSTS)
def test_a_filler_in_rows_of_weight_zero(name, filler):
    cost = weighted(name, "zero", filler)
    outputs = [cost, pt.grad(cost, P)]
    wanted, tuned = numpy_results([P], outputs), rewritten(P, outputs)
    assert np.isfinite(wanted[0]) or (name, filler) == ("function", 1e20)
    assert_same(numpy_results(tuned.inputs, tuned.outputs), wanted)


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        pytest.param(name, weights, marks=pytest.mark.slow if i else [])
        for i, name in enumerate(COSTS)
        for weights in list(WEIGHTS)[i % 3 :: 3]
    ],
)
def test_weights_and_fillers(name, weights):
    for filler in FILLERS[list(WEIGHTS).index(weights) // 3 :: 3]:
        cost = weighted(name, weights, filler)
        outputs = [cost, pt.grad(cost, P)]
        wanted = numpy_results([P], outputs)
        assert_same(link([P], outputs)(POINT), wanted)
        assert_same(jax.jit(jax.value_and_grad(link([P], cost).jax_fn))(POINT), wanted)


@pytest.mark.parametrize("weights", ["zero", "negative", "both signs"])
@pytest.mark.parametrize("name", ["density", "groups", "design"])
def test_weighted_sums_still_need_no_rows(name, weights):
    assert not any(map(is_long, rewritten(P, [weighted(name, weights, 1e20)]).variables))


@pytest.mark.parametrize("filler", [0, 1e20])
def test_a_filler_does_not_hide_that_data_dwarf_their_residuals(filler):
    times = filling(~SEEN, filler)(1e15 + np.round(4 * Y))
    point = np.r_[1e15, POINT[1:]]
    for power in (1, 2):
        found = link([P], (SEEN * (times - P[0]) ** power).sum())(point)
        np.testing.assert_allclose(found, (SEEN * (times - 1e15) ** power).sum(), rtol=1e-12)


def twice(fill):
    r = residuals(fill) * P[2]
    return pt.switch(SEEN, pt.cos(r), 0).sum() + pt.switch(SEEN, pt.arctan(r), P[3]).sum()


def zero_counts(fill):
    counts, log = 2.0 * (COUNTS > 7), pt.log(pt.cosh(P[0] * fill(X)))
    terms = pt.switch(pt.eq(log, -np.inf) & (counts == 0), 0, counts * log)
    return (pt.switch(SEEN, terms, 0) * Y).sum()


def mixture(fill):
    return pt.logsumexp(-((fill(Y)[:, None] - P[:3]) ** 2), axis=1)


# Terms that a switch hides where they have fillers.
MASKED = {
    "density": lambda fill: density(residuals(fill)),
    "checked": lambda fill: CheckAndRaise(ValueError, "")(pt.sin(residuals(fill)), P[0] < 9),
    "distinct values": lambda fill: pt.gammaln(fill(1.0 * COUNTS) + pt.exp(P[0])),
    "logistic": lambda fill: pt.switch(
        COUNTS > 3, *(pt.softplus(s * residuals(fill)) for s in (1, -1))
    ),
    "two switches": twice,
    "zero counts": zero_counts,
    "mixture": mixture,
    "function of a mixture": lambda fill: pt.sin(mixture(fill)),
    "softmax": lambda fill: (pt.special.log_softmax(fill(DESIGN) * P[:3], axis=1) * DESIGN).sum(1),
    "slopes": lambda fill: pt.sin((P[:24].reshape((12, 2))[GROUP] * fill(DESIGN[:, :2])).sum(1)),
    "wide slopes": lambda fill: pt.sin(
        (P.reshape((3, 10))[GROUP % 3] * fill(np.resize(DESIGN, (N, 10)))).sum(1)
    ),
}


@pytest.mark.parametrize(
    "filler", [np.nan, *(pytest.param(x, marks=pytest.mark.slow) for x in (-999, 1e30, np.inf))]
)
@pytest.mark.parametrize("name", MASKED)
def test_fillers_in_rows_that_a_switch_hides(name, filler):
    def cost(fill):
        terms = MASKED[name](fill)
        return pt.switch(SEEN, terms, 0).sum() if terms.ndim else terms

    clean = cost(lambda data: data)
    found = jax.jit(jax.value_and_grad(link([P], cost(filling(~SEEN, filler))).jax_fn))(POINT)
    assert_same(found, numpy_results([P], [clean, pt.grad(clean, P)]))


@pytest.mark.parametrize("kind", ["weights", "times"])
def test_rows_of_a_multivariate_normal(kind):
    offset, w = (1e15, 1) if kind == "times" else (0, SEEN)
    data = filling((w == 0) & ~SEEN, 1e30)(np.round(4 * DESIGN) + offset)
    factor = pt.linalg.cholesky(np.eye(3) * pt.exp(P[:3]) + 0.1)
    white = pt.linalg.solve_triangular(
        factor, data.T - (pt.round(P[3:6]) + offset)[:, None], lower=True
    )
    cost = (w * pt.sqr(white).sum(0)).sum()
    found = jax.jit(jax.value_and_grad(link([P], cost).jax_fn))(POINT)
    assert_same(found, numpy_results([P], [cost, pt.grad(cost, P)]))
