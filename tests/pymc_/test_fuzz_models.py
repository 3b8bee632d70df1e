"""A few of the models of `fuzz_models`, and the filter that tells a fault from rounding."""

from collections import Counter

import numpy as np
import pytest

from jaxlinker.pytensor.mode import install, undoing_install
from tests.pymc_ import fuzz_models

QUICK = (6, 10, 11, 12, 15)
SLOW = [pytest.param(seed, marks=pytest.mark.slow) for seed in range(26) if seed not in QUICK]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [*QUICK, *SLOW])
def test_a_random_model(seed):
    with undoing_install():
        install()
        description, faults, _ = fuzz_models.check(seed)
    assert not faults, description


def judged(slope, found, at, second=None, tally=None):
    def reference(point):
        return np.array([0, slope(point[0])])

    def other(point):
        return reference(point) if second is None else np.array([0, second])

    point, tally = [np.float64(at)], Counter() if tally is None else tally
    return fuzz_models.fault(np.array([0, found]), point, reference, lambda: other, 1e-6, tally)


def test_references_that_disagree_excuse_only_what_is_near_them():
    tally = Counter()
    assert not judged(np.exp, 1.001, at=0, second=1.001, tally=tally)
    assert not judged(np.exp, 1.002, at=0, second=1.001, tally=tally)
    assert judged(np.exp, 2, at=0, second=1.001, tally=tally)
    assert judged(np.exp, np.nan, at=0, second=1.001, tally=tally)
    assert tally == {"judged": 4, "references disagree": 1}
    assert fuzz_models.excused(tally) == 0.25


def test_the_filter_reports_a_wrong_slope():
    assert judged(np.exp, 1.0001, at=0)


def test_the_filter_allows_either_side_of_a_kink():
    assert not judged(lambda x: 1 if x >= 0 else -1, -1, at=0)
    assert judged(lambda x: 1 if x >= 0 else -1, 100, at=0)


def test_the_filter_allows_for_cancellation():
    assert not judged(lambda x: (1e12 + np.exp(x)) - 1e12, np.exp(0.3), at=0.3)
