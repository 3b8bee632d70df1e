"""Every row of the shared table, through every front end that has it, against NumPy or SciPy."""

import importlib.util
import inspect

import numpy as np
import pytest
import scipy.special

import jaxlinker as jl
from jaxlinker.numerics.elementwise import FUNCTIONS
from jaxlinker.ops.elementwise import Elementwise

INF, NAN = np.inf, np.nan
EXACT = [0, 1, -1, 2, -2, 0.5, -0.5, 2.5, 3, 4, 8, 10, 49, 81, 100, 1e3, 1e7, 2.0**29]
EXTREME = [1e-30, -1e-30, 3.9, 4.2, 5.5, 20, -20, 1e30, -1e30, INF, -INF, NAN]
INTEGERS = [0, 1, -1, 2, 7, -12, 30]
ON_INTEGERS = "gcd bitwise_and bitwise_or bitwise_xor invert left_shift right_shift".split()
# These must be right to the bit at the exact points where their value is whole.
WHOLE = "log2 log10 exp2 power divide sqrt floor_divide".split()
CANCELLING = "sinc", "logaddexp2"
OTHER_NAMES = {
    "sigmoid": scipy.special.expit,
    "softplus": lambda x: np.logaddexp(0, x),
    "log1mexp": lambda x: np.where(x < -1, np.log1p(-np.exp(x)), np.log(-np.expm1(x))),
    "trigamma": lambda x: scipy.special.polygamma(1, x),
    "airy_ai": lambda x: scipy.special.airy(x)[0],
    "i0": scipy.special.i0,
    "conj": np.conj,
}
# SciPy gives up, or loses its digits, far out or at poles. test_special.py has those, by mpmath.
TAME = """airy_ai betainc betaincinv digamma gamma gammainc gammaincc gammainccinv gammaincinv
hyp2f1 i0 i1 iv ive j0 j1 jv kv kve owens_t polygamma sinc trigamma y0 y1 zeta""".split()


def oracle(name):
    return OTHER_NAMES.get(name) or getattr(np, name, None) or getattr(scipy.special, name)


def points(name, dtype):
    arity = getattr(oracle(name), "nin", None) or {"where": 3, "polygamma": 2, "zeta": 2}.get(
        name, 1
    )
    if name in ON_INTEGERS:
        columns = [INTEGERS, [0, 1, 5] if "shift" in name else INTEGERS][:arity]
        dtype = dtype.replace("float", "int")
    elif name in TAME:
        columns = [[1, 2, 3]] * (arity - 1) + [[0.125, 0.5, 0.75] + [1, 2, 10] * (arity < 3)]
    else:
        columns = [EXACT + EXTREME] * arity
    return [x.ravel().astype(dtype) for x in np.meshgrid(*columns)]


def native(name, inputs):
    variables = [jl.tensor(None, x.dtype, (None,)) for x in inputs]
    return jl.function(variables, Elementwise(name, len(inputs))(*variables))(*inputs)


def pytensor(name, inputs):
    import pytensor.tensor as pt

    from jaxlinker.pytensor import link

    other = {"round": lambda x: pt.round(x, "half_to_even"), "expit": pt.sigmoid}
    short = {"subtract": "sub", "multiply": "mul", "negative": "neg", "divide": "true_div"}
    short |= {"floor_divide": "floor_div", "remainder": "mod", "power": "pow", "square": "sqr"}
    function = other.get(name) or getattr(pt, short.get(name, name), None)
    if function is None or name in ("logaddexp", "iv", "kv", "sinc", "hypot", "signbit"):
        return None  # It has none, or builds it from others.
    variables = [pt.vector(dtype=x.dtype.name) for x in inputs]
    if name == "polygamma":
        variables[0], inputs = pt.lvector(), [inputs[0].astype("int64"), inputs[1]]
    return link(variables, function(*variables))(*inputs)


def torch(name, inputs):
    import torch

    import jaxlinker.torch

    short = {"invert": "bitwise_not", "power": "pow", "equal": "eq", "gammaln": "lgamma"}
    short |= {side: f"bitwise_{side}" for side in ("left_shift", "right_shift")}
    short |= {order: f"bessel_{order}" for order in ("j0", "j1", "y0", "y1")}
    short |= {f"k{n}": f"modified_bessel_k{n}" for n in "01"}
    short |= {f"k{n}e": f"scaled_modified_bessel_k{n}" for n in "01"}
    function = getattr(torch, short.get(name, name), None)
    function = function or getattr(torch.special, short.get(name, name), None)
    if not inspect.isroutine(function) or name in ("imag", "where", "polygamma"):
        return None  # It has none, or not for these dtypes.
    tensors = [torch.tensor(x) for x in inputs]
    # The audit would refuse where eager is at fault: its fmod is NaN if the quotient overflows.
    found = np.asarray(jaxlinker.torch.compile(function, tensors, audit=False)(*tensors))
    with np.errstate(all="ignore"):
        eager, expected = function(*tensors).numpy(), oracle(name)(*inputs)
    # Where PyTorch means something else, as for the sign of a NaN, it is the oracle.
    differs = ~np.isclose(eager, expected, rtol=1e-3, atol=1e-30, equal_nan=True)
    return np.where(differs & np.isclose(found, eager, equal_nan=True), expected, found)


FRONT_ENDS = [native, *(f for f in (pytensor, torch) if importlib.util.find_spec(f.__name__))]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.halved
def test_a_row_at_its_exact_and_extreme_points(name, dtype):
    inputs = points(name, dtype)
    expected = oracle(name)(*inputs)
    for front_end in FRONT_ENDS:
        if (found := front_end(name, inputs)) is None:
            continue
        found, where = np.asarray(found), front_end.__name__
        rtol = 3e-5 if dtype == "float32" else 1e-11
        floor = np.finfo(dtype).tiny * 4  # test_subnormal.py has what is smaller.
        floor = np.finfo(dtype).eps if name in CANCELLING else floor
        np.testing.assert_allclose(found, expected, rtol, floor, err_msg=where)
        if name in WHOLE:
            whole = np.isin(inputs, EXACT).all(0) & (expected == np.round(expected))
            whole &= (abs(expected) < 2**24) & (expected != 0)
            np.testing.assert_array_equal(found[whole], expected[whole], where)
        if name in ("erf", "tanh", "sigmoid", "expit", "sin", "cos"):
            assert np.nanmax(abs(found)) <= 1, where


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_erf_stays_within_one(front_end):
    assert front_end("erf", [np.linspace(3, 6, 3001, dtype="float32")]).max() <= 1


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_log10_of_a_power_of_ten_is_whole(front_end):
    found = front_end("log10", [np.array([float(10**n) for n in range(23)])])
    np.testing.assert_array_equal(found, np.arange(23))


@pytest.mark.parametrize("size", [1e-25, 1e25])
@pytest.mark.parametrize("n", [3, 5000])
def test_divisors_whose_product_is_out_of_range(size, n):
    x, y, z = inputs = [jl.tensor(name, "float32", (n,)) for name in "xyz"]
    twice = x / y / z
    outputs = [twice, jl.grad((x / y).sum(), y), jl.grad((twice * x).sum(), x)]
    found = jl.function(inputs, outputs)(*[np.full(n, size, "float32")] * 3)
    for got, wanted in zip(found, [1 / size, -1 / size, 2 / size], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6)


@pytest.mark.parametrize("function", [jl.erf, jl.gammaln, jl.sigmoid, jl.log10])
def test_a_function_of_a_python_number_is_weakly_typed(function):
    x = jl.scalar("x", "float32")
    assert jl.function([x], function(2.0) * x)(1.0).dtype == "float32"
