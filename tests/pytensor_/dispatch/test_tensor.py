"""Dense tensor Ops beside PyTensor's Python mode."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor import ifelse
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import vectorize_graph
from pytensor.raise_op import Assert, CheckAndRaise
from pytensor.scalar import ScalarLoop, float64
from pytensor.tensor import extra_ops
from pytensor.tensor.elemwise import Elemwise

from tests.pytensor_.compare import compare, compare_errors, compare_transformed, symbolic

pytestmark = pytest.mark.usefixtures("strict_jax")

RNG = np.random.default_rng(0)
A, B = RNG.uniform(0.1, 0.9, (2, 3, 4))
V, I = A[0], np.array([2, 0, -1, 2])  # noqa: E741
EDGES = np.array([-np.inf, -2.5, -1, -0.5, 0, 0.5, 1, 1.5, 2.5, np.inf, np.nan])
UNARY = """abs ceil floor trunc reciprocal log log2 log10 log1p exp exp2 expm1 sqrt cos arccos sin
arcsin tan arctan cosh arccosh sinh arcsinh tanh arctanh isnan isinf neg sqr sign round
round_half_away_from_zero""".split()
BINARY = "add sub mul true_div int_div mod pow maximum minimum arctan2 lt le gt ge eq neq".split()


def test_elementwise_at_the_edges():
    args = np.meshgrid(EDGES, EDGES)
    x, y = symbolic(*args)
    outputs = [getattr(pt, f)(x) for f in UNARY] + [getattr(pt, f)(x, y) for f in BINARY]
    compare([x, y], [*outputs, pt.clip(x, y, 1), pt.switch(x, y, 2)], args)


@pytest.mark.parametrize("dtypes", ["int8 uint8", "int32 float32", "int64 float32", "bool int16"])
def test_each_node_computes_in_its_declared_dtype(dtypes):
    args = [np.array([1, 0, 100, 7]).astype(dtype) for dtype in dtypes.split()]
    args[1] = args[1][::-1]
    x, y = symbolic(*args)
    outputs = [getattr(pt, f)(x, y) for f in BINARY if f != "pow"]
    compare([x, y], [*outputs, pt.log(y), x.sum(), y.prod(), x.mean(), x @ y], args)


def halving(x):
    state = float64("state")
    loop = ScalarLoop(init=[state], update=[state / 2], until=state < 0.2)
    return Elemwise(loop)(20, x)[0]


def gated(x, y):
    a, b = x.type(), y.type()
    return OpFromGraph([a, b], [pt.tanh(a) * b])(x, y)


def batched_sort(x):
    row = pt.dvector()
    return vectorize_graph(pt.sort(row)[: row.size // 2], {row: x})


TRACEABLE = {
    "reductions": (lambda x: [x.sum(0), x.prod(), x.max(1), x.min(), x.argmax(0), x.var()], A),
    "softmax": (lambda x: [pt.special.softmax(x, 1), pt.logsumexp(x, 0)], A),
    "products": (lambda x, y: [x @ y.T, x[None] @ y.T, pt.einsum("ij,ij->j", x, y)], A, B),
    "shapes": (lambda x: [x.reshape((x.shape[1] // 2, -1)), x.T[None], pt.tile(x, (2, 1))], A),
    "sizes": (lambda x: [pt.eye(x.shape[0], k=1), pt.arange(x.size), pt.full(x.shape, x[0, 0])], A),
    "joins": (lambda x, y: [pt.join(1, x, y), *pt.split(x, [1, x.shape[0] - 1], n_splits=2)], A, B),
    "pad": (lambda x: [pt.pad(x, 2), pt.pad(x, 1, mode="wrap"), pt.roll(x, 1), pt.tril(x)], A),
    "diagonals": (
        lambda x: [
            pt.diagonal(x, 1),
            pt.diag(x[0]),
            extra_ops.fill_diagonal_offset(x, x[2, 0], -1),
        ],
        A,
    ),
    "gather": (lambda x, i: [x[i], x[1:, i], x[i, i], x[i[0]], x[::-1, -1]], A, I),
    "scatter": (lambda x, i: [x[i].inc(x[0]), x[0, i[:2]].set(2.0), x[1:].inc(x[:-1])], A, I),
    "duplicates": (lambda x, i: pt.inc_subtensor(x[i], x, ignore_duplicates=True), V, I),
    "masked_sum": (lambda x: [pt.log(x[x > 0.5] - 0.5).sum(), x[x[:, 0] > 0.2].sum(0)], A),
    "masked_mean": (lambda x: [x[x > 0.5].mean(), x[x > 0.5].var()], A),
    "masked_product": (
        lambda x: [pt.exp((y := x[x[:, 0] > 0.2]) @ x[0]).sum(), y.T @ y, (x @ y.T).max(1)],
        A,
    ),
    "masked_logsumexp": (
        lambda x: [pt.logsumexp(x[x > 0.5]), pt.logsumexp(x[x[:, 0] > 0.2], axis=1).sum()],
        A,
    ),
    "masked_write": (lambda x: [x[x[:, 0] > 0.2].set(x[0]), x[x > 0.5].set(x[x > 0.5] ** 2)], A),
    "sorting": (lambda x: [pt.sort(x), pt.argsort(x, 0), pt.cumprod(x, 1)], A),
    "searching": (lambda x, y: pt.searchsorted(x, y, sorter=pt.argsort(x)), V, B),
    "ravel": (
        lambda i: [
            *pt.unravel_index(abs(i) * 5, (3, 4), order="F"),
            pt.ravel_multi_index((i, i + 1), (2, 3), mode="wrap", order="F"),
        ],
        I,
    ),
    "choose": (lambda x, i: pt.choose(i, x, mode="clip"), A, I),
    "permute": (lambda x: pt.basic.permute_row_elements(x, [3, 0, 1, 2], inverse=True), A),
    "ifelse": (lambda x: ifelse(x[0] > 0.5, pt.exp(x), -x), V),
    "op_from_graph": (lambda x, y: gated(x, gated(x, y)), A, B),
    "scalar_loop": (halving, A),
    "blockwise": (batched_sort, A),
}


@pytest.mark.parametrize("name", TRACEABLE)
@pytest.mark.halved
def test_directly_and_under_transformations(name):
    compare_transformed(*TRACEABLE[name])


def test_sizes_from_arguments():
    x, n = pt.dvector("x"), pt.lscalar("n")
    outputs = [pt.eye(n), x.reshape((n, -1)), x[:n], pt.repeat(x, n), extra_ops.bartlett(n)]
    compare([x, n], outputs, [V, 2], [V, 4], [A.ravel(), 3])


def test_shapes_from_data():
    x, i = pt.dvector("x"), pt.lvector("i")
    outputs = [
        x[x > 0.5],
        *pt.nonzero(i),
        *pt.unique(i, return_index=True, return_inverse=True, return_counts=True),
        extra_ops.bincount(i),
        pt.repeat(x, i),
        x[: x.argmax()],
        ifelse(x[0] > 0.5, x, x[1:]),
        pt.grad(x[x > 0.5].prod(), x),
    ]
    compare([x, i], outputs, [V, abs(I)], [1 - V, [0, 0, 3, 3]], [np.zeros(12), np.arange(12) % 2])


def test_a_guarded_assert_does_not_fire():
    x = pt.dscalar("x")
    compare([x], ifelse(x > 0, pt.log(Assert("positive")(x, x > 0)), x), [-1.0], [2.0])


@pytest.mark.parametrize(
    "build",
    [
        lambda x, i: x[i + 2],
        lambda x, i: x[i[0] + 2].set(0),
        lambda x, i: x[i - 9].inc(1),
        lambda x, i: x[i].inc(x[: i.size // 4]),
        lambda x, i: x[i > 0].set(x[:3]),
        lambda x, i: x + x[: i.size // 4],
        lambda x, i: x * x[1:],
        lambda x, i: x * pt.ones(i[0]),
        lambda x, i: x @ x[1:],
        lambda x, i: x.reshape((i[0], 3)),
        lambda x, i: pt.alloc(0.0, i[2]),
        lambda x, i: pt.specify_shape(x, [i[0]]),
        lambda x, i: i**i,
        lambda x, i: pt.repeat(x, i),
        lambda x, i: x[x > 9].max(),
        lambda x, i: pt.unravel_index(i, (2, 2))[0],
        lambda x, i: Assert("no")(x, (i > 0).all()),
        lambda x, i: CheckAndRaise(KeyError, "no")(x, (i > 0).all()),
    ],
)
def test_raises_what_the_python_mode_raises(build):
    x, i = symbolic(V, I)
    compare_errors([x, i], build(x, i), [V, I])


def test_an_error_names_variables_and_the_users_line():
    effect, group = pt.dvector("effect"), pt.lvector("group")
    picked = effect[group]
    message = str(compare_errors([effect, group], picked, [V, [0, 4]]))
    for part in ("index 4", "effect: float64[4]", "picked = effect[group]"):
        assert part in message


@pytest.mark.parametrize("floatX", ["float32", "float64"])
def test_dtypes_do_not_follow_floatX(floatX):
    with pytensor.config.change_flags(floatX=floatX):
        x, n = pt.dscalar(), pt.lscalar()
        compare([x, n], [x + 1, n + 1, n / 3], [1e-10, 2**40], rtol=1e-15)


def test_a_reversed_slice_of_one_row():
    x = pt.tensor("x", shape=A.shape)
    compare([x], x[4:1:-2].mean(0), [A])


def test_signed_and_unsigned_integers_compare_exactly():
    args = np.array([2**63 + 1, 2**53 + 1, 0], "uint64"), np.array([2**63 - 1, 2**53, -1])
    a, b = symbolic(*args)
    compare([a, b], [pt.eq(a, b), a > b, b >= a], args)


def test_whole_quotients_are_exact():
    x = pt.dvector("x")
    compare([x], [pt.floor(x / (x.size + 41)), pt.floor(x / x[0])], [49 * np.arange(1.0, 9)])


def test_scalar_ops_outside_elemwise():
    x, y = pt.dscalars("x", "y")
    compare([x, y], [pytensor.scalar.second(x, y), pytensor.scalar.exp(x) * y], [1.0, 2.0])


def test_false_times_nan_is_nan():
    args = [np.array([False, True]), np.float32([np.nan, 2])]
    mask, x = symbolic(*args)
    compare([mask, x], mask * x, args)


def test_a_diagonal_of_leading_axes():
    x = pt.dtensor3("x")
    outputs = [pt.diagonal(-x, -1), pt.diagonal(pt.exp(x), 1, 2, 0), pt.diagonal(x + 1, 0, 2, 1)]
    compare([x], outputs, [A.reshape(3, 2, 2)])


@pytest.mark.parametrize("columns", [1, 2])
def test_a_long_transposed_matrix_times_a_column(columns):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(300, 20)), rng.normal(size=(300, columns))
    a, b = pt.dmatrices("a", "b")
    compare([a, b], [a.T @ b, a.T @ b[:, 0]], values)
    compare_errors([a, b], a.T @ b, [values[0], values[1][1:]])
