"""Regrouped sums against the plain graph, on data that are huge, tiny or fitted closely."""

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest

from jaxlinker.pytensor import link
from jaxlinker.pytensor.rewrites.patterns import is_long
from tests.pytensor_.tunings.test_tunings import GROUP, PLAIN, N, X, Y, normal, rewritten

NOISE = np.round(4 * Y)
P, V = pt.tensor("p", shape=(12,)), pt.tensor("v", shape=(N,))


def check(cost, p, v=X, rtol=1e-10):
    p, outputs = np.resize(np.asarray(p, float), 12), [cost, pt.grad(cost, P)]
    with pytensor.config.change_flags(on_opt_error="raise"), jax.enable_x64(True):
        with np.errstate(all="ignore"):
            wanted = pytensor.function([P, V], outputs, PLAIN, on_unused_input="ignore")(p, v)
        assert np.isfinite(wanted[0])
        for ours in (link([P, V], outputs), jax.jit(jax.value_and_grad(link([P, V], cost).jax_fn))):
            value, gradient = ours(p, v)
            np.testing.assert_allclose(value, wanted[0], rtol=rtol)
            if rtol < 1e-9:
                np.testing.assert_allclose(gradient, wanted[1], rtol=rtol)


@pytest.mark.parametrize("size", [1e3, 1e15])
@pytest.mark.parametrize("kind", ["mean", "delay", "slope", "groups", "one group", "given"])
def test_data_that_dwarf_their_residuals(kind, size):
    times, levels = np.round(size * X), size * (np.arange(12.0) - 3)
    own = np.where(np.arange(12) == 2, size, 0)
    residuals, p = {
        "mean": ((size + NOISE) - P[0], size),
        "delay": ((times + NOISE) - (times + P[0]), 1),
        "slope": ((2 * times + NOISE) - (P[0] + P[1] * times), [1, 2]),
        "groups": ((levels[GROUP] + NOISE) - P[GROUP], levels + 0.5),
        "one group": ((own[GROUP] + NOISE) - P[GROUP], own + 0.5),
        "given": ((times + NOISE) - V - P[0], 1),
    }[kind]
    check(pt.sqr(residuals).sum(), p, times)
    check(residuals.sum(), p, times)


@pytest.mark.parametrize("size", [1e-170, 1e300])
@pytest.mark.parametrize("kind", ["data", "given", "parameters", "group scales", "product"])
def test_squares_of_a_quotient_of_extreme_numbers(kind, size):
    quotient, p = {
        "data": (size * X / P[0], size),
        "given": (V / P[0], size),
        "parameters": ((Y * min(size, 1) - P[0] * X) / P[1], size),
        "group scales": ((Y * min(size, 1) - P[0] * X) / P[GROUP], size),
        "product": (V * P[0], 1 / size),
    }[kind]
    check(pt.sqr(quotient).sum(), p, size * X, rtol=1e-8)


def test_a_factor_of_zero_keeps_its_derivatives():
    with jax.enable_x64(True):
        curvature = jax.hessian(link([P, V], pt.sqr(V * P[0]).sum()).jax_fn)(np.zeros(12), X)
    np.testing.assert_allclose(curvature[0, 0], 2 * X @ X)


ORDINARY = {
    "years": lambda: normal(Y + 100, P[0] + P[1] * (2000 + np.round(5 * X)), pt.exp(P[2])),
    "ties": lambda: normal(np.where(GROUP == 2, 3, NOISE), P[GROUP] + P[0] * X, pt.exp(P[1])),
    "group covariate": lambda: normal(Y, P[GROUP] + P[0] * X[GROUP], pt.exp(P[1])),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_data_still_need_no_rows(name):
    assert not any(map(is_long, rewritten(P, [ORDINARY[name]()]).variables))
