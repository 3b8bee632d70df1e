"""The coordinates that the plain call chooses for nutpie."""

import json
import os
import signal
import time
from contextlib import closing

import arviz as az
import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pytensor.graph import Op

from jaxlinker.pymc.engines.nutpie import curvature
from jaxlinker.pymc.engines.nutpie.adapter import _LOGP
from jaxlinker.pymc.engines.nutpie.coordinates import Changed, Coordinates
from jaxlinker.pymc.engines.nutpie.plan import Plan
from tests.pymc_.models import assert_normal, sample

DIAGONAL = {"nuts": {"adaptation": "diag"}}
YEARS = np.arange(1990, 2020)
HEIGHTS = np.random.default_rng(0).normal(0.1 * (YEARS - 2000))


def uncentred():
    with pm.Model() as model:
        line = pm.Normal("line", 0, 1000, shape=2)
        pm.Deterministic("at_2000", line[0] + 2000 * line[1])
        pm.Normal("height", line[0] + line[1] * YEARS.astype(line.dtype), observed=HEIGHTS)
    return model


def choice(trace):
    return trace.sample_stats.attrs["jaxlinker_coordinates"]


def draws_per_gradient(trace, name):
    pilot = trace.sample_stats.attrs["jaxlinker_pilot_gradients"]
    return az.ess(trace)[name].min() / (trace.sample_stats["n_steps"].sum() + pilot)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_an_uncentred_predictor_costs_few_gradients(dtype):
    with pytensor.config.change_flags(floatX=dtype):
        model = uncentred()
        ours, named = sample(model, draws=1000), sample(model, draws=1000, **DIAGONAL)
    design = np.column_stack([np.ones(len(YEARS)), YEARS])
    covariance = np.linalg.inv(design.T @ design + np.eye(2) / 1000**2)
    line = ours.posterior["line"].values
    assert_normal(line, covariance @ design.T @ HEIGHTS, covariance)
    np.testing.assert_allclose(ours.posterior["at_2000"], line @ [1, 2000], atol=1e-4)
    assert choice(ours).startswith("stretched along 2 directions")
    assert choice(named) == "the model's own: the call sets adaptation"
    assert draws_per_gradient(ours, "line") > 30 * draws_per_gradient(named, "line")


def test_a_few_directions_among_hundreds():
    rng = np.random.default_rng(1)
    design = rng.normal(size=(3, 300))
    with pm.Model():
        pm.Normal("y", design @ pm.Normal("x", shape=300), observed=[1, 2, 3])
        ours, named = sample(draws=1000), sample(draws=1000, **DIAGONAL)
    covariance = np.linalg.inv(design.T @ design + np.eye(300))
    mean = covariance @ design.T @ [1, 2, 3]
    seen = np.vstack([design, np.eye(300)[:3]])
    assert_normal(ours.posterior["x"].values @ seen.T, seen @ mean, seen @ covariance @ seen.T)
    assert draws_per_gradient(ours, "x") > 2 * draws_per_gradient(named, "x")


def independent():
    pm.Normal("x", [0, 5], [1e-3, 1e3])


def funnel():
    pm.Normal("x", 0, pm.math.exp(pm.Normal("v", 0, 3) / 2), shape=9)


def banana():
    pm.Normal("x", pm.Normal("a", 2, 1) ** 2, 0.3)


def modes():
    slanted = [[1, 0.999], [0.999, 1]], [[1, -0.999], [-0.999, 1]]
    parts = [pm.MvNormal.dist([m, 0], cov) for m, cov in zip((-8, 8), np.array(slanted))]
    pm.Mixture("x", [0.5, 0.5], parts, initval=np.zeros(2))


@pytest.mark.parametrize("build", [independent, funnel, banana, modes])
def test_a_posterior_that_would_not_gain_is_sampled_as_nutpie_would(build):
    with pm.Model():
        build()
        ours, named = sample(chains=6), sample(chains=6, **DIAGONAL)
    assert ours.sample_stats.attrs["jaxlinker_pilot_gradients"] > 0
    assert choice(ours).startswith("the model's own")
    assert ours.posterior["x"].equals(named.posterior["x"])


@pytest.mark.parametrize(
    ("given", "wanted"), [({}, [0.95, 0.99]), ({"target_accept": 0.85}, [0.85])]
)
def test_steps_are_shorter_where_the_curvature_varies(given, wanted):
    rng = np.random.default_rng(1)
    group, x = np.repeat(np.arange(8), 6), rng.normal(10, 1, 48)
    with pm.Model():
        level = pm.Normal("mean", 0, 10) + pm.HalfNormal("spread", 2) * pm.Normal("z", shape=8)
        mean = level[group] + pm.Normal("slope") * x
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=rng.normal(0.5 * x))
        trace = sample(chains=4, **given)
    assert choice(trace).startswith("stretched")
    settings = json.loads(trace.sample_stats.attrs["inference_library_settings"])["settings"]
    assert settings["adapt_options"]["step_size_settings"]["target_accept"] in wanted


def test_an_interrupt_while_python_code_measures_the_curvature(monkeypatch):
    calls, measure = [], curvature.measure

    class Same(Op):
        itypes = otypes = [pt.dscalar]

        def perform(self, node, inputs, outputs):
            outputs[0][0] = np.array(inputs[0])
            if calls:
                calls.append(1)
                if len(calls) == 3:
                    os.kill(os.getpid(), signal.SIGINT)
                    time.sleep(0.5)

        def pullback(self, inputs, outputs, cotangents):
            return cotangents

    monkeypatch.setattr(curvature, "measure", lambda *args: calls.append(1) or measure(*args))
    with pm.Model(), pytest.raises(KeyboardInterrupt):
        pm.Normal("y", Same()(pm.Normal("x")), observed=1.0)
        sample()
    assert len(calls) < 10


def test_the_seed_fixes_the_choice_whatever_the_cores():
    first, again = (sample(uncentred(), chains=3, cores=cores) for cores in (1, 3))
    assert first.posterior["line"].equals(again.posterior["line"])


@pytest.mark.parametrize(
    "options",
    [{"store_gradient": True}, {"store_unconstrained": True}, {"sampler": "mclmc"}, {"tune": 50}],
)
def test_options_that_leave_no_choice(options):
    compiled = nutpie.compile_pymc_model(uncentred(), backend="jaxlinker")
    trace = nutpie.sample(compiled, draws=20, chains=1, seed=0, progress_bar=False, **options)
    assert trace.sample_stats.attrs["jaxlinker_pilot_gradients"] == 0
    if "store_unconstrained" in options:
        stored = trace.sample_stats["unconstrained_draw"]
        np.testing.assert_array_equal(stored, trace.posterior["line"])


@pytest.mark.parametrize(("size", "rank"), [(1, 1), (7, 0), (7, 7), (101, 5)])
def test_the_native_functions_follow_the_formula(size, rank):
    rng = np.random.default_rng(size)
    directions = np.linalg.qr(rng.normal(size=(size, size))).Q[:rank]
    center, point = rng.normal(size=(2, size))
    scales, stretches = rng.lognormal(size=size), rng.lognormal(size=rank)
    coordinates = Coordinates(center, scales, directions, stretches)
    matrix = scales[:, None] * (np.eye(size) + directions.T * (stretches - 1) @ directions)
    position, gradient, value = center + matrix @ point, np.zeros(size), np.zeros(1)
    with pm.Model() as model:
        pm.Potential("quartic", -(pm.Flat("x", shape=size, initval=np.ones(size)) ** 4).sum())
    with closing(nutpie.compile_pymc_model(model, backend="jaxlinker").open(Plan(1))) as run:
        changed = Changed(run.logp, coordinates)
        addresses = (x.ctypes.data for x in (point, gradient, value))
        assert _LOGP(changed.address)(size, *addresses, changed.user_data) == 0
    np.testing.assert_allclose(
        [*value, *gradient], [-sum(position**4), *(-4 * position**3 @ matrix)]
    )
    np.testing.assert_allclose(coordinates.positions(point), position)
    np.testing.assert_allclose(coordinates.points(position), point)
    np.testing.assert_allclose(coordinates.gradients(gradient), -4 * position**3, atol=1e-6)


def test_a_normal_distribution_becomes_round():
    rng = np.random.default_rng(0)
    factor = np.linalg.qr(rng.normal(size=(12, 12))).Q * np.geomspace(1e-2, 1e1, 12)
    precision, positions = np.linalg.inv(factor @ factor.T), rng.normal(size=(200, 12)) @ factor.T
    arguments = positions, -positions @ precision, 64, 1e-4
    shape = curvature.measure(lambda x: -precision @ x, *arguments)
    assert shape.before > 100 and shape.after < 1.5 and shape.variation < 1.01
    rounded = shape.coordinates.points(shape.coordinates.center + factor.T)
    assert np.linalg.cond(rounded) < 1.5
    assert curvature.measure(lambda x: x * np.nan, *arguments) is None
