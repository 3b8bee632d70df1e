"""The samplers against SciPy. Each distribution is drawn once, for a whole table of parameters."""

import itertools
import math
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from scipy import integrate, special, stats

from jaxlinker.numerics import random
from jaxlinker.numerics.random import bits, counts

KEY = np.array([2024, 7], np.uint32)
DRAWS = 30_000
# Several hundred seeded tests are made, so one that is right fails by chance once in 100,000.
LEVEL = 1e-5
INF = math.inf


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64():
        yield


def draw(name, rows, count=DRAWS):
    """One row of draws for each row of parameters."""
    columns = np.array(rows, float).T
    sample = jax.jit(getattr(random, name), static_argnames="shape")
    return np.asarray(sample(KEY, *columns, shape=(count, len(rows)))).T


def assert_uniform(levels, label=""):
    assert stats.kstest(levels, "uniform").pvalue > LEVEL, label
    # Kolmogorov's test is weak in the tails.
    edges = np.array([0, 5e-4, 0.005, 0.05, 0.5, 0.95, 0.995, 1 - 5e-4, 1])
    expected = np.diff(edges) * len(levels)
    assert stats.chisquare(np.histogram(levels, edges)[0], expected).pvalue > LEVEL, label


def assert_follows(draws, law, label=""):
    if draws.dtype.kind == "f":
        return assert_uniform(law.cdf(draws), label)
    values, index = np.unique(draws, return_inverse=True)
    below, upto = law.cdf(values - 1)[index], law.cdf(values)[index]
    assert np.all(upto > below), label
    assert_uniform(below + np.random.default_rng(0).random(len(draws)) * (upto - below), label)


def assert_frequencies(rows, probabilities):
    counts = Counter(map(tuple, np.asarray(rows).tolist()))
    assert set(counts) == set(probabilities)
    expected = np.array([probabilities[row] for row in counts]) * len(rows)
    assert stats.chisquare(list(counts.values()), expected).pvalue > LEVEL


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def each(*values):
    """Rows of one parameter."""
    return [(value,) for value in values]


LAWS = {
    "gamma": (stats.gamma, each(0.02, 0.5, 0.999, 1, 1.001, 2.5, 40, 1e5)),
    "log_gamma": (stats.loggamma, each(1e-8, 1e-3, 1, 3)),
    "beta": (stats.beta, [(0.02, 1), (0.5, 0.5), (1, 1), (2, 5), (0.3, 1e4), (1e4, 1e4)]),
    "poisson": (stats.poisson, each(1e-3, 0.5, 4, 9.99, 10, 13.7, 300, 2e6)),
    "binomial": (
        stats.binom,
        [(1, 0.3), (19, 0.5), (20, 0.5), (21, 0.52), (50, 0.9), (1000, 0.01), (10_000, 0.6)]
        + [(1e9, 0.3), (1e15, 3e-15), (1e15, 2e-14)],
    ),
    "hypergeometric": (
        lambda good, bad, n: stats.hypergeom(int(good + bad), int(good), int(n)),
        [(1, 1, 1), (7, 13, 12), (13, 7, 5), (13, 7, 17), (3, 900, 40), (500, 400, 300)],
    ),
    "bernoulli": (stats.bernoulli, each(0.01, 0.7)),
    "geometric": (stats.geom, each(1e-9, 0.3, 0.99)),
    "negative_binomial": (stats.nbinom, [(0.1, 0.2), (5, 0.5), (300, 1e-3)]),
    "beta_binomial": (stats.betabinom, [(10, 0.5, 0.5), (200, 3, 9), (5, 1e-3, 1e-3)]),
    "normal": (stats.norm, [(0, 1), (-3, 0.2)]),
    "half_normal": (stats.halfnorm, [(1, 2)]),
    "cauchy": (stats.cauchy, [(1, 2)]),
    "half_cauchy": (stats.halfcauchy, [(1, 2)]),
    "gumbel": (stats.gumbel_r, [(1, 2)]),
    "laplace": (stats.laplace, [(1, 2)]),
    "logistic": (stats.logistic, [(1, 2)]),
    "moyal": (stats.moyal, [(1, 2)]),
    "uniform": (lambda low, high: stats.uniform(low, high - low), [(-1, 3)]),
    "exponential": (lambda scale: stats.expon(0, scale), [(3,)]),
    "log_normal": (lambda mean, sigma: stats.lognorm(sigma, 0, np.exp(mean)), [(1, 2)]),
    "pareto": (lambda b, scale: stats.pareto(b, 0, scale), [(0.5, 2), (7, 1)]),
    "weibull": (stats.weibull_min, each(0.2, 5)),
    "truncated_exponential": (stats.truncexpon, [(1e-8, 0, 1), (2, 1, 3), (800, 0, 1)]),
    "triangular": (
        lambda left, mode, right: stats.triang((mode - left) / (right - left), left, right - left),
        [(-1, 0, 3), (0, 0, 1), (0, 1, 1)],
    ),
    "generalized_gamma": (
        lambda alpha, p, scale: stats.gengamma(alpha / p, p, 0, scale),
        [(2, 3, 4), (-2, -0.5, 1), (1, 30, 1)],
    ),
    "student_t": (stats.t, [(0.1, 0, 1), (2, 1, 2), (30, 0, 1), (1e12, 1, 2)]),
    "skew_student_t": (stats.jf_skew_t, [(2, 5, 1, 2), (4, 0.7, 0, 1)]),
    "skew_normal": (lambda loc, scale, a: stats.skewnorm(a, loc, scale), [(1, 2, 3), (0, 1, 0)]),
    "rice": (lambda b, scale: stats.rice(b, 0, scale), [(0, 1), (3, 2)]),
    "wald": (lambda mean, lam: stats.invgauss(mean / lam, 0, lam), [(2, 3), (1e9, 1), (1, 1e4)]),
    "von_mises": (lambda mu, kappa: stats.vonmises(kappa), [(0, k) for k in (1e-9, 0.5, 8, 1e12)]),
    "truncated_normal": (
        lambda mu, sd, low, high: stats.truncnorm((low - mu) / sd, (high - mu) / sd, mu, sd),
        [(1, 2, -INF, INF), (1, 2, 0, 2), (0, 1, 0.99, INF), (0, 1, 1.01, 3), (0, 1, -INF, -40)]
        + [(0, 1, 500, 500.001), (3, 0.5, -2, 2), (0, 1, -1e-6, 1e-6)],
    ),
}


# One row is an ordinary case, and the quick tests of the PyTensor front end hold one already.
QUICK = [name for name, (_, rows) in LAWS.items() if len(rows) > 1 and "_binomial" not in name]


@pytest.mark.parametrize(
    "name, count",
    [(name, DRAWS) for name in QUICK]
    + [pytest.param(name, 300_000, marks=pytest.mark.slow) for name in LAWS],
)
@pytest.mark.halved
def test_draws_follow_scipy(name, count):
    law, rows = LAWS[name]
    for row, draws in zip(rows, draw(name, rows, count)):
        assert_follows(draws, law(*row), row)


@pytest.mark.parametrize("name", ["gamma", "binomial", *slow("poisson", "truncated_normal")])
def test_without_64_bit_types(name):
    law, rows = LAWS[name]
    rows = [row for row in rows if not {0.02, 500, 1e9} & set(row)]  # Beyond float32.
    with jax.enable_x64(False):
        table = draw(name, rows)
    assert table.dtype.itemsize == 4
    for row, draws in zip(rows, table):
        assert_follows(draws.astype(draws.dtype.kind + "8"), law(*row), row)


@pytest.mark.parametrize(
    "name, row, mean, variance",
    [
        ("gamma", (1e18,), 1e18, 1e18),
        ("poisson", (1e12,), 1e12, 1e12),
        ("poisson", (1e18,), 1e18, 1e18),
        ("binomial", (1e17, 0.75), 7.5e16, 1e17 * 3 / 16),
        ("hypergeometric", (9e8, 9e8, 9e8), 4.5e8, 9e8 / 8),
    ],
)
def test_huge_parameters_give_the_normal_limit(name, row, mean, variance):
    [draws] = draw(name, [row])
    assert_follows(draws - mean, stats.norm(0, math.sqrt(variance)))


def test_probabilities_that_sum_to_less_than_one_give_no_count_past_the_last():
    # Of two trials with p = 1/2, and a little short, as after rounding.
    uniform, none = jnp.array([0.2, 0.5, 0.9, 0.9999]), jnp.array(0.2499)
    found = counts._invert(uniform, none, lambda k, over: (3 - k) * over)
    assert found.tolist() == [0, 1, 2, 2]


def test_degenerate_parameters():
    assert np.all(draw("gamma", each(0, INF), 9).T == [0, INF])
    assert np.all(draw("poisson", [(0,)], 9) == 0)
    assert np.all(draw("binomial", [(0, 0.5), (70, 0), (70, 1)], 9).T == [0, 0, 70])
    rows = [(0, 0, 0), (0, 5, 3), (5, 0, 3), (4, 5, 9), (5, 4, 9), (4, 5, 0)]
    assert np.all(draw("hypergeometric", rows, 9).T == [0, 0, 3, 4, 5, 0])
    assert random.poisson(KEY, 3.0, shape=(0, 2)).shape == (0, 2)


@pytest.mark.parametrize(
    "name", ["gamma", "poisson", *slow("binomial", "von_mises", "polya_gamma")]
)
def test_invalid_parameters_end_and_spare_their_neighbours(name):
    good = {"gamma": (3,), "poisson": (30,)}.get(name, (90, 0.3))
    bad = list(itertools.product([np.nan, -1, INF], repeat=len(good)))
    sample = getattr(random, name)
    mixed, clean = (
        np.asarray(sample(KEY, *np.array(rows, float).T, dtype=float))
        for rows in ([good, *bad], [good] * (len(bad) + 1))
    )
    assert mixed[0] == clean[0]
    assert np.isnan(mixed[1])


def test_tiny_alphas_put_all_weight_on_one_category():
    shares = np.array([0.1, 0, 0.2, 0.7])
    draws = np.asarray(random.dirichlet(KEY, 1e-30 * shares, shape=(DRAWS,)))
    np.testing.assert_allclose([draws.max(axis=1), draws.sum(axis=1)], 1, rtol=1e-15)
    assert_frequencies(draws.argmax(axis=1)[:, None], {(0,): 0.1, (2,): 0.2, (3,): 0.7})
    [ends] = draw("beta", [(1e-30, 3e-30)])
    assert_frequencies(ends[:, None], {(0,): 0.75, (1,): 0.25})


def test_dirichlet_is_neutral_with_beta_margins():
    a, b, c = np.asarray(random.dirichlet(KEY, [0.3, 1, 6], shape=(DRAWS,))).T
    assert_follows(a, stats.beta(0.3, 7))
    assert_follows(b / (b + c), stats.beta(1, 6))
    assert stats.spearmanr(a, b / (b + c)).pvalue > LEVEL


def test_multinomial():
    p = [0.2, 0, 0.5, 0.3, 0]
    small, large = np.asarray(random.multinomial(KEY, np.array([[3], [900]]), p, shape=(2, DRAWS)))
    cells = [(a, 0, b, 3 - a - b, 0) for a in range(4) for b in range(4 - a)]
    assert_frequencies(small, {cell: stats.multinomial.pmf(cell, 3, p) for cell in cells})
    assert_follows(large[:, 3], stats.binom(900, 0.3))
    assert np.all(large.sum(axis=1) == 900)


def test_polya_gamma_has_its_laplace_transform():
    rows = [(0.01, 0), (0.4, 1), (1, 0), (1, -7), (2.5, 300), (17.3, 2), (1e4, 0), (1e5, 3)]
    for (h, z), draws in zip(rows, draw("polya_gamma", rows)):
        for t in np.array([0.1, 1, 3]) / draws.mean():
            root = math.sqrt(z * z / 4 + t / 2)
            expected = math.exp(h * (np.logaddexp(z / 2, -z / 2) - np.logaddexp(root, -root)))
            assert stats.ttest_1samp(np.exp(-t * draws), expected).pvalue > LEVEL, (h, z)
        weights = 1 / (2 * math.pi**2 * (np.arange(20_000) + 0.5) ** 2 + z * z / 2)
        squares = (draws - draws.mean()) ** 2
        assert h < 0.1 or stats.ttest_1samp(squares, h * (weights**2).sum()).pvalue > LEVEL, (h, z)


def test_von_mises_wraps_around():
    [draws] = draw("von_mises", [(40, 0.5)])
    assert abs(draws).max() <= math.pi
    assert_follows((draws - 40 + math.pi) % (2 * math.pi) - math.pi, stats.vonmises(0.5))


def test_piecewise_linear():
    x, pdf = np.array([0, 1, 2, 3, 4, 6]), np.array([0, 2, 2, 0, 0, 1]) / 5
    cdf = integrate.cumulative_trapezoid(pdf, x, initial=0)
    draws = np.asarray(random.piecewise_linear(KEY, x, pdf, cdf, shape=(DRAWS,)))
    grid = np.linspace(0, 6, 60_001)
    levels = integrate.cumulative_trapezoid(np.interp(grid, x, pdf), grid, initial=0)
    assert_uniform(np.interp(draws, grid, levels))


def test_integers_over_any_range():
    first = np.array([-3, 5, -(2**63), -(2**63), 2**62])
    last = np.array([3, 5, 2**63 - 1, 2**62, 2**62 + 2])
    small, single, full, wide, high = np.asarray(
        random.integers(KEY, first, last, shape=(DRAWS, 5))
    ).T
    assert_follows(small, stats.randint(-3, 4))
    assert np.all(single == 5)
    assert_uniform(full / 2**64 + 0.5)
    assert_uniform((wide + 2.0**63) / (3 * 2**62))
    assert_follows(wide % 3, stats.randint(0, 3))
    assert_follows(high - 2**62, stats.randint(0, 3))


@pytest.mark.parametrize("categories", [5, 300])
def test_categorical(categories):
    p = np.random.default_rng(0).random((2, categories)) * (np.arange(categories) % 2)
    p /= p.sum(axis=1, keepdims=True)
    table = np.asarray(random.categorical(KEY, p.astype("float32"), shape=(DRAWS, 2)))
    for row, draws in zip(p, table.T):
        assert_follows(draws, stats.rv_discrete(values=(np.arange(categories), row)))


def test_short_subsets_are_equally_likely():
    rows = random.subset(KEY, 5, 3, (DRAWS,))
    assert_frequencies(rows, dict.fromkeys(itertools.permutations(range(5), 3), 1 / 60))
    assert_uniform(np.asarray(random.subset(KEY, 10**15, 5000)) / 1e15)


def test_long_permutations():
    rows = np.asarray(random.subset(KEY, 250, 250, (2000,)))
    assert np.all(np.sort(rows) == np.arange(250))
    for column in (0, 249):
        assert_follows(rows[:, column], stats.randint(0, 250))


def test_weighted_order():
    w = [0.5, 0, 0.2, 0.3]
    rows = random.weighted_order(KEY, w, shape=(DRAWS,))
    orders = itertools.permutations([0, 2, 3])
    assert_frequencies(rows, {(a, b, c, 1): w[a] * w[b] / (1 - w[a]) for a, b, c in orders})


COVARIANCE = np.array([[2, 0.9, 0], [0.9, 1, -0.3], [0, -0.3, 4]])


def assert_normal(deviations, covariance):
    white = np.linalg.solve(np.linalg.cholesky(covariance), np.asarray(deviations).T)
    assert_follows((white**2).sum(axis=0), stats.chi2(len(white)))
    np.testing.assert_allclose(np.cov(white), np.eye(len(white)), atol=0.04)


@pytest.mark.parametrize("method", ["cholesky", "svd", "eigh"])
def test_multivariate_normal(method):
    mean, factor = np.arange(3), random.covariance_factor(COVARIANCE, method)
    assert_normal(random.multivariate_normal(KEY, mean, factor, shape=(DRAWS,)) - mean, COVARIANCE)


def test_matrix_normal():
    mean, among_rows = np.arange(6).reshape(2, 3), np.array([[1, -0.8], [-0.8, 3]])
    factors = map(np.linalg.cholesky, (among_rows, COVARIANCE))
    draws = random.matrix_normal(KEY, mean, *factors, shape=(DRAWS,))
    assert_normal((draws - mean).reshape(-1, 6), np.kron(among_rows, COVARIANCE))


def test_stick_breaking():
    a, b, c = np.asarray(random.stick_breaking(KEY, [2.5, 2.5], shape=(DRAWS,))).T
    np.testing.assert_allclose(a + b + c, 1)
    assert_follows(a, stats.beta(1, 2.5))
    assert_follows(b / (1 - a), stats.beta(1, 2.5))


def test_cipher_is_threefry():
    counters = np.arange(10, dtype=np.uint32) * 123_456_789
    ours = np.concatenate(bits.threefry(KEY, *counters.reshape(2, 5)))
    np.testing.assert_array_equal(ours, threefry_2x32(KEY, counters))


def test_vmap_scan_and_typed_keys_give_the_same_draws():
    keys, rates = random.split(KEY, 3), jnp.array([2.0, 50.0, 1e6])

    def sample(key, rate):
        return random.poisson(key, rate, shape=(700,))

    expected = np.stack([sample(jax.random.wrap_key_data(k), rate) for k, rate in zip(keys, rates)])
    np.testing.assert_array_equal(jax.vmap(sample)(keys, rates), expected)
    np.testing.assert_array_equal(jax.lax.map(lambda item: sample(*item), (keys, rates)), expected)


def test_draws_are_independent_and_do_not_depend_on_the_lanes():
    [draws] = draw("gamma", [(1.5,)])
    np.testing.assert_allclose(random.gamma(KEY, 1.5, shape=(200,)), draws[:200], rtol=1e-12)
    for lag in (1, 2, 256, 512):
        assert stats.spearmanr(draws[lag:], draws[:-lag]).pvalue > LEVEL


def test_gamma_gradient_is_unbiased():
    alpha = np.array([0.3, 1.0, 4.0])
    mean = jax.grad(lambda a: random.log_gamma(KEY, a, shape=(DRAWS, 3)).mean(axis=0).sum())
    np.testing.assert_allclose(jax.jit(mean)(alpha), special.polygamma(1, alpha), rtol=0.03)


def test_shapes_and_dtypes():
    draws = random.normal(KEY, np.zeros((2, 1)), np.ones(3), dtype="float32")
    assert (draws.shape, draws.dtype, np.unique(draws).size) == ((2, 3), "float32", 6)
    with pytest.raises(ValueError, match=r"\(3,\) does not broadcast to \(2, 1\)"):
        random.normal(KEY, np.zeros(3), 1, shape=(2, 1))
    with pytest.raises(ValueError, match="negative"):
        random.normal(KEY, 0, 1, shape=(-1,))
