"""Slices whose bounds are traced by the caller."""

import jax
import numpy as np
import pytest

import jaxlinker as jl

X = np.arange(21.0).reshape(7, 3) ** 1.5
x, i = jl.tensor("x", "float64", (None, 3)), jl.scalar("i", "int64")
pytestmark = pytest.mark.usefixtures("wide")


@pytest.fixture
def wide():
    with jax.enable_x64(True):
        yield


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[:i].sum() + 2 * x[i:].sum(),
        lambda x, i: (x[i:, 0] * x[i:, 2]).sum(),
        lambda x, i: x[1, i : i + 2].prod(),
        lambda x, i: (x[i + 1 : 6 : 2, None] + 1).sum(0),
        lambda x, i: x[-2:i].sum(0),
    ],
)
def test_a_reduced_slice_is_right_for_every_bound(fn):
    f, bounds = jl.function([x, i], fn(x, i)), np.arange(-9, 10)
    found = jax.jit(jax.vmap(f.jax_fn, (None, 0)))(X, bounds)
    np.testing.assert_allclose(found, [fn(X, k) for k in bounds])


def test_what_lies_outside_gives_the_gradient_no_nan():
    f, data = jl.function([x, i], jl.log(x[:i]).mean()), np.where(X < 20, X + 1, 0)
    found = jax.jit(jax.grad(f.jax_fn))(data, 2)
    np.testing.assert_allclose(found, np.r_[1 / data[:2] / 6, np.zeros((5, 3))])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[i : i + 3],
        lambda x, i: x[i - 2 : i + 1 : 2, [2, 0]],
        lambda x, i: x[2 * i - 3 : 2 * i - 1, i - 2 : i - 1] @ np.ones(1),
    ],
)
def test_a_window_has_its_length(fn):
    f = jax.jit(jl.function([x, i], fn(x, i)).jax_fn)
    for k in (2, 3, 4):
        np.testing.assert_allclose(f(X, k), fn(X, k))


def test_a_window_that_is_cut_short_is_nan_and_a_direct_call_is_exact():
    f = jl.function([x, i], x[i : i + 3])
    assert np.isnan(jax.jit(f.jax_fn)(X, 5)).all() and np.isnan(jax.jit(f.jax_fn)(X, -3)).all()
    np.testing.assert_array_equal(f(X, 5), X[5:])


@pytest.mark.parametrize(
    "key", [slice(i), slice(i, 2 * i), slice(i, i + 2 + i // 100), slice(None, None, i)]
)
def test_a_length_that_varies_is_refused(key):
    with pytest.raises(jl.TracedValueError, match="Index"):
        jax.jit(jl.function([x, i], x[key]).jax_fn)(X, 2)
