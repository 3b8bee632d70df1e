import jax
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytensor.xtensor as px
import pytest
import xarray as xr
from pytensor.xtensor.type import xtensor_shared

from jaxlinker.pytensor import link
from tests.pytensor_.compare import REFERENCE, assert_same, compare, compare_errors


def variables():
    return [
        px.xtensor("x", dims=("city", "year"), dtype="float64"),
        px.xtensor("w", dims=("year",), dtype="float64"),
        px.xtensor("i", dims=("pick",), dtype="int64"),
    ]


def arguments(n_cities, n_years):
    rng = np.random.default_rng(n_cities)
    x = rng.normal(size=(n_cities, n_years))
    return [x, rng.normal(size=n_years), rng.integers(-2, 2, size=n_cities + 1)]


def mathematics(x, w, i):
    return [
        px.math.gammaln(abs(x)) * w + i,
        px.where(x > w, x, i).astype("float32"),
        x.clip(-0.5, w),
        px.math.softmax(x, "year"),
        px.math.logsumexp(x, "city"),
        x.dot(w),
        px.dot(x, x.rename(city="other"), dim=...),
        *(getattr(x, name)("year") for name in ("sum", "mean", "max", "min", "prod", "std", "var")),
        (x > 0).any("city"),
        x.cumsum(("city", "year")),
        x.cumprod("year"),
    ]


def shapes(x, w, i):
    stacked = x.stack({"row": ("year", "city")})
    return [
        x.transpose("year", ...),
        stacked,
        stacked.unstack({"row": {"a": x.sizes["city"], "b": x.sizes["year"]}}),
        px.concat([x, w], "city"),
        px.concat([x, w], "new"),
        x.expand_dims(copy=x.sizes["year"]),
        x.expand_dims("one").squeeze("one"),
        *px.broadcast(w, i),
        px.full_like(x, 3),
    ]


def indexing(x, w, i):
    return [
        x.isel(year=-1),
        x.isel(city=i, year=slice(None, None, -2)),
        x.isel(city=i, year=i),
        x.isel(city=i, year=i.rename(pick="other")),
        x.isel(year=w > 0),
        x.isel(year=w > 0).sum(),
        x.isel(city=i).inc(w),
        x.isel(year=slice(1, None)).set(0.0),
        x.diff("year"),
        x.head(year=2).tail(city=1),
        x.thin(year=2),
    ]


def linear_algebra(x, w, i):
    eye = px.as_xtensor(pt.eye(w.sizes["year"]), dims=("year", "other"))
    gram = x.dot(x.rename(year="other"), dim="city") + eye
    return [
        px.linalg.cholesky(gram, dims=("year", "other")),
        px.linalg.solve(gram, x, dims=("other", "year"), assume_a="pos"),
        px.signal.convolve1d(x, w.rename(year="lag").head(lag=2), dims=("year", "lag")),
    ]


@pytest.mark.parametrize("family", [mathematics, shapes, indexing, linear_algebra])
def test_operations(family):
    inputs = variables()
    # One of PyTensor's own rewrites fails on renamed dims, in the reference too.
    with pytensor.config.change_flags(on_opt_error="warn"):
        compare(inputs, family(*inputs), arguments(2, 3), arguments(4, 5))


def test_errors():
    x, w, i = inputs = variables()
    compare_errors(inputs, x.isel(city=i + 9), arguments(2, 3))
    compare_errors(inputs, x + w, [*arguments(2, 3)[:1], *arguments(2, 4)[1:]])


def test_named_arguments_results_and_state():
    x, total = variables()[0], xtensor_shared(np.zeros(2), dims=("year",))
    data = xr.DataArray(np.arange(4.0).reshape(2, 2), dims=("year", "city"))
    updates = {total: total + x.sum("city")}
    result = pytensor.function([x], 2 * x, "JAXLINKER", updates=updates)(data)
    assert type(result) is type(total.get_value(borrow=True)) is np.ndarray
    assert_same(result, 2 * data.values.T)
    assert_same(np.asarray(link([x], 2 * x, updates=updates)(data)), 2 * data.values.T)
    assert_same(total.get_value(), np.array([2.0, 10.0]))
    with pytest.raises((TypeError, ValueError), match="argument"):
        link([x], 2 * x)(np.ones(3))


def named_model():
    rng = np.random.default_rng(0)
    coords = {"site": range(3), "day": range(5), "other": range(3)}
    with pm.Model(coords=coords) as model:
        counts = pmd.Data("counts", rng.poisson(3, size=(5, 3)), dims=("day", "site"))
        group = pmd.Data("group", rng.integers(3, size=5), dims=("day",))
        cov = pmd.as_xtensor(np.eye(3) + 0.2, dims=("site", "other"))
        centre = pmd.ZeroSumNormal("centre", core_dims="site")
        level = pmd.MvNormal("level", centre, cov=cov, core_dims=("site", "other"))
        share = pmd.Dirichlet("share", pmd.math.exp(level), core_dims="site")
        shock = pmd.StudentT("shock", 4, 0, sigma=pmd.Gamma("scale", 2, 2), dims=("day",))
        rate = pmd.math.exp(shock + level.isel(site=group)) * share
        pmd.NegativeBinomial("y", rate + 1, pmd.Uniform("alpha", 1, 5), observed=counts)
        pmd.Categorical("z", share, core_dims="site", observed=group)
    return model


@pytest.mark.slow
def test_model_with_named_dimensions_under_jit_and_grad():
    model = named_model()
    point = model.initial_point()
    rng = np.random.default_rng(1)
    values = [rng.normal(size=point[v.name].shape) for v in model.value_vars]
    logp = model.logp()
    outputs = [logp, *pytensor.grad(logp, model.value_vars)]
    expected = pytensor.function(model.value_vars, outputs, REFERENCE)(*values)
    function = link(model.value_vars, logp, fallback=False)
    with jax.enable_x64(True):
        found = jax.jit(jax.value_and_grad(lambda values: function.jax_fn(*values)))(values)
    assert_same(list(map(np.asarray, jax.tree.leaves(found))), expected, rtol=1e-7)


def test_draws_follow_their_dimensions():
    with pm.Model(coords={"site": range(2), "day": range(2000)}):
        centre = pmd.as_xtensor(np.array([-5.0, 5.0]), dims=("site",))
        y = pmd.Normal("y", centre, 1, dims=("day", "site"))
    draw = pm.draw(y, random_seed=2, mode="JAXLINKER")
    assert draw.shape == (2000, 2)
    np.testing.assert_allclose([draw.mean(0), draw.std(0)], [[-5, 5], [1, 1]], atol=0.1)
