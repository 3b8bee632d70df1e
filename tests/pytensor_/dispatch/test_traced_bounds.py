import jax
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from jaxlinker.pytensor import link

x, u = pt.dmatrix("x"), pt.dscalar("u")
i = pt.floor(u).astype("int64")


@pytest.mark.parametrize(
    "y",
    [
        x[:i].set(x[:i] * 2 + 1),
        x[i:, 1].inc(5),
        x[i : i + 2].set(x[:2]),
        x[i : i + 2, i - 1 : i + 1].inc(np.eye(2)),
        x[i : i + 3] @ x[0],
        x[i:].mean() - x[: i + 1].max(),
    ],
)
def test_reads_and_writes_agree(y):
    data = np.arange(30.0).reshape(6, 5) ** 1.5
    expected = pytensor.function([x, u], y, mode="FAST_COMPILE")
    with jax.enable_x64(True):
        found = jax.jit(link([x, u], y).jax_fn)
        for at in (1.5, 2.0, 3.2):
            np.testing.assert_allclose(found(data, at), expected(data, at))


def test_a_window_at_an_argument():
    k = pt.lscalar("k")
    with jax.enable_x64(True):
        found = jax.jit(link([x, k], x[k : k + 2]).jax_fn)(np.eye(4), 1)
    np.testing.assert_array_equal(found, np.eye(4)[1:3])


def test_numpyro_finds_a_change_point_written_with_slices():
    data = pt.constant(np.r_[np.zeros(4), np.ones(6)])
    with pm.Model():
        at = pm.Uniform("at", 0, 10).astype("int64")
        level = pm.Normal("level")
        pm.Potential("fit", -3 * ((data[:at] ** 2).sum() + ((data[at:] - level) ** 2).sum()))
        options = {"chains": 1, "random_seed": 0, "progressbar": False}
        trace = pm.sample(100, tune=100, backend="jaxlinker", nuts_sampler="numpyro", **options)
    assert 4 <= trace.posterior["at"].median() < 5
