"""The plain call: its posteriors, its options, and what it compiles."""

import gc
import os
import signal
import threading

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import scipy.sparse
import scipy.stats
from pytensor.scan.utils import until
from pytensor.tensor.extra_ops import CumOp

import jaxlinker as jl
from jaxlinker.linker import cfunc
from jaxlinker.linker.cache import store
from jaxlinker.linker.compile.process import collector_paused
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.pymc.engines.nutpie import code
from jaxlinker.pymc.engines.nutpie.run import Run
from tests.pymc_.models import (
    assert_posterior,
    compilations,
    data_set,
    regression,
    sample,
)

DATA = data_set(0)


@pytest.fixture
def no_python(monkeypatch):
    monkeypatch.delattr(code, "PythonCallback")


def schools():
    with pm.Model(coords={"school": list("ABCDEFGH")}) as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = pm.Deterministic("theta", mu + tau * pm.Normal("z", dims="school"), dims="school")
        errors, effects = [15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]
        pm.Normal("effect", theta, errors, observed=effects, dims="school")
    return model


@pytest.mark.parametrize("gradient", [None, "pytensor"])
def test_the_closed_form(no_python, gradient):
    options = {"gradient_backend": gradient} if gradient else {}
    trace = sample(regression(DATA), draws=3000, compile_kwargs=options)
    assert_posterior(trace, DATA)
    assert not trace.sample_stats["diverging"].any()


def test_it_samples_as_the_default_does(no_python):
    ours, default = (
        sample(schools(), draws=4000, tune=1000, target_accept=0.9, backend=backend)
        for backend in ("jaxlinker", "numba")
    )
    assert ours.groups == default.groups
    for group in ours.children:
        assert ours[group].sizes == default[group].sizes
        assert dict(ours[group].to_dataset().dtypes) == dict(default[group].to_dataset().dtypes)
    for name in ("mu", "tau", "theta"):
        a, b = (
            t.posterior[name].quantile([0.1, 0.5, 0.9], ["chain", "draw"]) for t in (ours, default)
        )
        np.testing.assert_allclose(a, b, atol=0.15 * float(default.posterior[name].std()))
    yields = [az.ess(t)["tau"] / t.sample_stats["n_steps"].sum() for t in (ours, default)]
    assert 0.7 < yields[0] / yields[1] < 1.4
    assert ours.sample_stats["diverging"].sum() <= default.sample_stats["diverging"].sum() + 5


def test_options(no_python):
    model = schools()
    first, other = (sample(model, random_seed=seed) for seed in (1, 2))
    again = sample(model, random_seed=1, cores=1, var_names=["mu", "tau"])
    assert first.posterior["mu"].equals(again.posterior["mu"]) and "theta" not in again.posterior
    assert not first.posterior["mu"].equals(other.posterior["mu"])
    draws = first.posterior
    np.testing.assert_allclose(draws["theta"], draws["mu"] + draws["tau"] * draws["z"], atol=1e-12)
    careful = sample(model, target_accept=0.99, initvals={"mu": 900.0}, discard_tuned_samples=False)
    assert careful.sample_stats["step_size"].mean() < 0.7 * first.sample_stats["step_size"].mean()
    assert careful.warmup_posterior["mu"][:, 0].min() > 100
    pm.compute_log_likelihood(first, model=model, backend="jaxlinker", progressbar=False)
    wanted = scipy.stats.norm.logpdf(28, draws["theta"][..., 0], 15)
    np.testing.assert_allclose(first.log_likelihood["effect"][..., 0], wanted)


def test_refits_compile_nothing_for_a_small_model(no_python):
    with regression(DATA):
        for fit in range(4):
            pm.set_data(data := data_set(fit))
            with compilations() as compiled:
                assert_posterior(sample(), data)
            assert bool(compiled) == (fit == 0)
        pm.set_data(data := data_set(9, rows=40))
        assert_posterior(sample(), data)


def test_data_that_decide_a_shape_stay_constants(no_python):
    with pm.Model():
        keep = pm.Data("keep", np.array([1, 1, 0]))
        pm.Deterministic("kept", pm.Normal("x", [1, 2, 3], 0.01)[keep.nonzero()])
        for flags, wanted in (([1, 1, 0], [1, 2]), ([0, 0, 1], [3])):
            pm.set_data({"keep": flags})
            assert sample().posterior["kept"][0, 0].round().values.tolist() == wanted


def test_a_later_process_rewrites_and_compiles_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXLINKER_CACHE_DIR", str(tmp_path))
    first = sample(regression(DATA))
    store.clear_memory()
    with monkeypatch.context() as patch, compilations() as compiled:
        patch.delattr(StatefulGraph, "trace")
        assert sample(regression(DATA)).posterior["level"].equals(first.posterior["level"])
    assert not compiled
    for path in tmp_path.glob("*/*.xla"):
        path.write_bytes(b"damaged")
    store.clear_memory()
    assert sample(regression(DATA)).posterior["level"].equals(first.posterior["level"])


def test_equal_graphs_alone_share_a_program():
    for centre, transform in ((1.0, "log"), (5.0, "log"), (5.0, None)):
        with pm.Model():
            given = {} if transform else {"default_transform": None}
            pm.LogNormal("x", centre, 0.1, **given)
            assert np.log(sample().posterior["x"]).mean() == pytest.approx(centre, abs=0.03)


def test_nutpies_own_interface(no_python):
    compiled = nutpie.compile_pymc_model(regression(DATA), backend="jaxlinker")
    options = {"seed": 0, "chains": 2, "progress_bar": False}
    assert_posterior(nutpie.sample(compiled, adaptation="low_rank", **options), DATA)
    data = data_set(1, rows=50)
    assert_posterior(
        nutpie.sample(compiled.with_data(**data), blocking=False, **options).wait(), data
    )
    with pytest.raises(KeyError, match="no data named 'z'"):
        compiled.with_data(z=1)


def test_a_compiled_model_keeps_to_its_own_data(no_python):
    def means(compiled):
        trace = nutpie.sample(compiled, draws=300, chains=1, seed=0, progress_bar=False)
        return trace.posterior["z"].mean(("chain", "draw"))

    with pm.Model() as model:
        x = pm.Data("x", [5.0, 6.0])
        pm.Normal("z", x, 0.1, shape=x.shape)
        compiled = nutpie.compile_pymc_model(model, backend="jaxlinker")
        pm.set_data({"x": [1.0]})
    np.testing.assert_allclose(means(compiled), [5, 6], atol=0.1)
    np.testing.assert_allclose(means(compiled.with_data(x=[-5, 0, 20])), [-5, 0, 20], atol=0.1)


def test_an_edited_lowering_is_not_served_old_code():
    stock = jl.jax_funcify.dispatch(CumOp)
    try:
        for factor in (1, 2):
            jl.jax_funcify.register(CumOp, lambda op, k=factor: lambda x: k * x)
            with pm.Model():
                pm.Normal("y", pm.Normal("x", 0, 9, shape=2).cumsum(), 0.1, observed=[2, 2])
                assert abs(sample(chains=1, audit=False).posterior["x"].mean() - 2 / factor) < 0.1
    finally:
        jl.jax_funcify.register(CumOp, stock)


def test_an_interrupt_keeps_the_draws(monkeypatch):
    """The progress that triggers it shows that the bar moves."""
    sent = threading.Event()

    def interrupt(manager, chains):
        if min(chain.finished_draws for chain in chains) > 3000 and not sent.is_set():
            sent.set()
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(pm.sampling.mcmc.NutpieProgressBarManager, "update", interrupt)
    trace = sample(regression(DATA), draws=5_000_000)
    assert 2000 < trace.posterior.sizes["draw"] < 5_000_000
    assert_posterior(trace.isel(draw=slice(2000)), DATA)
    assert "jaxlinker" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("tune", [50, 200])
def test_a_finished_fit_leaves_no_run_for_the_collector(tune):
    """In a forked child, freeing its executables would wait for threads that are gone."""
    gc.collect()
    with collector_paused():
        before = sum(type(x) is Run for x in gc.get_objects())
        sample(regression(DATA), tune=tune)
        assert sum(type(x) is Run for x in gc.get_objects()) == before


def test_a_compiled_model_with_a_sparse_constant():
    design = pytensor.sparse.as_sparse(scipy.sparse.csr_matrix(np.eye(2)[[0, 1, 1]]))
    with pm.Model() as model:
        pm.Normal("y", pytensor.sparse.dot(design, pm.Flat("x", shape=2)), 0.1, observed=[1, 2, 2])
    compiled = nutpie.compile_pymc_model(model, backend="jaxlinker")
    draws = nutpie.sample(compiled, chains=1, seed=0, progress_bar=False).posterior["x"]
    np.testing.assert_allclose(draws.mean(["chain", "draw"]), [1, 2], atol=0.03)


def test_a_loop_of_unknown_length_and_sparse_data(no_python):
    design = pytensor.shared(scipy.sparse.csr_matrix(np.eye(2)[[0, 0, 1, 1]]))
    with pm.Model():
        x = pm.Normal("x", 0, 5, shape=2)
        halves = pytensor.scan(
            lambda y, n: ([y / 2, n + 1], until(n >= 1)),
            outputs_info=[4 * x, pt.zeros((), "int64")],
            n_steps=9,
            return_updates=False,
        )[0]
        pm.Normal("y", pytensor.sparse.dot(design, halves[-1]), 0.1, observed=[1, 1, -2, -2])
        means = sample().posterior["x"].mean(["chain", "draw"])
    np.testing.assert_allclose(means, [1, -2], atol=0.03)


def test_named_dimensions_and_float32(no_python):
    import pymc.dims as pmd

    with pytensor.config.change_flags(floatX="float32"), pm.Model(coords={"k": [7, 8]}):
        x = pmd.Normal("x", pmd.Data("centre", np.float32([1, 2]), dims="k"), 0.1)
        pmd.Deterministic("twice", 2 * x)
        twice = sample().posterior["twice"]
    assert twice.sel(k=8).mean() == pytest.approx(4, abs=0.05)


def test_python_code_and_draws():
    class Double(pt.Op):
        itypes = otypes = [pt.dscalar]

        def perform(self, node, inputs, outputs):
            outputs[0][0] = np.asarray(2 * inputs[0])

        def pullback(self, inputs, outputs, cotangents):
            return [2 * cotangents[0]]

    with pm.Model(), pytest.warns(jl.FallbackWarning, match="Double"):
        x = pm.Normal("x", 0, 10)
        pm.Normal("y", Double()(x), 0.2, observed=6.0)
        pm.Deterministic("noisy", x + pm.Normal.dist(0, 2))
        draws, again = (sample(draws=200, tune=100).posterior for _ in range(2))
    assert (draws["x"].mean(), draws["x"].std()) == pytest.approx((3, 0.1), abs=0.03)
    assert (draws["noisy"] - draws["x"]).std() == pytest.approx(2, rel=0.15)
    assert draws["noisy"].equals(again["noisy"])


@pytest.fixture
def opened(monkeypatch):
    """The number of workers and the choice of the stack switch, for each C function."""
    found, start = [], cfunc.CFunction
    monkeypatch.setattr(cfunc, "CFunction", lambda *args: found.append(args[3:]) or start(*args))
    return found


@pytest.mark.parametrize(("chains", "cores"), [(2, 64), (3, 2)])
def test_one_worker_for_each_running_chain(opened, chains, cores):
    compiled = nutpie.compile_pymc_model(regression(DATA), backend="jaxlinker")
    nutpie.sample(compiled, draws=20, tune=20, chains=chains, cores=cores, progress_bar=False)
    assert opened == [(2, True)] * 2


def test_the_stack_switch_can_be_turned_off_and_changes_no_draw(opened):
    usual, locked = (
        sample(regression(DATA), compile_kwargs=options)
        for options in ({}, {"switch_stacks": False})
    )
    assert [switches for _, switches in opened] == [True, True, False, False]
    assert usual.posterior["level"].equals(locked.posterior["level"])
