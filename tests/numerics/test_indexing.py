"""Gathers and scatters by known indices, against NumPy and JAX's plain forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxlinker.numerics.indexing import gather, scatter

RNG = np.random.default_rng(0)
WHOLE = slice(None)
CASES = {
    "permutation": ((7,), (RNG.permutation(7),)),
    "few repeats": ((7,), (np.array([[0, 3], [3, 5]]),)),
    "many repeats": ((7,), (RNG.integers(6, size=60),)),
    "long index": ((7,), (RNG.integers(6, size=5000),)),
    "sorted index": ((7,), (np.sort(RNG.integers(6, size=5000)),)),
    "long vector": ((5000,), (np.array([4, 4999, 4]),)),
    "triangle": ((4, 4), np.tril_indices(4)),
    "columns": ((3, 4), (WHOLE, np.array([2, 0, 2]))),
    "apart": ((3, 4, 2), (np.array([2, 0]), slice(1, 4), 1)),
}


@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives(name):
    shape, key = CASES[name]
    x = RNG.normal(size=shape)
    x.flat[-1] = np.nan
    values = RNG.normal(size=x[key].shape)
    added, written = x.copy(), x.copy()
    np.add.at(added, key, values)
    written[key] = values

    def ours(x, values):
        return gather(x, key), scatter(x, key, values, True), scatter(x, key, values, False)

    def slopes(function, x, values):
        return jax.grad(lambda *a: sum(jnp.sin(y).sum() for y in function(*a)[:2]), (0, 1))(
            x, values
        )

    def plain(x, values):
        return x[key], x.at[key].add(values)

    with jax.enable_x64(True):
        batched = jax.jit(jax.vmap(ours, (-1, None)))(jnp.stack([x, x], -1), values)
        found, wanted = jax.jit(lambda *a: (slopes(ours, *a), slopes(plain, *a)))(x, values)
    # Only the CPU's form promises which of two writes to one place stays.
    for got, want in zip(batched[: 2 + (jax.default_backend() == "cpu")], (x[key], added, written)):
        np.testing.assert_allclose(np.asarray(got)[1], want, atol=1e-12, strict=True)
    for got, want in zip(found, wanted):
        np.testing.assert_allclose(got, want, atol=1e-10)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a tuning for the CPU")
def test_a_small_gather_has_no_scatter_in_its_gradient():
    slope = jax.jit(jax.grad(lambda x: jnp.sin(gather(x, np.tril_indices(4))).sum()))
    assert "stablehlo.scatter" not in slope.lower(jnp.ones((4, 4))).as_text()


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a tuning for the CPU")
def test_rows_sorted_by_group_are_summed_in_runs():
    slope = jax.jit(jax.grad(lambda x: jnp.sin(gather(x, (np.arange(5120) // 512,))).sum()))
    assert "stablehlo.scatter" not in slope.lower(jnp.ones(10)).as_text()


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("step", [1, -1])
def test_a_write_to_a_whole_array_can_be_reversed(step, accumulate):
    values, key = np.arange(5, dtype="float32"), (slice(None, None, step),)
    write = jax.jit(lambda y: scatter(jnp.ones(5), key, y, accumulate)[::-1])
    np.testing.assert_array_equal(write(values), (values[key] + accumulate)[::-1])
