"""The forms that sums, quotients, products and powers take on long arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlinker.numerics import arithmetic, linalg
from jaxlinker.numerics.cpu.totals import broadcast_for_sum, total

RNG = np.random.default_rng(0)
pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tunings for the CPU")


@pytest.fixture(autouse=True)
def wide():
    with jax.enable_x64(True):
        yield


def pytensor_api():
    return pytest.importorskip("pytensor.tensor"), pytest.importorskip("jaxlinker.pytensor").link


def program(function, *args):
    return jax.jit(function).lower(*args).as_text()


def assert_same_derivatives(ours, plain, x):
    def results(function):
        gradient = jax.grad(lambda x: jnp.sin(function(x)).sum())
        return function(x), jax.jvp(gradient, (x,), (x,)), jax.vmap(gradient)(jnp.stack([x, 2 * x]))

    got, wanted = (jax.tree.leaves(jax.jit(results, static_argnums=0)(f)) for f in (ours, plain))
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9, strict=True)


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((4099,), (0,)),
        ((3, 1500), (0,)),
        ((500, 12), (-1,)),
        ((20, 1, 15, 14), (0, 2)),
        ((20, 15, 14), (1,)),
        ((1, 5000), (0,)),
    ],
)
def test_totals(shape, axes):
    x = RNG.normal(size=shape)
    assert_same_derivatives(lambda x: total(x, axes), lambda x: x.sum(axes), jnp.asarray(x))


def test_a_total_keeps_what_is_not_finite():
    x = np.zeros((4, 2000))
    x[0, 0], x[1, 1], x[2, :2] = -np.inf, np.nan, (np.inf, -np.inf)
    np.testing.assert_array_equal(
        jax.jit(lambda x: total(x, (1,)))(x), [-np.inf, np.nan, np.nan, 0]
    )


@pytest.mark.parametrize("shape", [(), (12,), (500, 1)])
def test_stretched_operands_and_few_divisors(shape):
    data, y = jnp.asarray(RNG.normal(size=(500, 12))), jnp.asarray(1 + RNG.random(shape))
    assert_same_derivatives(
        lambda y: data * broadcast_for_sum(y, data.shape), lambda y: data * y, y
    )
    assert_same_derivatives(lambda y: arithmetic.quotient(data + y, y), lambda y: data / y + 1, y)


def test_a_long_gradient_adds_by_products_and_divides_once():
    pt, link = pytensor_api()
    data, y = RNG.normal(size=(500, 12)), pt.tensor("y", shape=(12,))
    text = program(jax.value_and_grad(link([y], pt.sin((data - y) / y).sum()).jax_fn), np.ones(12))
    lines = [line for line in text.splitlines() if "12x500" in line or "6000" in line]
    assert not any("stablehlo.reduce" in line for line in lines)
    assert sum("stablehlo.divide" in line for line in lines) == 1


def test_a_sum_of_many_terms_is_stored():
    pt, link = pytensor_api()
    terms = [pt.tensor(shape=(300,)) for _ in range(4)]
    assert "barrier" in program(link(terms, pt.add(*terms)).jax_fn, *np.ones((4, 300)))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("platform", ["cpu", "cuda"])
def test_a_vector_product_asks_for_the_highest_precision_only_where_that_matters(dtype, platform):
    traced = jax.jit(linalg.matmul).trace(np.ones((20, 500), dtype), np.ones(500, dtype))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert ("HIGHEST" in text) == (dtype == "float32" and platform == "cuda")


@pytest.mark.parametrize("greatest", [1, 8])
def test_powers_in_vectors_are_accurate(greatest):
    x = np.exp(RNG.normal(size=20000) * RNG.choice([1e-3, 1, 15], 20000))
    y = RNG.uniform(-greatest, greatest, 20000)
    assert "stablehlo.exponential" in program(arithmetic.power, x, y)
    wanted = np.power(x.astype(np.longdouble), y).astype(float)
    np.testing.assert_allclose(jax.jit(arithmetic.power)(x, y), wanted, rtol=4 * 2.0**-52)


@pytest.mark.parametrize("y", [0.0, -2.5, 3.0, 0.5, 700.0, np.inf, np.nan])
def test_powers_at_the_edges(y):
    for x in (0.0, -0.0, 1, 4, -2, 1e300, 1e-200, np.inf, -np.inf, np.nan):
        base = np.r_[x, np.ones(299)]
        got, wanted = (jax.jit(f)(base, np.float64(y)) for f in (arithmetic.power, jnp.power))
        np.testing.assert_allclose(got, wanted, rtol=1e-15)
        np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(wanted[got == 0]))
