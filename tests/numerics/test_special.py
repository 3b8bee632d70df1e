"""Values of the special functions, against SciPy and, where SciPy falls short, mpmath."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special as sc

from jaxlinker.numerics import special
from tests.numerics.special_cases import CASES, Draw, as_float32, exactly, relative_error

INF, NAN = np.inf, np.nan
# Every call of one function has this length, so that it compiles once.
SIZE = 1024
ENDS = [-INF, -200.5, -2, -1.5, -1, -0.5, -0.0, 0, 1e-100, 0.5, 1, 1.5, 2, 171.5, 1e100, INF, NAN]
FINITE = [x for x in ENDS if not abs(x) > 1000]
SHAPES = [-1, 0, 0.5, 1, 2, 1e3, INF, NAN]
LEVELS = [-1, 0, 1e-30, 0.3, 1, 2, NAN]
ORDERS = [-20.5, -2, -1, -0.5, 0, 0.5, 1, 2, 30]
EDGES = {
    "polygamma": ([-1, 0, 1, 2, 5], [x for x in ENDS if x != -200.5]),
    "zeta": ([-1, 0.5, 1, 1.5, 2, 4, NAN], FINITE),
    "owens_t": (ENDS, ENDS),
    **dict.fromkeys(["gammainc", "gammaincc"], (ENDS, ENDS)),
    **dict.fromkeys(["gammaincinv", "gammainccinv"], ([-1, 0.5, 1, 2, 1e6, NAN], LEVELS)),
    "betainc": (SHAPES, SHAPES, LEVELS),
    "betaincinv": ([-1, 0, 0.5, 2, 1e3, NAN],) * 2 + (LEVELS,),
    "hyp2f1": ([-3, -1.5, 0.25, 1], [-1, 0.5, 2], [-2, -0.7, 0, 1.5, 4], [-3, -1, 0, 0.3, 1, 2.5]),
    **dict.fromkeys(["jv", "iv", "kv"], (ORDERS, [-INF, -2, 0, 1e-3, 1, 2, 30, INF, NAN])),
    **dict.fromkeys(["ive", "kve"], (ORDERS, [-2, 1e-3, 1, 30, 1e8, NAN])),
    **dict.fromkeys(["j0", "j1", "y0", "y1", "airy_ai"], ([*FINITE, -INF],)),
}


@pytest.fixture(autouse=True)
def wide():
    with jax.enable_x64(), np.errstate(all="ignore"):
        yield


def evaluate(name, *args):
    padded = [np.resize(arg, SIZE) for arg in args]
    return np.asarray(getattr(special, name)(*padded))[: len(args[0])]


def assert_close(actual, expected, args, tolerance):
    wrong = relative_error(actual, expected) > tolerance
    assert not wrong.any(), np.column_stack([*args, actual, expected])[wrong][:5].tolist()


def test_every_function_has_a_case():
    assert sorted(CASES) == sorted(special.__all__)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.halved
def test_values(name):
    args = CASES[name].sample(Draw(SIZE))
    actual, expected = evaluate(name, *args), CASES[name].scipy(*args)
    disputed = relative_error(actual, expected) > 1e-11
    expected[disputed] = exactly(name, *(arg[disputed] for arg in args))
    assert_close(actual, expected, args, 1e-10)
    assert np.median(relative_error(actual, expected)) < 2e-14


@pytest.mark.parametrize("name", CASES)
def test_poles_infinities_and_arguments_out_of_range(name):
    args = [grid.ravel().astype(float) for grid in np.meshgrid(*EDGES.get(name, [ENDS]))]
    assert_close(evaluate(name, *args), CASES[name].scipy(*args), args, 1e-10)


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("ndtri_exp", (-800,)),
        ("hyp2f1", (1.5, 2, 3.2, -2)),
        ("hyp2f1", (1, 1, 2, -1e100)),
        ("hyp2f1", (2, 3, 5 + 1e-12, 1 - 1e-15)),
        ("hyp2f1", (-16.4775, -13.41, -28.2303, 0.99999)),
        ("hyp2f1", (-5 + 1e-12, 9.5, 2.25, 0.9999)),
        ("hyp2f1", (-52, 20.287, 9.5645, 1.08)),
        ("hyp2f1", (6.5, -9, 4.5, 1 - 1e-8)),
        ("hyp2f1", (120.5, 80.25, 300, 0.95)),
        ("gammaincc", (1e-200, 0.5)),
        ("gammainc", (1e6, 9.9e5)),
        ("gammainc", (1e7, 9.9857e6)),
        ("betainc", (3, 1e-12, 0.999)),
        ("betainc", (1e7, 2.5, 1 - 4e-7)),
        ("betaincinv", (1.0985, 8e-7, 2.7e-25)),
        ("jv", (0.3, 1e15)),
        ("jv", (-5 - 1e-9, 0.5)),
        ("jv", (-300.25, 295)),
        ("ive", (2.5, 1e12)),
        ("iv", (0, 713)),
        ("i0", (713,)),
        ("kv", (0.001, 1e-200)),
        ("kve", (2.5, 1e12)),
    ],
)
def test_hard_points(name, point):
    args = np.array(point, float)[:, None]
    assert_close(evaluate(name, *args), exactly(name, *args), args, 1e-11)


def test_factorials_and_zeros_are_exact():
    n = np.arange(1.0, 24)
    np.testing.assert_array_equal(evaluate("gamma", n), sc.gamma(n))
    np.testing.assert_array_equal(evaluate("gammaln", n[:2]), 0)


QUICK = {"gamma", "gammaln", "digamma", "erfcx", "ndtri_exp", "gammaincc"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in CASES]
)
def test_float32_without_64_bit_types(name):
    args = as_float32(CASES[name].sample(Draw(SIZE)))
    expected = evaluate(name, *(arg.astype(float) for arg in args))
    with jax.enable_x64(False):
        actual = evaluate(name, *args)
    assert actual.dtype == "float32"
    error = relative_error(actual, expected)
    assert np.median(error) < 3e-6
    assert error.max() < 1e-2


@pytest.mark.parametrize("name", CASES)
def test_shapes_broadcast_and_the_dtype_is_kept(name):
    dtype = "bfloat16"
    shapes = [(2, 1), (), (3,), (0, 1, 1)][: len(CASES[name].sample(Draw(1)))]
    result = jax.eval_shape(
        getattr(special, name), *(jax.ShapeDtypeStruct(s, dtype) for s in shapes)
    )
    assert (result.shape, result.dtype) == (np.broadcast_shapes(*shapes), jnp.dtype(dtype))


def test_integers_and_python_scalars_are_promoted():
    assert special.gammaln(np.arange(3)).dtype == "float64"
    assert special.kv(1.5, np.ones(2, "float32")).dtype == "float32"


def test_complex_arguments_are_refused():
    with pytest.raises(TypeError, match="gamma takes real arguments, got complex128"):
        special.gamma(1j)


def test_erf_in_float32_is_rounded_correctly_near_one():
    x = np.float32([*np.arange(2, 5, 0.25), np.inf])
    np.testing.assert_array_equal(special.erf(np.r_[x, -x]), sc.erf(np.r_[x, -x]), strict=True)
