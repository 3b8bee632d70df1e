"""SciPy's optimisers run as Python code, with their implicit gradients."""

import numpy as np
import pytensor.tensor as pt
import pytest
from pytensor.tensor import optimize

from tests.pytensor_.test_linalg import check, check_gradient

TIGHT = {"tol": 1e-12}


def minimize(start, c):
    return optimize.minimize(((start - c) ** 2 + start**4).sum(), start, optimizer_kwargs=TIGHT)


def root(start, c):
    return optimize.root(start**3 + start - c, start, optimizer_kwargs=TIGHT)


def minimize_scalar(start, c):
    return optimize.minimize_scalar((start - c) ** 2 + start**4, start, bracket=pt.stack([-c, c]))


def root_scalar(start, c):
    return optimize.root_scalar(start**3 + start - c, start, "brentq", bracket=[-5, 5])


CASES = [(minimize, (2,)), (root, (2,)), (minimize_scalar, ()), (root_scalar, ())]


@pytest.mark.parametrize(("build", "shape"), CASES)
def test_solutions(build, shape):
    check(build, np.zeros(shape), np.full(shape, 1.5))


@pytest.mark.parametrize(("build", "shape"), CASES[1::2])
def test_gradients(build, shape):
    check_gradient(lambda *inputs: build(*inputs)[0], np.zeros(shape), np.full(shape, 1.5))
