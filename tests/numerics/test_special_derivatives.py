"""Derivatives of the special functions, against differences taken in mpmath."""

import jax
import mpmath as mp
import numpy as np
import pytest
import scipy.special as sc

from jaxlinker.numerics import special
from tests.numerics.special_cases import CASES, exact_slope

LINE = [(-27.3,), (-2.6,), (-1e-3,), (0.4,), (1,), (2,), (4.2,), (9.5,), (100.5,)]
WITH_ZERO = [(-25.3,), (0,), *LINE[1:]]
ORDERS = [(0, 0.3), (1, 2), (-3, 2.5), (-2, 9), (-2.5, 0.7), (2.3, 40), (45, 44), (-60.2, 55)]
GAMMAS = [
    (1e-6, 0.5),
    (0.3, 4),
    (1, 0.2),
    (1, 3),
    (3, 7),
    (2.5, 1e-9),
    (20, 60),
    (500, 480),
    (90, 99),
]
LEVELS = [(0.2, 0.3), (1, 0.5), (3, 1e-40), (2.5, 0.999), (800, 0.4)]
BETAS = [(1e-4, 2, 0.3), (1, 1, 0.4), (2, 3, 0.2), (2, 3, 0.9), (0.5, 40, 0.1), (300, 200, 0.58)]
# Whole-number parameters end a series or a continued fraction before its derivative has settled.
POINTS = {
    **dict.fromkeys(CASES, WITH_ZERO),
    **dict.fromkeys(["gamma", "gammaln", "digamma", "trigamma"], LINE),
    **dict.fromkeys(["y0", "y1", "k0", "k1", "k0e", "k1e"], [(1e-4,), *LINE[3:]]),
    **dict.fromkeys(["erf", "erfc", "expit"], WITH_ZERO[1:7]),
    **dict.fromkeys(["jv", "iv", "ive", "kv", "kve"], ORDERS),
    **dict.fromkeys(["gammainc", "gammaincc"], GAMMAS),
    **dict.fromkeys(["gammaincinv", "gammainccinv"], LEVELS),
    **dict.fromkeys(["betainc", "betaincinv"], BETAS[1:]),
    "betainc": BETAS,
    "log1mexp": [(-800,), (-30,), (-0.5,), (-1e-12,)],
    "ndtri_exp": [(-1e6,), (-800,), (-3,), (-1e-20,)],
    "erfinv": [(-0.99999,), (0,), (0.5,)],
    "erfcinv": [(1e-200,), (0.7,), (1.9,)],
    "zeta": [(1.1, 0.2), (3, 2), (20, 40)],
    "polygamma": [(0, 0.3), (1, -2.4), (4, 30)],
    "owens_t": [(0.3, 0.5), (-2, 3), (6, -0.9)],
    "hyp2f1": [
        (1.5, 2, 3.2, 0.4),
        (1.5, 2, 3.2, -50),
        (1, 1, 2, 0.999),
        (0, 2, 3, 0.5),
        (-3, 2.5, 1.25, -2),
        (2, 3, 2, 0.8),
        (0.5, -1.25, -2.5, 0.9),
        (1, 2, 3, 0),
    ],
}
# These take seconds to compile.
SLOW = set("gammaincc gammaincinv gammainccinv betaincinv hyp2f1 jv iv ive kv airy_ai".split())


@pytest.fixture(autouse=True)
def wide():
    with jax.enable_x64():
        yield


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.slow if name in SLOW else ()) for name in CASES]
)
@pytest.mark.halved
def test_gradient(name):
    args = np.array(POINTS[name], float).T
    indices = [1] if name == "polygamma" else range(len(args))
    gradient = jax.grad(lambda *args: getattr(special, name)(*args).sum(), indices)
    for index, actual in zip(indices, jax.jit(gradient)(*args)):
        expected = exact_slope(name, index, *args)
        floor = np.where(abs(expected) < 1e-18, 1e-18, 0)
        assert np.all(abs(actual - expected) <= 1e-10 * abs(expected) + floor), (
            index,
            actual / expected,
        )


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("softplus", (0.0,)),
        ("gammaln", (2.0,)),
        ("erfcx", (0.0,)),
        ("log_ndtr", (-40.0,)),
        ("i0", (0.0,)),
        ("j0", (0.0,)),
        pytest.param("gammaincc", (3.0, 7.0), marks=pytest.mark.slow),
        pytest.param("kve", (0.0, 1.5), marks=pytest.mark.slow),
        pytest.param("betainc", (2.0, 3.0, 0.3), marks=pytest.mark.slow),
        pytest.param("gammaincinv", (2.0, 0.3), marks=pytest.mark.slow),
        pytest.param("jv", (-2.0, 7.0), marks=pytest.mark.slow),
        pytest.param("hyp2f1", (-2.0, 1.5, 3.0, 0.3), marks=pytest.mark.slow),
    ],
)
def test_hessian(name, point):
    actual = jax.jit(jax.hessian(lambda x: getattr(special, name)(*x)))(np.array(point))
    units = np.eye(len(point), dtype=int)
    with mp.workdps(60):
        step = mp.mpf(10) ** -8
        expected = [
            [float(mp.diff(CASES[name].exact, point, (u + v).tolist(), h=step)) for u in units]
            for v in units
        ]
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-12)


def test_ends_of_the_support_have_finite_gradients():
    gradient = jax.jit(jax.vmap(jax.grad(special.gammainc, (0, 1))))
    by_shape, by_point = gradient(np.array([1.0, 2.5, 2.5]), np.array([0, 0, np.inf]))
    np.testing.assert_array_equal(by_shape, 0)
    np.testing.assert_array_equal(by_point, [1, 0, 0])


def test_overflow_of_erfcx_in_an_untaken_branch_leaves_the_gradient_alone():
    def log_cdf(x):
        return jax.numpy.where(x > 1, jax.numpy.log(special.erfcx(x)), x)

    assert jax.jit(jax.grad(log_cdf))(-40.0) == 1


def test_bessel_slopes_at_zero_and_for_negative_arguments():
    v, x = np.array([0.0, 1, 2, -1, 3]), np.array([0, 0, 0, 0, -2.0])
    slope = jax.jit(jax.vmap(jax.grad(special.iv, 1)))(v, x)
    np.testing.assert_allclose(slope, sc.ivp(v, x), rtol=1e-13)


def test_gradient_of_a_broadcast_argument_is_summed():
    x = np.array([0.5, 3.0, 9.0])
    slope = jax.jit(jax.grad(lambda a: special.owens_t(a, x).sum()))(2.0)
    np.testing.assert_allclose(slope, exact_slope("owens_t", 0, [2.0] * 3, x).sum(), rtol=1e-12)


@pytest.mark.slow
def test_gradient_without_64_bit_types():
    args = np.array(GAMMAS, "float32").T
    with jax.enable_x64(False):
        slope = jax.jit(jax.grad(lambda a, x: special.gammaincc(a, x).sum()))(*args)
    np.testing.assert_allclose(slope, exact_slope("gammaincc", 0, *args), rtol=1e-4)
