"""The tuned routines against JAX's plain ones, on each side of every crossover."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import linalg as plain

from jaxlinker.numerics import linalg
from jaxlinker.numerics.linalg import gaussian
from jaxlinker.numerics.linalg.gaussian import gaussian_terms, with_inverse

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def normal(shape, dtype="float64", seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def positive(shape, dtype="float64"):
    a = normal(shape, dtype)
    return a @ a.mT.conj() + shape[-1] * np.eye(shape[-1], dtype=dtype)


def assert_close(got, wanted, tolerance=1e-9):
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance, strict=True)


def assert_same(ours, reference, *args, tolerance=1e-9):
    """Compare values and pullbacks."""
    both = jax.jit(lambda *args: [pull(f, args) for f in (ours, reference)])
    assert_close(*both(*args), tolerance)


def pull(function, args):
    value, pullback = jax.vjp(function, *args)
    return value, pullback(jax.tree.map(lambda x: normal(x.shape, x.dtype, seed=1), value))


def plain_cholesky(a):
    hermitian = jnp.tril(a, -1) + jnp.tril(a, -1).mT.conj() + jnp.tril(jnp.triu(a)).real
    return jnp.linalg.cholesky(hermitian)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3,), (3,)),
        ((3,), (2, 3, 4)),
        ((2, 4, 3), (3,)),
        ((4, 1), (1, 5)),
        ((5, 20), (20,)),
        ((2, 1, 4, 3), (5, 3, 2)),
        ((6, 4, 3), (1, 1, 3, 2)),
        ((300, 4, 3), (300, 3, 2)),
        ((9, 9, 9), (9, 9, 9)),
        ((20, 20), (20, 20)),
        ((2, 0), (0, 3)),
    ],
)
def test_matmul(left, right):
    assert_same(linalg.matmul, jnp.matmul, normal(left), normal(right, seed=2))


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint64", "float16", "float32", "complex64"])
def test_matmul_keeps_the_dtype(dtype):
    a = (np.arange(12).reshape(3, 4) % 5 * 3).astype(dtype)
    np.testing.assert_array_equal(linalg.matmul(a, a.T), a @ a.T, strict=True)


def test_matmul_spreads_nan_and_infinity_like_numpy():
    a, b = np.array([[np.inf, 1], [2, 3], [np.nan, 0]]), np.array([[0.0, 1], [1, 1]])
    np.testing.assert_array_equal(linalg.matmul(a, b), [[np.nan, np.inf], [3, 5], [np.nan] * 2])


@pytest.mark.parametrize(("left", "right"), [((2, 1), (3, 2)), ((3,), (1,)), ((), (2,))])
def test_matmul_refuses_mismatched_shapes(left, right):
    with pytest.raises((TypeError, ValueError)):
        linalg.matmul(np.ones(left), np.ones(right))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1), "float64"),
        ((2, 3, 3), "complex128"),
        ((6, 6), "complex128"),
        ((2, 27, 27), "float64"),
        ((2, 101, 101), "float64"),
        pytest.param((150, 150), "float32", marks=slow),
        pytest.param((4, 4), "float32", marks=slow),
        pytest.param((3, 7, 7), "float64", marks=slow),
        pytest.param((53, 53), "complex128", marks=slow),
    ],
)
def test_cholesky_reads_one_triangle(shape, dtype):
    a = np.tril(positive(shape, dtype)) + np.triu(normal(shape, dtype), 1)
    tolerance = 1e-4 if dtype == "float32" else 1e-9
    assert_same(linalg.cholesky, plain_cholesky, a, tolerance=tolerance)


@pytest.mark.parametrize("n", [3, 20])
def test_cholesky_reads_one_triangle_in_the_second_derivative_of_a_loop(n):
    def curvature(cholesky):
        def step(t, _):
            return jnp.sin(cholesky(positive((n, n)) + t * np.tril(normal((n, n))))).sum(), None

        return jax.jit(jax.hessian(lambda t: jax.lax.scan(step, t, length=1)[0]))(0.1)

    assert_close(curvature(linalg.cholesky), curvature(plain_cholesky))


@pytest.mark.parametrize("n", [3, 6, 20])
def test_cholesky_is_nan_unless_positive_definite(n):
    a = np.stack([positive((n, n))] * 5)
    a[1, 1, 1], a[2], a[3, -1], a[4, 1, 0] = -1, 1, 0, np.nan
    upper = jax.jit(lambda a: linalg.cholesky(a.mT, lower=False))(a)
    assert_close(upper[0], np.linalg.cholesky(a[0]).T)
    assert np.isnan(upper[1:]).all()


@pytest.mark.parametrize(
    ("left", "right", "lower", "unit", "dtype"),
    [
        ((3, 3), (3,), True, False, "complex128"),
        ((4, 4), (4, 30), False, True, "float64"),
        ((2, 1, 6, 6), (3, 6, 2), False, False, "float64"),
        ((2, 9, 9), (9, 2), True, True, "float64"),
        ((5, 5), (5, 500), True, False, "float64"),
        ((40, 40), (2, 40, 1), False, False, "float64"),
    ],
)
def test_solve_triangular(left, right, lower, unit, dtype):
    def reference(a, b):
        a = jnp.tril(a) if lower else jnp.triu(a)
        return jnp.linalg.solve(jnp.where(np.eye(left[-1]), 1, a) if unit else a, b)

    def ours(a, b):
        return linalg.solve_triangular(a, b, lower=lower, unit_diagonal=unit)

    assert_same(ours, reference, positive(left, dtype) / left[-1], normal(right, dtype))


@pytest.mark.parametrize("n", [3, 6])
def test_the_other_triangle_may_hold_nan(n):
    a, b = positive((n, n)), normal((n,))
    spoilt = np.where(np.tri(n), a, np.nan)

    def f(a):
        return linalg.cho_solve(linalg.cholesky(a), linalg.solve_triangular(a, b, lower=True)).sum()

    f = jax.jit(jax.value_and_grad(f))
    assert np.isfinite(f(spoilt)[1]).all()
    assert_close(f(spoilt), f(a))


@pytest.mark.parametrize("lower", [True, False])
def test_cho_solve(lower):
    assert_same(
        lambda c, b: linalg.cho_solve(c, b, lower=lower),
        lambda c, b: plain.cho_solve((c, lower), b),
        positive((3, 3), "complex128"),
        normal((3, 2), "complex128"),
    )


@pytest.mark.parametrize(
    ("left", "right", "dtype"),
    [
        ((1, 1), (1,), "float64"),
        ((3, 2, 2), (2, 2), "float64"),
        ((5, 5), (2, 5, 3), "complex128"),
        ((2, 10, 10), (2, 10, 1), "float64"),
    ],
)
def test_solve(left, right, dtype):
    assert_same(linalg.solve, jnp.linalg.solve, normal(left, dtype), normal(right, dtype, seed=2))


@pytest.mark.parametrize("name", ["inv", "det", "slogdet"])
@pytest.mark.parametrize(
    "shape", [(2, 4, 4), *(pytest.param((n, n), marks=slow) for n in (1, 2, 9))]
)
def test_inverse_and_determinants(name, shape):
    def reference(a):
        return jax.tree.leaves(getattr(jnp.linalg, name)(a))

    assert_same(lambda a: jax.tree.leaves(getattr(linalg, name)(a)), reference, normal(shape))


@pytest.mark.parametrize("n", [2, 3, 10])
def test_singular_matrices(n):
    a = np.stack([np.eye(n)[::-1]] * 4)
    a[1, :, 0], a[2], a[3] = 0, 1, np.eye(n)
    a[3, :2, :2] = [[3, 3], [1, 1]]
    inverse, det, (sign, size) = jax.jit(
        lambda a: (linalg.inv(a), linalg.det(a), linalg.slogdet(a))
    )(a)
    assert_close(inverse[0], a[0])
    assert np.isnan(inverse[1:3]).all()
    assert_close([det[:3], sign[:3], size[:3]], [np.linalg.det(a[:3]), *np.linalg.slogdet(a[:3])])
    if n < 10:
        assert np.isnan(inverse[3]).all()


@pytest.mark.skipif("jax.default_backend() != 'cpu'", reason="elsewhere it is zero, as in PyTorch")
def test_determinant_has_a_gradient_at_a_singular_matrix():
    a = np.array([[0.0, 1, 2], [0, 3, 4], [0, 5, 7]])
    assert_close(jax.jit(jax.grad(linalg.det))(a), np.array([[1.0, 0, 0], [3, 0, 0], [-2, 0, 0]]))


def plain_gaussian(a, b):
    factor = plain_cholesky(a)
    white = plain.solve_triangular(factor, b, lower=True)
    return jnp.log(jnp.diagonal(factor)).sum(), (white**2).sum(0)


@pytest.mark.parametrize(
    ("n", "dtype"), [(3, "float64"), (35, "float64"), (103, "float32"), (403, "float64")]
)
def test_gaussian_terms(n, dtype):
    a = np.where(np.tri(n), positive((n, n), dtype), np.nan)
    tolerance = 1e-5 if dtype == "float32" else 1e-9
    assert_same(gaussian_terms, plain_gaussian, a, normal((n, 2), dtype), tolerance=tolerance)


@pytest.mark.parametrize("sweeps", [True, False])
def test_the_inverse_of_a_large_gaussian_is_whole(sweeps, monkeypatch):
    monkeypatch.setattr(gaussian, "tunable", lambda *_: sweeps)
    a, b = positive((103, 103)), normal((103, 2))
    got = jax.jit(lambda a, b: with_inverse(a, b))(np.tril(a), b)
    assert_close(got, [*plain_gaussian(a, b), np.linalg.inv(a), np.linalg.solve(a, b)])


def along_a_smooth_kernel(cholesky, terms):
    """A marginal and a latent process on sorted points, by their lengthscale and their jitter."""
    x = np.linspace(0, 10, 120)[:, None]

    def kernel(scale, jitter):
        return jnp.exp(-(((x - x.T) / scale) ** 2) / 2) + jitter * np.eye(len(x))

    return (
        lambda *args: sum(terms(kernel(*args), np.sin(x))).sum(),
        lambda *args: jnp.cos(cholesky(kernel(*args)) @ normal(x.shape)).sum(),
    )


PROCESSES = pytest.mark.parametrize(
    ("ours", "reference"),
    [
        *zip(
            along_a_smooth_kernel(linalg.cholesky, gaussian_terms),
            along_a_smooth_kernel(plain_cholesky, plain_gaussian),
        )
    ],
    ids=["marginal", "latent"],
)


@PROCESSES
def test_large_gradients_are_accurate_when_nearly_singular_and_nan_beyond(ours, reference):
    ours, reference = (jax.jit(jax.vmap(jax.value_and_grad(f))) for f in (ours, reference))
    args = np.ones(2), np.array([1e-10, -1e-9])
    got = np.array(ours(*args))
    assert_close(got[:, 0], np.array(reference(*args))[:, 0], 1e-4)
    assert np.isnan(got[:, 1]).all()


@PROCESSES
@pytest.mark.parametrize("outer", [jax.jacfwd, pytest.param(jax.grad, marks=slow)])
def test_large_factors_have_second_and_forward_derivatives(ours, reference, outer):
    def derivatives(f):
        return jax.jit(lambda *x: (outer(jax.grad(f))(*x), jax.jacfwd(f)(*x)))(1.0, 0.01)

    assert_close(derivatives(ours), derivatives(reference), 1e-8)


def test_gaussian_terms_of_a_nearly_singular_or_indefinite_matrix():
    x = np.linspace(0, 1, 70)[:, None]
    kernel, b = np.exp(-((x - x.T) ** 2)), np.sin(3 * x)
    ours, reference = (
        jax.jit(jax.value_and_grad(lambda s, f=f: sum(f(kernel + s * np.eye(70), b)).sum()))
        for f in (gaussian_terms, plain_gaussian)
    )
    assert_close(ours(1e-9), reference(1e-9), 1e-5)
    assert np.isnan(ours(-1e-9)).all()


@slow
def test_second_derivatives_and_vmap():
    def ours(a):
        x = linalg.solve(a, linalg.matmul(a.T, a))
        return (
            sum(term.sum() for term in gaussian_terms(a, x)) + linalg.det(a) * linalg.slogdet(a)[1]
        )

    def reference(a):
        terms = plain_gaussian(a, jnp.linalg.solve(a, a.T @ a))
        return sum(term.sum() for term in terms) + jnp.linalg.det(a) * jnp.linalg.slogdet(a)[1]

    a = positive((3, 2, 2))
    assert_close(*(jax.jit(jax.vmap(jax.hessian(f)))(a) for f in (ours, reference)))


@pytest.mark.parametrize("solver", [linalg.solve, linalg.cho_solve])
def test_systems_check_shapes_and_may_be_empty(solver):
    assert solver(np.ones((0, 0)), np.ones((0, 2))).shape == (0, 2)
    with pytest.raises(ValueError, match="square"):
        solver(np.ones((2, 3)), np.ones(2))
    with pytest.raises(ValueError, match="incompatible"):
        solver(np.eye(2), np.ones((1, 2)))


@pytest.mark.skipif("jax.default_backend() != 'cpu'")
def test_small_algebra_leaves_nothing_that_splits_a_loop():
    def f(a):
        x = linalg.cho_solve(linalg.cholesky(a), linalg.matmul(a, linalg.inv(a)))
        return linalg.slogdet(x)[1] + linalg.det(x)

    text = jax.jit(jax.grad(f)).lower(positive((5, 5))).as_text()
    assert not re.findall(r"custom_call|scatter\"|dot_general|stablehlo.sort", text)


def test_sharded_and_symbolic_batches_take_the_plain_form():
    a = positive((2, 3, 3))
    mesh = jax.make_mesh((1,), ("batch",), devices=jax.devices()[:1])
    sharded = jax.device_put(a, jax.NamedSharding(mesh, jax.P("batch")))
    assert_close(jax.jit(linalg.matmul)(sharded, sharded), a @ a)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3, 3"), a.dtype)
    f = jax.jit(jax.vmap(lambda a: linalg.cho_solve(linalg.cholesky(a), linalg.matmul(a, a))))
    assert_close(jax.export.export(f)(batch).call(a), a)
