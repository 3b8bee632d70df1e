import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.special
from pymc.distributions.dist_math import i0e, i1e
from pytensor.scalar import ScalarOp
from pytensor.scalar import math as scalar_math

import jaxlinker as jl
from jaxlinker.pytensor.dispatch.special import NAMES
from tests.pytensor_.compare import compare, compare_transformed, symbolic

X = np.array([0.02, 0.4, 0.75, 0.98])
A = np.array([0.3, 1.0, 2.5, 12.0])
CHEAP = [
    *(pt.sigmoid, pt.softplus, pt.erf, pt.erfc, pt.erfcx, pt.erfinv, pt.erfcinv),
    *(pt.gamma, pt.gammaln, pt.psi, pt.tri_gamma, pt.j0, pt.i0, i0e),
    lambda x: pt.log1mexp(-x),
    lambda x: pt.ndtri_exp(-900 * x),
    lambda x: pt.owens_t(x, 3 * x),
]


def test_every_op_is_in_the_table():
    ops = [op for op in vars(scalar_math).values() if isinstance(op, ScalarOp)]
    defined = {type(op) for op in ops if type(op).__module__ == scalar_math.__name__}
    assert defined == set(NAMES)


def test_functions_of_one_argument_and_their_gradient_graphs():
    (x,) = symbolic(X)
    outputs = [function(x) for function in CHEAP]
    compare(
        [x], [*outputs, pt.j1(x), pt.i1(x), i1e(x), *(pt.grad(y.sum(), x) for y in outputs)], [X]
    )


@pytest.mark.parametrize("dtype", ["int8", "int32", "float32"])
def test_other_dtypes(dtype):
    values = np.array([0, 1, 2, 7]).astype(dtype)
    (x,) = symbolic(values)
    compare([x], [pt.gammaln(x), pt.softplus(x), pt.erfcx(x), pt.sigmoid(x)], [values])


@pytest.mark.parametrize(
    "build",
    [
        lambda a, x: [pt.gammainc(a, x), pt.gammaincc(a, x), pt.polygamma(a.astype("int8"), x)],
        pytest.param(lambda a, x: [pt.iv(a, x), pt.kv(a, x), pt.jv(-a, x)], marks=pytest.mark.slow),
        pytest.param(lambda a, x: [pt.betainc(a, 2, x)], marks=pytest.mark.slow),
        pytest.param(
            lambda a, x: [pt.gammaincinv(a, x), pt.gammainccinv(a, x), pt.betaincinv(a, 2, x)],
            marks=pytest.mark.slow,
        ),
        pytest.param(lambda a, x: [pt.hyp2f1(a, 2, 3.2, -9 * x)], marks=pytest.mark.slow),
    ],
    ids=["gamma", "bessel", "beta", "quantiles", "hyp2f1"],
)
def test_functions_with_parameters(build):
    a, x = symbolic(A[:, None], X[None])
    compare([a, x], build(a, x), [A[:, None], X[None]])


@pytest.mark.parametrize(
    "build",
    [
        lambda a, x: pt.gammainc(a, 9 * x),
        pytest.param(lambda a, x: pt.betainc(a, a + 1, x), marks=pytest.mark.slow),
        pytest.param(lambda a, x: pt.hyp2f1(a, 2 * a, a + 3, x / 2), marks=pytest.mark.slow),
    ],
    ids=["gammainc", "betainc", "hyp2f1"],
)
def test_gradient_graphs_with_scalar_loops(build):
    a, x = symbolic(A, X)
    compare([a, x], pt.grad(build(a, x).sum(), [a, x]), [A, X])


def test_under_jax_transformations():
    compare_transformed(lambda a, x: pt.gammaln(a) + pt.erfcx(a * x), A, X)


def test_complex_arguments_run_as_python_code():
    z = pt.zvector("z")
    with pytest.warns(jl.FallbackWarning):
        result = pytensor.function([z], 2 * pt.erf(z), mode="JAXLINKER")(X + 1j)
    np.testing.assert_allclose(result, 2 * scipy.special.erf(X + 1j))
