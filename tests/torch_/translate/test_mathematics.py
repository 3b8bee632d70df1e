"""The mathematical operators against eager PyTorch, at the values where libraries disagree."""

from functools import partial
from math import inf, nan

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import linalg, special, tensor

from tests.torch_.agree import recent
from tests.torch_.translate.tables import (
    Table,
    assert_same,
    check_gradients,
    check_values,
    compile_rows,
)

EDGES = tensor([-inf, -3.0, -1.0, -0.5, -0.0, 0.0, 0.25, 0.5, 1.0, 2.5, 3.0, 8.0, 1e3, inf, nan])
TIES = tensor([[2, 0, 2, 1, 0, 4], [1, nan, -inf, -nan, 1, inf], [0, -0.0, 3, 3, 0, -1]])


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


def randn(*shape, dtype=torch.float64, seed=0):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def test_functions_of_one_argument():
    rows = {
        **named(torch, "abs sign angle sqrt rsqrt reciprocal exp2 log2 log10 log1p asin acosh"),
        **named(torch, "atanh round frac signbit sinc logit nan_to_num digamma lgamma erfinv"),
        **named(special, "entr ndtr ndtri log_ndtr erfcx i0e i1e spherical_bessel_j0"),
        **named(F, "relu relu6 elu selu celu silu mish softplus logsigmoid hardswish hardsigmoid"),
        **named(F, "hardshrink softshrink leaky_relu"),
        "frexp": torch.frexp,
        "decimals": lambda x: (x.round(decimals=1), x.round(decimals=-1)),
        "powers": lambda x: (x**0.5, x**-0.5, x**0, x**3, x**-2, x**1.5, 2**x),
        "clamp": lambda x: (x.clamp(0, 1), x.clamp(1, 0), x.clamp_min(0)),
    }
    check_values(rows, EDGES)


def test_functions_of_two_arguments():
    rows = {
        **named(torch, "atan2 copysign hypot maximum fmax fmin xlogy logaddexp pow heaviside"),
        **named(torch, "fmod remainder floor_divide clamp_min logical_xor isclose"),
        "trunc": partial(torch.div, rounding_mode="trunc"),
        "xlog1py": special.xlog1py,
    }
    check_values(rows, EDGES[:, None].clone(), EDGES)


def test_results_that_must_be_whole_are_exact():
    rows = {
        "quotient": lambda n: ((n * 41).abs() / 41, (n * 49).abs() / 49, n[:42] / n[41]),
        "mean": lambda n: ((n[:41] >= 0).to(n.dtype).mean(), (n[:49] >= 0).to(n.dtype).mean()),
        "truncated": lambda n: torch.div(n * 41, 41.0, rounding_mode="trunc"),
        "log2": lambda n: n.exp2().log2(),
        "log10": lambda n: (10 ** n[:10]).log10(),
    }
    for dtype in (torch.float32, torch.float64):
        check_values(rows, torch.arange(64, dtype=dtype), exact=True)


def test_integers():
    rows = {
        **named(torch, "floor_divide remainder fmod pow gcd lcm bitwise_left_shift div"),
        "shift": lambda x, y: x >> y,
        "trunc": partial(torch.div, rounding_mode="trunc"),
        "wraps": lambda x, y: (x.to(torch.uint8) + 300, x.to(torch.int8) * -129, x.byte() == -1),
        "booleans": lambda x, y: ((x > 0) + (y > 0), (x > 0) * (y > 0), (x > 0).sum(), (x > 0) + 1),
    }
    x = tensor([-(2**62), -7, -1, 0, 1, 2, 7, 2**53 + 1])[:, None]
    check_values(rows, x, tensor([-3, -2, 1, 2, 5, 63, 64, 70]))


def test_promotion():
    dtypes = [torch.bool, torch.uint8, torch.int32, torch.bfloat16, torch.float64, torch.complex64]
    vectors = [tensor([1, 0, 3]).to(dtype) for dtype in dtypes]
    rows = {
        f"{i}": lambda *xs, i=i: [xs[i] * y for y in (True, 2, 0.5, *xs[i:], xs[2][2], xs[4][2])]
        for i in range(len(dtypes))
    }
    check_values(rows, *vectors)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_floats_round_where_eager_does(dtype):
    rows = {
        "scalars": lambda x, y: (x + 0.1234, x * 0.1234, x / 0.1234, x % 0.1234, 0.1234 - x),
        "chain": lambda x, y: (x * y + x) * y - x,
        "round trip": lambda x, y: (x.float() * 1.001).to(dtype).float(),
        "compare": lambda x, y: (x * 0 + 0.1 == 0.1, x.clamp(-0.1, 0.1)),
        "totals": lambda x, y: ((x * 0 + 1).sum(), (x * 0 + 1).cumsum(0), (x * 0 + 999).mean()),
        "next": torch.nextafter,
    }
    check_values(rows, randn(5000).to(dtype), randn(5000, seed=1).to(dtype), exact=True)


def test_complex():
    rows = {
        **named(torch, "abs angle sgn sqrt exp log2 tanh sigmoid reciprocal var view_as_real"),
        "conj": lambda z: z.conj() * z.imag + z.real,
        "branches": lambda z: (torch.logaddexp(z * 5, z.mT), (z * 5).logcumsumexp(1)),
        "polar": lambda z: torch.polar(z.real, z.imag),
        "norm": lambda z: (linalg.vector_norm(z), linalg.vector_norm(z, 3, 0)),
        "fft": lambda z: (torch.fft.ifft2(z, norm="ortho"), torch.fft.hfft(z, 7)),
        "real fft": lambda z: (torch.fft.rfftn(z.real, norm="forward"), torch.fft.irfft2(z)),
        "solve": lambda z: (linalg.solve(z, z.mT, left=False), linalg.pinv(z[:2]), linalg.det(z)),
    }
    check_values(rows, randn(4, 4, dtype=torch.complex128))


def test_the_gradient_of_the_spectrum_of_an_empty_matrix():
    check_gradients({"eig": lambda a: [y.abs() for y in linalg.eig(a)]}, randn(0, 0))


def test_gradients_at_kinks():
    rows = {
        **named(torch, "abs sign relu sinc"),
        **named(F, "relu6 hardtanh leaky_relu elu selu softplus logsigmoid hardswish hardsigmoid"),
        **named(F, "hardshrink softshrink silu mish gelu"),
        "clamp": lambda x: x.clamp(0, 1),
        "clamp_min": lambda x: x.clamp_min(0),
        "threshold": lambda x: F.threshold(x, 0.5, 2.0),
        "logit": lambda x: x.logit(0.25),
        "l1": lambda x: F.l1_loss(x, torch.zeros_like(x)),
        "huber": lambda x: F.huber_loss(x, torch.zeros_like(x)),
    }
    check_gradients(rows, tensor([-1e3, -3, -1, -0.5, 0, 0.25, 0.5, 1, 3, 6, 1e3]))


def test_gradients_at_ties():
    rows = {
        **named(torch, "maximum minimum fmax fmin clamp_min clamp_max atan2 copysign logaddexp"),
        **named(torch, "dist cdist"),
        "clamp": lambda x, y: x.clamp(y, y.flip(0, 1)) + x.clamp(0 * y, y - y.detach()),
        "max": lambda x, y: x.max(),
        "amax": lambda x, y: x.amax(1),
        "max along": lambda x, y: x.max(1),
        "median": lambda x, y: x.median(),
        "sort": lambda x, y: x.sort(descending=True, stable=True),
        "cummax": lambda x, y: x.cummax(1),
        "products": lambda x, y: x.cumprod(1) + x.prod(1, keepdim=True),
        "std": lambda x, y: x.std(1),
        "norms": lambda x, y: torch.stack([x.norm(p, 1) for p in (0.5, 1, 2, 3, inf)]),
        "normalize": lambda x, y: F.normalize(x, eps=0.1),
        "cross entropy": lambda x, y: F.binary_cross_entropy(x / 2, y.detach() / 2),
    }
    x = tensor([[0.0, 0, 0, 0], [2, 1, 2, 0], [1, 1, 0.5, 2]], dtype=torch.float64)
    check_gradients(rows, x, torch.cat([x[:1], x[1:].flip(1)]))


def test_order_with_ties_and_nan():
    rows = {
        "sort": lambda x: [x.sort(stable=True, descending=flag) for flag in (False, True)],
        "topk": lambda x: (x.topk(3)[0], x.topk(3, largest=False)[0], x.kthvalue(2)[0]),
        "extremes": lambda x: (x.max(1), x.min(0, True), x.argmax(), x.amin(1), x.aminmax(dim=1)),
        "running": lambda x: (x.cummax(1), x.cummin(1), x[0].logcumsumexp(0)),
        "middle": lambda x: (x.median(1), x.nanmedian(1), x.median(), x.nanmedian(), x[0].mode()),
        "search": lambda x: [torch.searchsorted(x[0].sort()[0], x, right=r) for r in (False, True)],
    }
    check_values(rows, TIES)


@recent
def test_counts():
    rows = {
        "distinct": lambda x: x[0].unique(return_inverse=True, return_counts=True),
        "runs": lambda x: x[2].unique_consecutive(return_inverse=True, return_counts=True),
        "counts": lambda x: (x[0].histc(4), x[0].long().bincount(x[0], 7)),
    }
    check_values(rows, TIES)


def test_creation():
    rows = {
        "arange": lambda x: (torch.arange(0, 1, 0.1), torch.arange(9, -2, -3, dtype=torch.int8)),
        "linspace": lambda x: (torch.linspace(-1, 2, 7), torch.linspace(0, 9, 5, dtype=torch.long)),
        "filled": lambda x: (x.new_full((2,), 2**40, dtype=torch.long), torch.ones_like(x).bool()),
        "triangles": lambda x: (x.tril(-1), (x > 0).triu(1), torch.triu_indices(3, 4, 1)),
        "windows": lambda x: [
            getattr(torch, f"{name}_window")(length, periodic)
            for name in ("hann", "hamming", "blackman", "bartlett", "kaiser")
            for length, periodic in ((1, True), (6, True), (5, False))
        ],
    }
    check_values(rows, randn(3, 4))


def test_lengths_that_change_between_calls():
    rows = {
        "spread": lambda x: (x.var(0), x.std(), x.mean(0), x.median(0)[0]),
        "ranges": lambda x: (torch.arange(len(x.T) * x.shape[0]), torch.arange(0.5, x.shape[0])),
        "sized": lambda x: (
            x / x.shape[0],
            x.tril(),
            x.topk(x.shape[0] - 1, 0),
            x.new_ones(x.shape),
        ),
        "distances": lambda x: torch.cdist(x, x, 1.5),
    }
    shapes = {"args": ({0: torch.export.Dim.DYNAMIC},)}
    compiled = compile_rows(rows, randn(5, 3), dynamic_shapes=shapes)
    for x in (randn(4, 3), randn(7, 3)):
        assert_same(compiled(x), Table(rows)(x))


def test_masked_elements_need_no_stage():
    rows = {
        "total": lambda x: (F.gelu(x[x > 0]).abs().sum(), (x[x > 0] / 3).mean(), x[x > 0].var())
    }
    x = randn(4, 5, dtype=torch.float32)
    assert_same(jax.jit(compile_rows(rows, x).jax_fn)(x.numpy()), Table(rows)(x))


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-1], dtype=a.dtype)


MATRIX_ROWS = {
    **named(linalg, "inv det matrix_exp svdvals eigvalsh"),
    "cholesky": lambda a: linalg.cholesky(positive(a), upper=True),
    "solve": lambda a: linalg.solve(a, a[..., 0] ** 2),
    "lu": lambda a: linalg.lu_solve(*linalg.lu_factor(a), a.exp(), left=False),
    "qr": lambda a: linalg.qr(a[..., :2])[0],
    "svd": lambda a: linalg.svd(a[..., :2])[0][..., :2].abs(),
    "pinv": lambda a: linalg.pinv(a[..., :1] @ a[..., :1, :2]),
    "hermitian pinv": lambda a: linalg.pinv(a + a.mT.detach(), hermitian=True),
    "factored": lambda a: torch.cholesky_solve(
        a.exp(), a.tril().detach() + (a - a.detach()) + 4 * torch.eye(3)
    ),
    "reflections": lambda a: linalg.householder_product(a, a[..., 0]),
}


def test_matrices():
    rows = {**MATRIX_ROWS, "status": lambda a: linalg.cholesky_ex(positive(a) - 1.5)[1]}
    check_values(rows, randn(2, 3, 3))


@pytest.mark.slow
def test_indefinite_matrices():
    def factored(z, hermitian):
        a = (z + z.mH if hermitian else z + z.mT).tril(-1) + torch.eye(5) / 4
        packed, pivots = linalg.ldl_factor(a, hermitian=hermitian)
        return packed, pivots, linalg.ldl_solve(packed, pivots, z[0], hermitian=hermitian)

    rows = {f"hermitian={flag}": partial(factored, hermitian=flag) for flag in (False, True)}
    check_values(rows, randn(6, 5, 5, dtype=torch.complex128))


def test_gradients_of_matrices():
    check_gradients(MATRIX_ROWS, randn(2, 3, 3))


def test_slices_at_bounds_from_data():
    check_values({"split": lambda x, at: x.tensor_split(at, 1)}, randn(3, 5), tensor([1, 3]))


def test_losses_and_their_gradients():
    labels, weights = tensor([[1, 3, 3], [2, -100, 0]]), tensor([1, 2, 0.5, 3]).double()
    rows = {
        "classes": lambda x: F.cross_entropy(x.permute(1, 2, 0)[..., :3], labels, weights),
        "renormalised": lambda x: F.embedding(labels.abs() % 4, x[:, 0] * 2, max_norm=1.0),
        "smoothed": lambda x: F.cross_entropy(x[0], labels[:, 1], label_smoothing=0.1),
    }
    check_values(rows, randn(6, 2, 4))
    check_gradients(rows, randn(6, 2, 4))


EYE = torch.eye(2)
REFUSED = {
    "division": (lambda x: 7 // x, tensor([1, 2]), tensor([1, 0])),
    "cholesky": (linalg.cholesky, EYE, -EYE),
    "inv": (linalg.inv, EYE, EYE * 0),
    "solve": (lambda a: linalg.solve(a, a), EYE, EYE * 0 + 1),
    "svd": (linalg.svdvals, EYE, EYE * nan),
    "eig": (linalg.eig, EYE, EYE * inf),
    "target": (lambda t: F.nll_loss(EYE, t), tensor([0, 1]), tensor([0, -1])),
    "probability": (lambda p: F.binary_cross_entropy(p, EYE), EYE, EYE * 2),
    "bincount": (torch.bincount, tensor([0, 1]), tensor([0, -1])),
    "bernoulli": (torch.bernoulli, EYE, EYE * 2),
    "multinomial": (lambda p: p.multinomial(1), EYE, EYE * 0),
}


@pytest.mark.parametrize("name", REFUSED)
def test_values_that_eager_refuses(name):
    row, good, bad = REFUSED[name]
    compiled = compile_rows({name: row}, good)
    compiled(good)
    with pytest.raises((RuntimeError, IndexError)) as eager:
        row(bad)
    with pytest.raises(eager.type):
        compiled(bad)


def test_a_number_that_overflows_its_dtype_is_refused():
    with pytest.raises(RuntimeError, match="overflow"):
        compile_rows({"fill": lambda x: x.masked_fill(x > 0, -1e9)}, EYE.half())


def test_draws_are_fresh_and_follow_eager_distributions():
    rows = {
        **named(torch, "rand_like randn_like bernoulli poisson _standard_gamma"),
        "narrow": lambda p: torch.rand_like(p, dtype=torch.bfloat16).float(),
        "complex": lambda p: torch.randn(p.shape, dtype=torch.complex64).imag,
        "integers": lambda p: torch.randint(-3, 4, p.shape),
        "normal": lambda p: torch.normal(p, 2.0),
        "uniform": lambda p: p.clone().uniform_(-1, 3),
        "exponential": lambda p: p.clone().exponential_(4),
        "geometric": lambda p: p.clone().geometric_(0.3),
        "cauchy": lambda p: p.clone().cauchy_(1, 2),
        "log normal": lambda p: p.clone().log_normal_(0.5, 0.7),
        "dropout": lambda p: F.dropout(p, 0.25),
        "rrelu": lambda p: F.rrelu(-p, training=True),
        "weighted": lambda p: tensor([3.0, 0, 1, 2]).multinomial(len(p), True),
        "distinct": lambda p: tensor([3.0, 0, 1, 2]).expand(len(p), 4).multinomial(2)[:, 1],
        "permutation": lambda p: torch.randperm(len(p)),
    }
    torch.manual_seed(0)
    p = torch.full((20_000,), 0.3)
    compiled = compile_rows(rows, p)
    first, second = compiled(p), compiled(p)
    for name, [expected] in Table(rows)(p).items():
        found, expected = np.asarray(first[name][0]), expected.numpy()
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
        assert not np.array_equal(found, second[name][0]), name
        # The Kolmogorov-Smirnov distance, which exceeds this by chance once in 100,000 times.
        below = [np.searchsorted(np.sort(x), expected + 1e-6) / len(p) for x in (found, expected)]
        assert abs(below[0] - below[1]).max() < 0.025, name
    assert first["narrow"][0].max() < 1
    assert np.array_equal(np.sort(first["permutation"][0]), np.arange(len(p)))
