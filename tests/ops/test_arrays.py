"""`einsum`, `softmax`, `pad` and their like, `jl.linalg` and `jl.fft`, beside NumPy and SciPy."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.special
from numpy.linalg import LinAlgError

import jaxlinker as jl
from jaxlinker.testing import check_lowering
from tests.linker.pad.padding import padding_early, poisoned

NUMPY = SimpleNamespace(
    **vars(np), softmax=scipy.special.softmax, log_softmax=scipy.special.log_softmax
)
RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(12, 3))
A = ROWS[:4]


def positive(xp, x):
    """A positive definite matrix for each row."""
    return x[:, :, None] * x[:, None] + np.diag([1.0, 2, 4]).astype(x.dtype)


def parts(xp, z):
    return [xp.real(z), xp.imag(z)]


def rebuilt(xp, x):
    """Factors are not unique, so compare their products."""
    a = positive(xp, x)[:, :2]
    (u, s, vh), (q, r) = xp.linalg.svd(a, full_matrices=False), xp.linalg.qr(a)
    values, vectors = xp.linalg.eigh(positive(xp, x), "U")
    return [u * s[:, None] @ vh, s, q @ r, abs(xp.linalg.qr(a, "r")), values, abs(vectors)]


# Each takes rows of three numbers, however many.
CASES = {
    "einsum": lambda xp, x: [
        xp.einsum("ni,nj->ij", x, x),
        xp.einsum("...i,...i", x, x[:1]),
        xp.einsum("ii", x.T @ x),
        xp.einsum("ni,ij,nj->n", x, x.T @ x, x),
        xp.outer(x[:, 0], x[0]),
    ],
    "softmax": lambda xp, x: [xp.softmax(x), xp.softmax(x * 9, 0), xp.log_softmax(x * 400, -1)],
    "take": lambda xp, x: [
        xp.take(x, [[-1, 4]]),
        xp.take(x, [2, 0], 1),
        xp.take(x, -1, 0),
        xp.take_along_axis(x, xp.argsort(x), 1),
    ],
    "pad": lambda xp, x: [
        xp.pad(x, 1),
        xp.pad(x, ((0, x.shape[1]), (2, 1)), constant_values=(7, 8)),
        *(xp.pad(x, ((0, 0), (4, 1)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")),
    ],
    "triangles": lambda xp, x: [xp.tril(x), xp.triu(x, -1), xp.tril(x[:, 0], 1), xp.triu(x[None])],
    "diagonals": lambda xp, x: [
        *(xp.diag(v, k) for v in (x, x[:, 0]) for k in (0, 1, -2)),
        xp.diagonal(positive(xp, x), 1, -1, 1),
        xp.trace(x),
    ],
    "systems": lambda xp, x: [
        xp.linalg.solve(positive(xp, x), x[0]),
        xp.linalg.solve(x.T @ x, x.T),
        xp.linalg.inv(positive(xp, x)),
        xp.linalg.det(positive(xp, x)),
        *xp.linalg.slogdet(x.T @ x - 2),
    ],
    "cholesky": lambda xp, x: [
        xp.linalg.cholesky(xp.tril(positive(xp, x))),
        xp.linalg.cholesky(x.T @ x, upper=True),
    ],
    "factors": rebuilt,
    "spectra": lambda xp, x: [
        xp.linalg.eigvalsh(xp.tril(x.T @ x)),
        xp.linalg.svdvals(positive(xp, x)[:, :2]),
        xp.linalg.pinv(positive(xp, x)[:, :2]),
        xp.sort(abs(xp.linalg.eigvals(x.T @ (x + 1)))),
    ],
    "norms": lambda xp, x: [
        xp.linalg.norm(x),
        xp.linalg.norm(x, np.inf, 1, True),
        xp.linalg.norm(x, 1),
    ],
    "fft": lambda xp, x: [
        *parts(xp, xp.fft.fft(x)),
        *parts(xp, xp.fft.ifft(x, 2, norm="ortho")),
        *parts(xp, xp.fft.rfft(x, 5)),
        xp.fft.irfft(x),
        xp.fft.irfft2(xp.fft.rfftn(x.T @ x), (2, 3)),
        *parts(xp, xp.fft.fft2(positive(xp, x))),
        xp.fft.ifftshift(x, 1),
    ],
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.halved
def test_values_and_gradients(name):
    check_lowering(lambda x: CASES[name](jl, x), lambda x: CASES[name](NUMPY, x), A)


@pytest.mark.parametrize("name", CASES)
def test_with_changing_sizes_explain_and_export(name, tmp_path):
    x = jl.tensor("x", "float64", (None, 3))
    f = jl.function([x], CASES[name](jl, x))

    def agrees(f, rows):
        for found, expected in zip(f(rows), CASES[name](NUMPY, rows), strict=True):
            np.testing.assert_allclose(found, expected, 1e-9, 1e-12, strict=True)

    with poisoned(), padding_early():
        for n in 9, 10, 11:
            agrees(f, ROWS[:n])
    assert "padded program" in str(f.explain(ROWS[:11]))
    f.export(tmp_path / "f.jlx", A, symbolic_batch=True, platforms="cpu")
    agrees(jl.load(tmp_path / "f.jlx"), ROWS[:7])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int32", "int64", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_dtypes(name, dtype):
    def case(xp, x):
        return CASES[name](xp, x)

    given = np.array([[1, 2, 0], [0, -1, 3], [2, 2, 1], [1, 0, 0]], dtype)
    x = jl.tensor("x", dtype, (None, 3))
    outputs = case(jl, x)
    for y, found, expected in zip(outputs, jl.function([x], outputs)(given), case(NUMPY, given)):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4, strict=True)
        assert y.dtype == found.dtype


def test_frequencies_of_a_symbolic_length():
    def case(xp, n):
        return [xp.fft.fftshift(xp.fft.fftfreq(n, 0.1)), xp.fft.rfftfreq(n)]

    for n in 4, 5:
        check_lowering(lambda n: case(jl, n), lambda n: case(np, int(n)), n, static=[0])


@pytest.mark.parametrize(
    ("case", "error"),
    [
        (lambda xp, x: xp.linalg.solve(x[:3] * 0, x[0]), LinAlgError),
        (lambda xp, x: xp.linalg.inv(xp.stack([x[:3], xp.tril(x[:3], -1)])), LinAlgError),
        (lambda xp, x: xp.linalg.inv(xp.pad(x[:3], (0, 9))), LinAlgError),
        (lambda xp, x: xp.linalg.cholesky(-x.T @ x), LinAlgError),
        (lambda xp, x: xp.linalg.cholesky(xp.diag(x[0] ** 2 * [1, 1, 0])), LinAlgError),
        (lambda xp, x: xp.linalg.det(x), LinAlgError),
        (lambda xp, x: xp.linalg.svdvals(x * np.nan), LinAlgError),
        (lambda xp, x: xp.take(x, x.argmax() + 12), IndexError),
        (lambda xp, x: xp.take_along_axis(x, xp.argsort(x) + 1, 1), IndexError),
        (lambda xp, x: xp.pad(x, -x.shape[0]), ValueError),
        (lambda xp, x: xp.pad(x[:0], 1, "edge"), ValueError),
        (lambda xp, x: xp.einsum("ij,ij", x, x.T), ValueError),
        (lambda xp, x: xp.einsum("...i->i", x), ValueError),
        (lambda xp, x: xp.einsum("ii", x[:1]), ValueError),
        (lambda xp, x: xp.pad(x.astype(int), 1, constant_values=np.nan), ValueError),
        (lambda xp, x: xp.fft.fft(x[:, :0]), ValueError),
    ],
)
def test_raises_as_numpy_does(case, error):
    with pytest.raises(error):
        case(NUMPY, A)
    x = jl.tensor("x", "float64", (None, None))
    with pytest.raises(error):
        jl.function([x], case(jl, x))(A)


@pytest.mark.parametrize("wide", [True, False])
def test_pinv_of_a_narrow_matrix_of_low_rank(wide):
    given, a = np.arange(1, 10, dtype="float32").reshape(3, 3), jl.tensor("a", "float32", (3, 3))
    with jax.enable_x64(wide):
        found = jl.function([a], jl.linalg.pinv(a)).jax_fn(given)
    np.testing.assert_allclose(found, np.linalg.pinv(given), atol=1e-5, strict=True)


def test_a_factorisation_along_an_open_axis_is_not_exported(tmp_path):
    x = jl.tensor("x", "float64", (None, 3))
    with pytest.raises(jl.ExportError):
        jl.function([x], jl.linalg.qr(x)).export(tmp_path / "f.jlx", A, symbolic_batch=True)


def test_nan_passes_through_a_system():
    a = jl.tensor("a", "float64", (2, 2))
    found = jl.function([a], [jl.linalg.inv(a), jl.linalg.solve(jl.eye(2), a)])(np.eye(2) * np.nan)
    assert np.isnan(jax.device_get(found)).all()
