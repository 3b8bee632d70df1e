"""Native Ops beside NumPy. Each case is written once, for a namespace `xp`."""

import numpy as np
import pytest
import scipy.special

import jaxlinker as jl
from jaxlinker.testing import check_lowering

RNG = np.random.default_rng(0)
A, B = RNG.uniform(0.1, 0.9, (2, 3, 4))
INTS = np.array([[7, -7, 0, 3], [2, 100, -1, 0]])

UNARY = """negative abs sign square sqrt exp expm1 log log1p log2 log10 sin cos tan arcsin arccos
arctan sinh cosh tanh arcsinh arctanh floor ceil trunc round isnan isinf isfinite real imag conj
logical_not""".split()
BINARY = """add subtract multiply divide floor_divide remainder power maximum minimum arctan2
logaddexp less less_equal greater greater_equal equal not_equal logical_and logical_or""".split()

CASES = {
    "unary": (lambda xp, x: [getattr(xp, name)(x) for name in UNARY], A),
    "binary": (lambda xp, x, y: [getattr(xp, name)(x, y) for name in BINARY], A, B[0]),
    "operators": (lambda xp, x: [2 - x, x / 3, 2**x, x**2, x**-1, -x, np.ones(4) + x], A),
    "weak_scalars": (lambda xp, x: [x * 2.0, x + 1, x**0.5], A.astype("float32")),
    "integers": (lambda xp, x, y: [x // y, x % y, x & y, x | y, x ^ y, ~x, x << 2], *INTS),
    "whole_quotients": (lambda xp, n: [xp.floor(n / 49), xp.floor(n / n[0])], 49 * np.arange(1, 9)),
    "false_times_nan": (lambda xp, i: (i > 0) * xp.sqrt(i), np.array([-1, 4])),
    "integer_power": (lambda xp, x, y: x**y, np.array([-1, 3, 2, 0]), np.array([101, 70, 64, 0])),
    "where_clip": (lambda xp, x, y: [xp.where(x > y, x, 0.0), x.clip(0.3, 0.6)], A, B),
    "reductions": (
        lambda xp, x: [
            getattr(xp, name)(x, axis, keepdims=keep)
            for name in "sum prod mean var std max min argmax argmin any all".split()
            for axis, keep in [(None, False), (-1, True)]
        ],
        A,
    ),
    "small_integers": (lambda xp, x: [x.sum(), x.mean(), x.cumsum()], INTS.astype("int8")),
    "along_axis": (lambda xp, x: [x.cumsum(), x.cumprod(0), xp.sort(x), xp.argsort(x, 0)], A),
    "matmul": (lambda xp, x, y: [x @ y.T, x @ y[0], x[0] @ y[0], x[None] @ y.T], A, B),
    "reshape": (lambda xp, x: [x.reshape(-1, 2), x.reshape((x.shape[1], x.shape[0]))], A),
    "axes": (lambda xp, x: [x.T, xp.expand_dims(x, (0, -1)).squeeze(0), x.ravel()], A),
    "joins": (lambda xp, x, y: [xp.concatenate([x, y], 1), xp.stack([x, y], -1)], A, B),
    "broadcast": (lambda xp, x: xp.broadcast_to(x, (2, *x.shape)), A),
    "like": (lambda xp, x: [xp.zeros(x.shape), xp.ones(x.size), xp.full(2, x[0, 0])], A),
    "arange": (lambda xp, x: [xp.arange(x.shape[0]), xp.arange(0.5, 2, 0.3) + x[0, 0]], A),
    "slices": (lambda xp, x: [x[1], x[::-1, 1:], x[..., None, -1], x[: x.shape[0] - 1]], A),
    "arrays": (lambda xp, x, i: [x[i], x[:, i], x[i, i], x[i[0]], x[[]]], A, np.array([2, -1, 0])),
    "ellipsis": (lambda xp, x: [x[None][:, [0, 1], ..., 1], x[None, [1], ..., [0, 2], None]], A),
    "masked_sum": (lambda xp, x: [xp.log(x[x > 0.5] - 0.5).sum(), x[x > 0.5].mean()], A),
    "masked_rows": (lambda xp, x: [x[x[:, 0] > 0.2].sum(0), x[:, x[0] > 0.2].max(1)], A),
    "masked_pair": (lambda xp, x, y: (x[x > 0.5] * y[x > 0.5]).sum(), A, B),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:divide by zero", "ignore:invalid value")
@pytest.mark.halved
def test_agrees_with_numpy(name):
    case, *args = CASES[name]
    check_lowering(lambda *xs: case(jl, *xs), lambda *xs: case(np, *xs), *args)


def test_special_functions():
    check_lowering(
        lambda x: [jl.sigmoid(x), jl.erf(x), jl.gammaln(x), jl.logsumexp(x, 0)],
        lambda x: (
            [getattr(scipy.special, f)(x) for f in ("expit", "erf", "gammaln")]
            + [scipy.special.logsumexp(x, 0)]
        ),
        A,
    )


@pytest.mark.parametrize("x", [np.array([[3.0, 0, 3], [np.nan, 0, np.nan]]), np.zeros((0, 2))])
def test_shapes_from_data(x):
    def case(xp, x):
        return [x[x > 0], xp.argwhere(x), xp.unique(x), xp.unique(x[:1], axis=1), x[x[:, 0] > 0, 1]]

    check_lowering(lambda x: case(jl, x), lambda x: case(np, x), x, static=[0])


@pytest.mark.parametrize("number", [1.5, 1, True])
def test_unique_of_a_python_number(number):
    found = jl.function([], jl.unique(jl.constant(number)))()
    np.testing.assert_array_equal(found, np.unique(number), strict=True)


@pytest.mark.parametrize(("n", "m", "k"), [(3, 3, 0), (2, 4, 1), (4, 2, -2), (0, 2, 0), (2, 2, 9)])
def test_eye(n, m, k):
    check_lowering(jl.eye, np.eye, n, m, k, static=[0, 1])


def test_eye_follows_its_arguments():
    n, k = jl.scalar("n", "int64"), jl.scalar("k", "int8")
    f = jl.function([n, k], jl.eye(n + 1, k=k, dtype="int32"))
    for size, diagonal in [(2, 0), (4, 1), (2, -1)]:
        expected = np.eye(size + 1, k=diagonal, dtype="int32")
        np.testing.assert_array_equal(f(size, diagonal), expected, strict=True)
    with pytest.raises(ValueError, match="negative dimensions"):
        f(-3, 0)


@pytest.mark.parametrize(
    ("case", "error"),
    [
        (lambda x: x + x[1:], ValueError),
        (lambda x: x @ x, ValueError),
        (lambda x: x.reshape(5, -1), ValueError),
        (lambda x: x[3], IndexError),
        (lambda x: x[0, 0, 0], IndexError),
        (lambda x: x[x[0] > 0], IndexError),
        (lambda x: x[x[0]], IndexError),
        (lambda x: x[x.argmax() + 3], IndexError),
        (lambda x: x[x > 9].max(), ValueError),
        (lambda x: x.argmax() ** -x.argmin(), ValueError),
    ],
)
def test_raises_as_numpy_does(case, error):
    with pytest.raises(error):
        case(A)
    x = jl.tensor("x", "float64", (None, None))
    with pytest.raises(error):
        jl.function([x], case(x))(A)
