"""Linear algebra Ops against PyTensor's Python mode."""

import itertools
import warnings

import jax
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.tensor import linalg
from pytensor.tensor.linalg.decomposition.lu import pivot_to_permutation
from pytensor.tensor.linalg.solvers.linear_control import TRSYL
from pytensor.tensor.linalg.solvers.tridiagonal import (
    tridiagonal_lu_factor,
    tridiagonal_lu_solve,
)
from pytensor.tensor.linalg.summary import SLogDet

import jaxlinker as jl
import jaxlinker.pytensor
from tests.numerics.test_linalg import normal, positive
from tests.pytensor_.compare import REFERENCE, before

slow = pytest.mark.slow
SQUARE, TALL, WIDE = normal((3, 3)), normal((4, 2)), normal((2, 4))
COMPLEX, INTEGERS = normal((3, 3), "complex128"), np.array([[4, 1, 0], [2, 5, 1], [-1, 1, 6]])
# Positive definite by either triangle, and another matrix by each.
LOPSIDED = positive((3, 3)) + np.triu(SQUARE, 1) / 2
SINGULAR, SPOILT = np.array([[1.0, 2], [2, 4]]), np.array([[1.0, 0], [np.nan, 1]])
RIGHT = normal((3, 2), seed=3)


def symbolic(build, values):
    inputs = [pt.tensor(dtype=x.dtype, shape=(None,) * x.ndim) for x in values]
    return inputs, jax.tree.leaves(build(*inputs))


def compiled(build, values):
    """Return the function in Python and through the linker."""
    inputs, outputs = symbolic(build, values)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jl.FallbackWarning)
        return [pytensor.function(inputs, outputs, mode=mode) for mode in (REFERENCE, "JAXLINKER")]


def check(build, *values, tolerance=1e-9):
    reference, ours = compiled(build, values)
    for got, wanted in zip(ours(*values), reference(*values), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, strict=True)


def check_gradient(build, *values):
    """Compare ``jax.grad`` of the lowering with differences along one direction."""
    inputs, outputs = symbolic(build, values)
    cost = sum(pt.arcsinh(output + 1).sum() for output in outputs if output.dtype == "float64")
    reference = pytensor.function(inputs, cost, mode=REFERENCE)
    with warnings.catch_warnings(), jax.enable_x64(True):
        warnings.simplefilter("ignore", jl.FallbackWarning)
        function = jaxlinker.pytensor.link(inputs, [cost]).jax_fn
        gradients = jax.jit(jax.grad(lambda values: function(*values)[0]))(values)
    steps = [1e-6 * normal(x.shape, seed=7) for x in values]
    ahead, behind = (reference(*(x + s * d for x, d in zip(values, steps))) for s in (1, -1))
    change = sum(np.vdot(g, d) for g, d in zip(gradients, steps))
    np.testing.assert_allclose(change, (ahead - behind) / 2, rtol=1e-5)


def factors(a):
    return [
        [linalg.lu(a, **options) for options in ({}, {"permute_l": True}, {"p_indices": True})],
        [linalg.qr(a, mode, pivoting=p) for mode in ("full", "r", "economic") for p in (0, 1)],
        linalg.svd(a, compute_uv=False),
        linalg.pinv(a),
    ]


def systems(a, b):
    kinds = ("gen", "sym", "her", "pos", "tridiagonal", "banded")
    options = itertools.product(kinds, (False, True))
    return [
        # PyTensor would carry what one solve assumes of a matrix over to the others.
        [linalg.solve(a + k, b, assume_a=kind, lower=low) for k, (kind, low) in enumerate(options)],
        [
            linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit, trans=trans)
            for lower, unit, trans in [(True, False, 0), (False, True, 0), (False, False, 1)]
        ],
        [linalg.cho_solve((a, lower), b) for lower in (True, False)],
        linalg.lu_solve(linalg.lu_factor(a), b, trans=True),
    ]


def roots(a):
    return [] if before("3.4") else [linalg.sqrtm(a)]  # It is new in 3.4.


def of_square(a):
    return [
        [linalg.cholesky(2 * a, lower=lower) for lower in (True, False)],
        [linalg.inv(a), linalg.det(a), SLogDet()(a), linalg.expm(a), roots(a)],
    ]


def spectra(a, b):
    pairs = [linalg.eigh(a, *rest, lower=lower) for rest in ([], [b]) for lower in (True, False)]
    return [(w, abs(v)) for w, v in pairs], linalg.eigvalsh(a, b, lower=False)


@pytest.mark.parametrize(
    "a", [TALL, *(pytest.param(a, marks=slow) for a in (WIDE, COMPLEX, INTEGERS))]
)
def test_factors(a):
    check(factors, a)


@slow
def test_raw_qr_and_singular_vectors():
    def build(a):
        raw = [linalg.qr(a[:, :2], "raw", pivoting=pivoting) for pivoting in (False, True)]
        return raw, [abs(x) for full in (0, 1) for x in linalg.svd(a, full_matrices=full)]

    check(build, normal((4, 3)))


@pytest.mark.parametrize(
    "a", [LOPSIDED, pytest.param(LOPSIDED + 0.3j * (1 - np.eye(3)), marks=slow)]
)
def test_systems_read_the_part_that_they_are_told_to(a):
    check(systems, a, RIGHT)


@slow
def test_systems_of_integers_and_vectors():
    check(lambda a, b: systems(a, b)[:3], INTEGERS, np.arange(3))


@pytest.mark.parametrize(
    "a", [LOPSIDED, *(pytest.param(a, marks=slow) for a in (INTEGERS, LOPSIDED + 0.3j))]
)
def test_functions_of_a_square_matrix(a):
    check(of_square, a)


@pytest.mark.parametrize("dtype", ["float64", pytest.param("complex128", marks=slow)])
def test_hermitian_spectra(dtype):
    if dtype == "complex128" and before("3.4"):
        pytest.skip("PyTensor has complex eigenvectors from 3.4 on")
    check(spectra, normal((3, 3), dtype), LOPSIDED)


def test_general_spectra():
    def build(a):
        w, v = linalg.eig(a)
        forms = [
            linalg.schur(a, output, sort=s) for output in ("real", "complex") for s in (None, "lhp")
        ]
        return w, abs(v), [abs(x) for form in forms for x in form], linalg.qz(a, a.T + 1)

    check(build, SQUARE)


def test_rank_decides_the_pseudoinverse_and_the_residuals():
    def build(a, b):
        return linalg.lstsq(a, b, 1e-9), linalg.pinv(a.astype("float32"))

    reference, ours = compiled(build, [TALL, TALL])
    for a in (TALL, np.outer([1.0, 2, 3, 5], [1, 3]), WIDE):
        b = normal((len(a), 3), seed=1)
        for got, wanted in zip(ours(a, b), reference(a, b), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-6, strict=True)


def test_tensors_blocks_and_pivots():
    def build(a, b, pivots):
        return [
            linalg.tensorinv(a, ind=1),
            linalg.tensorsolve(a.transpose(1, 0, 2), b, axes=(0, 2)),
            linalg.block_diag(a[0], pivots[None], a[1, :0]),
            linalg.kron(a[0], a[1]),
            linalg.pinv(a[:3, 0], hermitian=True),
            [pivot_to_permutation(pivots, inverse=inverse) for inverse in (True, False)],
        ]

    check(build, normal((6, 2, 3)), normal((6,)), np.array([2, 3, 3, 3]))


def test_tridiagonal_factors():
    def build(a, b):
        factors = tridiagonal_lu_factor(a)
        return factors, [tridiagonal_lu_solve(factors, b, b_ndim=1, transposed=t) for t in (0, 1)]

    check(build, normal((5, 5)), normal((5,)))


def equations(a, q):
    return [
        linalg.solve_sylvester(a, q[:2, :2], q[:, :2]),
        linalg.solve_continuous_lyapunov(a, q),
        [linalg.solve_discrete_lyapunov(a, q, method) for method in ("direct", "bilinear")],
        TRSYL()(pt.triu(a), pt.triu(q), q),
    ]


def riccati(a, b, q):
    return linalg.solve_discrete_are(a, b, q + q.T, q[:2, :2] @ q[:2, :2].T)


@slow
def test_equations():
    check(lambda a, b, q: (equations(a, q), riccati(a, b, q)), SQUARE / 2, RIGHT, LOPSIDED)


@slow
def test_batches():
    def build(a, b):
        return linalg.solve(a, b), linalg.cho_solve((linalg.cholesky(a), True), b), linalg.inv(a)

    check(build, positive((2, 4, 3, 3)), normal((4, 3, 2)))


def test_empty_matrices():
    def build(a, b):
        return of_square(a), systems(a, b), spectra(a, a), linalg.eig(a), linalg.schur(a)

    check(build, np.ones((0, 0)), np.ones((0, 2)))


def test_failures_that_give_nan():
    def build(a):
        kinds = "gen", "sym", "tridiagonal", "pos"
        solutions = [
            linalg.solve(a * 4 ** (i + 1), a, assume_a=kind) for i, kind in enumerate(kinds)
        ]
        others = linalg.cholesky(a), linalg.lu_factor(a)[0], roots(-a - 1)
        return solutions, others, linalg.solve_triangular(a - 1, a), linalg.schur(a * np.inf)

    with np.errstate(all="ignore"):
        check(build, SINGULAR)
    assert all(np.isnan(x).all() for x in compiled(build, [SINGULAR])[1](SINGULAR))


@pytest.mark.parametrize(
    ("build", "a"),
    [
        (linalg.inv, SINGULAR),
        (linalg.inv, TALL),
        (linalg.det, TALL),
        (linalg.cholesky, TALL),
        (linalg.expm, TALL),
        (linalg.lu, SPOILT),
        (linalg.eig, SPOILT),
        (linalg.eigh, SPOILT),
        (linalg.svd, SPOILT),
        (linalg.pinv, SPOILT),
        (lambda a: linalg.eigvalsh(a, -a), SINGULAR),
        (lambda a: linalg.solve(a, a[:1]), SQUARE),
        (lambda a: linalg.solve_triangular(a, a), TALL),
        (lambda a: linalg.lstsq(a, a.T, -1), TALL),
        (pivot_to_permutation, np.array([0, 2])),
    ],
)
def test_failures_that_raise(build, a):
    reference, ours = compiled(build, [a])
    with pytest.raises((ValueError, IndexError)) as wanted:
        reference(a)
    with pytest.raises(wanted.type):
        ours(a)


@pytest.mark.parametrize(
    ("build", "values"),
    [
        (riccati, [SQUARE / 2, RIGHT, LOPSIDED]),
        pytest.param(spectra, [SQUARE, LOPSIDED], marks=slow),
        pytest.param(systems, [LOPSIDED, RIGHT], marks=slow),
        pytest.param(of_square, [LOPSIDED], marks=slow),
        pytest.param(factors, [SQUARE], marks=slow),
        pytest.param(equations, [SQUARE / 2, LOPSIDED], marks=slow),
        pytest.param(lambda a, b: linalg.lstsq(a, b, -1)[0], [RIGHT, SQUARE], marks=slow),
    ],
)
def test_gradients(build, values):
    check_gradient(build, *values)
