"""`assert_posterior` tells a right posterior from a wrong one, at the length of a test's fit."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.signal

from tests.pymc_.models import GROUPS, assert_posterior, closed_form, data_set

DATA = data_set(0)


def trace(seed, width=1, shift=0, memory=0.3):
    """Return two chains of 300 draws. `width` and `shift` are in standard deviations."""
    mean, covariance = closed_form(DATA)
    steps = np.random.default_rng(seed).normal(size=(2, 500, GROUPS + 1))
    scores = scipy.signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], steps, axis=1)[:, 200:]
    draws = mean + (scores * width + shift) @ np.linalg.cholesky(covariance).T
    return SimpleNamespace(posterior={"level": draws[..., :GROUPS], "slope": draws[..., GROUPS]})


@pytest.mark.parametrize("memory", [-0.5, 0, 0.3, 0.6])
def test_right_posteriors_pass(memory):
    for seed in range(10):
        assert_posterior(trace(seed, memory=memory), DATA)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"width": 1.15}, "variance"),
        ({"width": 0.87}, "variance"),
        ({"width": np.array([1, 1, 1, 1.3])}, "variance"),
        ({"width": np.array([0.75, 1, 1, 1])}, "variance"),
        ({"shift": np.array([0, 0.5, 0, 0])}, "mean"),
        ({"memory": 0.995}, "effective draws"),
    ],
)
def test_wrong_posteriors_fail(fault, message):
    for seed in range(3):
        with pytest.raises(AssertionError, match=message):
            assert_posterior(trace(seed, **fault), DATA)
