"""Functions of each draw, run in chunks, against the same functions called draw by draw."""

import threading
import tracemalloc
from contextlib import contextmanager
from functools import partial
from unittest import mock

import arviz as az
import jax
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
import xarray as xr
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

import jaxlinker.pytensor
from jaxlinker.errors import FallbackWarning
from jaxlinker.linker.cache import store
from jaxlinker.pymc.draws import chunks, program
from jaxlinker.pytensor.linker import VM
from tests.cuda import as_on_a_gpu
from tests.linker.pad.padding import poisoned

OURS = {"backend": "jaxlinker"}
HOME = {"compile_kwargs": {"mode": pytensor.Mode("py", "fast_compile")}}
QUIET = {"progressbar": False}
rng = np.random.default_rng(0)


def posterior(chains=2, draws=150, **shapes):
    random = np.random.default_rng(1)
    values = {k: random.uniform(0.5, 1.5, (chains, draws, *shape)) for k, shape in shapes.items()}
    return az.from_dict({"posterior": values})


def regression(rows=12, columns=3):
    random = np.random.default_rng(2)
    with pm.Model() as model:
        x = pm.Data("x", random.normal(size=(rows, columns)))
        slopes, sigma = pm.Normal("slopes", shape=columns), pm.HalfNormal("sigma")
        mean = pm.Deterministic("mean", x @ (slopes * sigma))
        pm.Deterministic("centre", x.mean(0))
        pm.Normal("y", mean, sigma, observed=random.normal(size=rows), shape=x.shape[0])
    return model, posterior(slopes=(columns,), sigma=())


def predict(trace, model, **options):
    options = {"random_seed": 0, "return_inferencedata": False} | QUIET | options
    return pm.sample_posterior_predictive(trace, model, **options)


def likelihood(trace, model, **options):
    options = {"extend_inferencedata": False} | QUIET | options
    return pm.compute_log_likelihood(trace, model=model, **options)


def in_chunks():
    """Fail if a function is called for one draw."""
    return mock.patch.object(VM, "__call__", side_effect=AssertionError("called for one draw"))


@contextmanager
def chunks_of(rows, threads=1):
    store.clear_memory()
    with (
        mock.patch.object(program, "_CPU_CHUNK", (rows, 1 << 24)),
        mock.patch.object(chunks, "available_cores", lambda: threads),
    ):
        yield


def peak_of_a_second_run(run):
    run()
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def assert_same(found, expected):
    xr.testing.assert_allclose(found, expected, rtol=1e-11)
    assert found.dtypes == expected.dtypes


@pytest.mark.parametrize("device", [mock.MagicMock, as_on_a_gpu], ids=["cpu", "gpu"])
@pytest.mark.parametrize("columns", [3, 400])
def test_pointwise_functions_give_pymcs_results(device, columns):
    model, trace = regression(400, columns)
    options = {"model": model} | QUIET
    functions = [
        lambda **how: likelihood(trace, model, **how),
        lambda **how: pm.stats.compute_log_prior(
            trace, extend_inferencedata=False, **options, **how
        ),
        lambda **how: pm.compute_deterministics(trace.posterior, **options, **how),
    ]
    for function in functions:
        with in_chunks(), device():
            found = function(**OURS)
        assert_same(found, function(**HOME))


def test_a_large_design_is_read_once_for_a_chunk():
    model, trace = regression(400, 400)
    with mock.patch.object(program, "_at_once", wraps=program._at_once) as at_once:
        likelihood(trace, model, **OURS)
    assert [y.shape for y in at_once.call_args.args[0].results] in ([(400, 1)], [(1, 400)])


@pytest.mark.parametrize("columns", [3, 400])
def test_a_seed_gives_the_same_draws_whatever_the_chunks(columns):
    model, trace = regression(400, columns)
    with in_chunks():
        usual = predict(trace, model, **OURS)["y"]
        with chunks_of(4, threads=3):
            np.testing.assert_allclose(predict(trace, model, **OURS)["y"], usual, atol=1e-11)
        with as_on_a_gpu():
            store.clear_memory()
            np.testing.assert_allclose(predict(trace, model, **OURS)["y"], usual, atol=1e-11)
        store.clear_memory()
        np.testing.assert_array_equal(predict(trace, model, **OURS)["y"], usual)
        assert not np.isin(predict(trace, model, random_seed=1, **OURS)["y"], usual).any()


def test_each_prediction_belongs_to_its_draw_and_is_independent_of_the_others():
    model, trace = regression()
    with in_chunks():
        found = predict(trace, model, var_names=["y", "mean", "sigma"], **OURS)
    np.testing.assert_array_equal(found["sigma"], trace.posterior["sigma"])
    slopes = trace.posterior["slopes"].values * found["sigma"][..., None]
    np.testing.assert_allclose(found["mean"], slopes @ model["x"].get_value().T)
    noise = ((found["y"] - found["mean"]) / found["sigma"][..., None]).reshape(300, 12)
    assert len(np.unique(noise.round(9))) == noise.size
    assert stats.kstest(noise.ravel(), "norm").pvalue > 1e-3
    assert abs(np.corrcoef(noise[1:].ravel(), noise[:-1].ravel())[0, 1]) < 0.06


def test_every_form_of_trace_gives_the_same_predictions():
    model, tree = regression()
    dataset = tree.posterior.to_dataset()
    expected = predict(tree, model, **OURS)["y"].reshape(300, 12)
    points, _ = pm.backends.arviz.dataset_to_point_list(dataset, ["chain", "draw"])
    chains = [pm.backends.NDArray(model=model, fn=lambda **_: [], vars=[]) for _ in range(2)]
    for i, chain in enumerate(chains):
        chain.chain, chain.draw_idx, chain.varnames = i, 150, list(dataset)
        chain.samples = {name: x.values[i] for name, x in dataset.items()}
    forms = [
        (dataset.transpose(..., "draw", "chain"), {}),
        (dataset.stack(sample=["chain", "draw"]), {"sample_dims": ["sample"]}),
        (points, {}),
        ([point | {"sigma": float(point["sigma"])} for point in points], {}),
        (pm.backends.base.MultiTrace(chains[::-1]), {}),
    ]
    for trace, options in forms:
        with in_chunks():
            found = predict(trace, model, **options, **OURS)["y"]
        np.testing.assert_array_equal(found.reshape(300, 12), expected)


def test_draws_in_another_dtype_are_converted_as_at_home():
    with pm.Model() as model:
        pm.Deterministic("twice", 2 * pm.Poisson("count", 3) + pm.Normal("level"))
    trace = posterior(count=(), level=()).posterior.to_dataset().astype("float32") * 3
    with in_chunks():
        found = predict(trace, model, var_names="twice", **OURS)["twice"]
    np.testing.assert_allclose(found, predict(trace, model, var_names="twice", **HOME)["twice"])


@pytest.mark.parametrize("shapes", [{"slopes": (4,), "sigma": ()}, {"slopes": (3,), "sigma": (2,)}])
def test_draws_of_the_wrong_shape_raise_pymcs_error(shapes):
    model, _ = regression()
    for how in (HOME, OURS):
        with pytest.raises(TypeError, match="shape"):
            predict(posterior(**shapes), model, **how)


def test_a_bad_draw_in_a_late_chunk_raises_and_leaves_no_thread():
    model, trace = regression()
    trace.posterior["sigma"][1, 140] = -1
    with in_chunks(), pytest.raises(ValueError, match="scale of a normal draw"):
        predict(trace, model, **OURS)
    assert not [thread for thread in threading.enumerate() if "draws" in thread.name]


def test_ctrl_c_keeps_the_draws_so_far_and_computes_few_more():
    model, _ = regression()
    trace = posterior(draws=2000, slopes=(3,), sigma=())
    whole, advanced = predict(trace, model, **OURS)["y"], []

    def advance(task):
        advanced.append(task)
        if len(advanced) == 30:
            raise KeyboardInterrupt

    real = chunks.Draws._compute
    progress = mock.MagicMock(advance=advance, **{"__exit__.return_value": False})
    with (
        chunks_of(8, threads=2),
        mock.patch("pymc.sampling.forward.create_simple_progress", return_value=progress),
        mock.patch.object(chunks.Draws, "_compute", autospec=True, side_effect=real) as compute,
    ):
        found = predict(trace, model, **OURS)["y"]
    np.testing.assert_allclose(found[0, :30], whole[0, :30], rtol=1e-12)
    assert sum(call.args[2] for call in compute.call_args_list) <= 30 + 4 * 8
    assert not [thread for thread in threading.enumerate() if "draws" in thread.name]


@pytest.mark.parametrize("step", ["prior", "predictive", "likelihood"])
def test_memory_beyond_the_result_is_that_of_a_few_chunks(step):
    model, _ = regression(10_000)
    trace = posterior(draws=500, slopes=(3,), sigma=())
    run = {
        "prior": lambda: pm.sample_prior_predictive(1000, model, ["y"], **OURS).prior,
        "predictive": lambda: predict(trace, model, return_inferencedata=True, **OURS),
        "likelihood": lambda: likelihood(trace, model, **OURS),
    }[step]
    with chunks_of(8, threads=2):
        peak = peak_of_a_second_run(run)
    assert 1 < peak / (1000 * 10_000 * 8) < 1.2


def test_prior_draws_are_labelled_as_pymcs_and_follow_the_model():
    with pm.Model(coords={"group": list("abc")}) as model:
        rate = pm.Gamma("rate", 4, 2, dims="group")
        pm.Deterministic("is_high", rate > 2, dims="group")
        pm.Poisson("count", rate, observed=[1, 2, 3], dims="group")
    with in_chunks():
        found = pm.sample_prior_predictive(1000, model, random_seed=0, **OURS)
    expected = pm.sample_prior_predictive(1000, model, random_seed=0, **HOME)
    assert set(found.children) == set(expected.children)
    for group in found.children:
        xr.testing.assert_equal(found[group].dataset * 0, expected[group].dataset * 0)
        assert found[group].dataset.dtypes == expected[group].dataset.dtypes
    rates, counts = found.prior["rate"].values, found.prior_predictive["count"].values
    assert stats.kstest(rates.ravel(), stats.gamma(4, scale=0.5).cdf).pvalue > 1e-3
    np.testing.assert_array_equal(found.prior["is_high"], rates > 2)
    assert abs(((counts - rates) ** 2 / rates).mean() - 1) < 0.15


def test_fewer_draws_from_a_seed_are_the_first_of_more():
    x = pm.Normal.dist(shape=2)
    with in_chunks():
        many, doubled = pm.draw([x, 2 * x], 600, random_seed=0, **OURS)
        few = pm.draw(x, 5, random_seed=0, mode="JAXLINKER")
    assert many.shape == (600, 2) and (doubled == 2 * many).all()
    np.testing.assert_allclose(few, many[:5], rtol=1e-14)
    np.testing.assert_allclose(pm.draw(x, random_seed=0, **OURS), many[0], rtol=1e-14)
    pm.draw(x, 5, random_seed=0, **OURS)
    assert not np.isclose(x.eval(mode="JAXLINKER"), few).any()


def test_masks_sparse_data_scans_and_named_dimensions_are_mapped():
    keep = np.arange(6) % 3 > 0
    with pm.Model(coords={"item": range(6)}) as model:
        level = pmd.Normal("level", dims="item")
        pmd.Normal("named", level, 1, observed=xr.DataArray(np.ones(6), dims="item"))
        values = level.values
        pm.Normal("masked", values[pm.Data("keep", keep)], observed=np.ones(4))
        weights = pytensor.sparse.as_sparse_variable(scipy.sparse.eye(6, format="csr"))
        pm.Normal("sparse", pytensor.sparse.dot(weights, values[:, None])[:, 0], observed=keep)
        pm.AR(
            "series",
            values[:2] / 4,
            init_dist=pm.Normal.dist(),
            ar_order=2,
            observed=np.arange(7.0),
        )
    trace = posterior(draws=20, level=(6,))
    with in_chunks():
        found, drawn = likelihood(trace, model, **OURS), predict(trace, model, **OURS)
    assert_same(found, likelihood(trace, model, **HOME))
    assert {k: x.shape[2:] for k, x in drawn.items()} == {
        "named": (6,),
        "masked": (4,),
        "sparse": (6,),
        "series": (7,),
    }
    assert len(np.unique(drawn["series"])) == drawn["series"].size


def test_shapes_that_depend_on_the_draw_are_computed_draw_by_draw():
    with pm.Model() as model:
        count = pm.Poisson("count", 3)
        pm.Deterministic("total", pt.arange(count).cumsum().sum())
    trace = az.from_dict({"posterior": {"count": np.array([[2, 3, 4, 3]])}})
    found = pm.compute_deterministics(trace.posterior, model=model, **QUIET, **OURS)
    assert found["total"].values.tolist() == [[1, 4, 10, 4]]
    prior = pm.sample_prior_predictive(6, model, random_seed=0, **OURS).prior
    np.testing.assert_array_equal(prior["total"], (prior["count"] ** 3 - prior["count"]) // 6)


def test_python_code_runs_once_for_each_draw_on_the_callers_thread():
    threads = []

    def random(mean, rng, size):
        threads.append(threading.current_thread())
        return mean + 1

    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("mean"), random=random, observed=0.0)
    trace = posterior(draws=5, mean=())
    with pytest.warns(FallbackWarning):
        found = predict(trace, model, **OURS)["y"]
    np.testing.assert_array_equal(found, trace.posterior["mean"] + 1)
    assert threads == [threading.current_thread()] * 10


def test_a_function_that_cannot_be_vectorised_runs_in_a_loop_on_a_gpu():
    @pytensor.wrap_jax
    def doubled(x):
        return jax.pure_callback(lambda x: 2 * np.asarray(x), x, x)

    with in_chunks(), as_on_a_gpu(), jax.enable_x64(True):
        x = pm.Normal.dist(shape=2)
        drawn, twice = pm.draw([x, doubled(x)], 5, **OURS)
    np.testing.assert_array_equal(twice, 2 * drawn)


def test_a_seed_gives_the_same_first_draws_one_by_one_too():
    total = pt.arange(pm.Poisson.dist(9)).cumsum().sum()
    few, more = (pm.draw(total, count, random_seed=1, **OURS) for count in (2, 3))
    np.testing.assert_array_equal(few, more[:2])


def test_prior_draws_have_the_names_that_were_asked_for():
    with pm.Model("part") as model:
        pm.Normal("b", pm.Normal("a", 100))
        pm.Normal("c")
    found = pm.sample_prior_predictive(3, model, iter("cb"), 0, False, **OURS)
    assert (found.pop("b") > 90).all() and list(found) == ["c"]
    function, _ = pm.sampling.forward.compile_forward_sampling_function(
        [model["c"]], [], **HOME["compile_kwargs"]
    )
    assert function()[0].shape == ()


def test_calls_that_overlap_give_blas_its_threads_back():
    function = pm.compile([], [pm.Normal.dist()], mode="JAXLINKER")
    with chunks_of(4, threads=2), threadpool_limits(2, "blas"):
        before = threadpool_info()
        first, second = (chunks.Draws(function, [{}] * 20).chunks() for _ in range(2))
        for running in (first, first, second, second):
            next(running)
        first.close()
        assert {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"} == {1}
        second.close()
        assert threadpool_info() == before


def test_neither_large_data_nor_the_posterior_are_copied_for_the_chunks():
    model, _ = regression(301, 2000)
    trace = posterior(draws=1001, slopes=(2000,), sigma=()).isel(draw=slice(1, None))
    for step, options in ((predict, {"predictions": True}), (likelihood, {})):
        with chunks_of(8, threads=4):
            peak = peak_of_a_second_run(partial(step, trace, model, **options, **OURS))
        # PyMC itself copies a posterior that is not contiguous.
        assert peak < 1.25 * 2000 * (2000 + 301) * 8


def test_state_that_one_draw_leaves_for_the_next_is_kept():
    counter = pytensor.shared(0)
    found = pm.draw(pm.Normal.dist(counter, 1e-9), 4, updates={counter: counter + 1}, **OURS)
    np.testing.assert_allclose(found, range(4), atol=1e-6)


def test_predictions_for_new_numbers_of_rows_compile_once():
    with pm.Model() as model:
        x = pm.Data("x", np.ones(100))
        mean = pm.math.exp(pm.Normal("slope") * x)
        pm.NegativeBinomial("y", mu=mean, alpha=2, observed=np.ones(100, int), shape=x.shape)
    trace = posterior(draws=10, slope=())
    with in_chunks(), poisoned():
        for rows in (100, 37, 128, 5, 60):
            pm.set_data({"x": np.linspace(0, 3, rows)}, model=model)
            found = predict(trace, model, predictions=True, **OURS)["y"]
    [history] = [graph.history for graph in store._objects.values() if graph.history.count]
    assert (history.count, history.padded) == (1, 1)
    exact = {"compile_kwargs": {"mode": jaxlinker.pytensor.get_mode(pad=False)}}
    np.testing.assert_array_equal(found, predict(trace, model, predictions=True, **exact)["y"])


def test_data_that_change_between_calls_are_read_again():
    model, trace = regression()
    for _ in range(2):
        pm.set_data({"x": rng.normal(size=(12, 3))}, model=model)
        assert_same(likelihood(trace, model, **OURS), likelihood(trace, model, **HOME))


def test_other_modes_keep_pymcs_own_loops():
    model, trace = regression()
    with mock.patch.object(chunks.Draws, "__init__", side_effect=AssertionError):
        assert predict(trace, model, **HOME)["y"].shape == (2, 150, 12)
        assert likelihood(trace, model, **HOME)["y"].shape == (2, 150, 12)
        assert pm.sample_prior_predictive(3, model, **HOME).prior["sigma"].shape == (1, 3)
        assert pm.draw(model["sigma"], 3, **HOME["compile_kwargs"]).shape == (3,)
