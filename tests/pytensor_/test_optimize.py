"""SciPy's optimisers run as Python code, with their implicit gradients."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op, Type
from pytensor.tensor import optimize

from tests.pytensor_.compare import before
from tests.pytensor_.dispatch.test_linalg import check, check_gradient

TIGHT = {"tol": 1e-12}


def minimize(start, c):
    return optimize.minimize(((start - c) ** 2 + start**4).sum(), start, optimizer_kwargs=TIGHT)


def root(start, c):
    return optimize.root(start**3 + start - c, start, optimizer_kwargs=TIGHT)


def minimize_scalar(start, c):
    return optimize.minimize_scalar((start - c) ** 2 + start**4, start, bracket=pt.stack([-c, c]))


def root_scalar(start, c):
    return optimize.root_scalar(start**3 + start - c, start, "brentq", bracket=[-5, 5])


bracket = pytest.mark.skipif(before("3.3.5"), reason="`bracket` is new in PyTensor 3.3.5")
CASES = [(minimize, (2,)), (root, (2,))]
CASES += [pytest.param(build, (), marks=bracket) for build in (minimize_scalar, root_scalar)]


@pytest.mark.parametrize(("build", "shape"), CASES)
def test_solutions(build, shape):
    check(build, np.zeros(shape), np.full(shape, 1.5))


@pytest.mark.parametrize(("build", "shape"), CASES[1::2])
def test_gradients(build, shape):
    check_gradient(lambda *inputs: build(*inputs)[0], np.zeros(shape), np.full(shape, 1.5))


class Word(Type):
    def filter(self, data, strict=False, allow_downcast=None):
        return str(data)


class Signed(Op):
    def make_node(self, x, word):
        return Apply(self, [x, word], [x.type()])

    def perform(self, node, inputs, outputs):
        outputs[0][0] = np.array({"plus": 1, "minus": -1}[inputs[1]] * inputs[0])

    def connection_pattern(self, node):
        return [[True], [False]]

    def pullback(self, inputs, outputs, cotangents):
        return [self(cotangents[0], inputs[1]), disconnected_type()]


@pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")
def test_an_objective_with_an_input_that_is_no_number():
    start, c, word = pt.dscalar("start"), pt.dscalar("c"), Word()("word")
    best, _ = optimize.minimize((Signed()(start, word) - c) ** 2, start)
    f = pytensor.function([start, c, word], [best, pt.grad(best, c)], mode="JAXLINKER")
    np.testing.assert_allclose(f(0.0, 2.0, "plus"), [2, 1])
    np.testing.assert_allclose(f(0.0, 2.0, "minus"), [-2, -1])
