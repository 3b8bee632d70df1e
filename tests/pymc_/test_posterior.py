"""A fit is of the model as it stands, whatever earlier fits have left behind."""

import numpy as np
import nutpie
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from jaxlinker.pymc import fit
from jaxlinker.pytensor import sample_many
from tests.pymc_.models import QUIET, sample

# The audit would make up for each of these faults.
pytestmark = pytest.mark.filterwarnings("error::jaxlinker.AuditWarning")
OPTIONS = QUIET | {"draws": 300, "tune": 200, "chains": 1, "cores": 2, "audit": False}


def run(compiled):
    return nutpie.sample(compiled, tune=200, chains=1, seed=0, progress_bar=False).posterior


def with_prior(means, in_loop=False):
    with pm.Model() as model:
        y, effect = pm.Data("y", np.zeros(3)), pm.Flat("effect", shape=3)
        centre = pt.constant(means)
        if in_loop:
            last = pytensor.scan(
                lambda x: x + means, outputs_info=effect, n_steps=2, return_updates=False
            )[-1]
            centre = (last - effect) / 2
        pm.Potential("prior", pm.logp(pm.Normal.dist(centre, 0.1), effect))
        pm.Normal("seen", pm.Normal("level"), observed=y, shape=y.shape)
    return model


@pytest.mark.parametrize("in_loop", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_an_array_that_is_edited_after_its_model_is_done_with(in_loop):
    def effect(model, rows):
        pm.set_data({"y": np.zeros(rows)}, model)
        return sample(model, audit=False).posterior["effect"].mean(("chain", "draw"))

    first = with_prior(means := np.array([1.0, 2.0, 3.0]), in_loop)
    for rows in (10, 11, 12):
        effect(first, rows)
    means += 100
    found = effect(with_prior(np.array([1.0, 2.0, 3.0]), in_loop), 20_000)
    np.testing.assert_allclose(found, [1, 2, 3], atol=0.05)


def test_a_compiled_model_keeps_its_constants():
    compiled = nutpie.compile_pymc_model(with_prior(means := np.ones(3)), backend="jaxlinker")
    means += 100
    for model in (compiled, compiled.with_data(y=np.zeros(5))):
        np.testing.assert_allclose(run(model)["effect"].mean(("chain", "draw")), 1, atol=0.05)


def by_rows(y):
    def logp(value, level):
        return pt.stack([-0.5 * (value[i] - level) ** 2 for i in range(len(y.get_value()))])

    pm.CustomDist("seen", pm.Normal("level", 0, 100), logp=logp, observed=y)


def by_closure(y):
    def logp(value, level):
        return -0.5 * ((y - level) ** 2).sum() + 0 * value

    pm.CustomDist("seen", pm.Normal("level", 0, 100), logp=logp, observed=0.0)


class ReadsData(pytensor.graph.Op):
    itypes = otypes = [pt.dscalar]

    def __init__(self, y):
        self.y = y

    def perform(self, node, inputs, outputs):
        outputs[0][0] = inputs[0] - self.y.get_value().mean()

    def pullback(self, inputs, outputs, cotangents):
        return cotangents


def as_it_runs(y):
    pm.Potential("seen", -2 * ReadsData(y)(pm.Normal("level", 0, 100)) ** 2)


@pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")
@pytest.mark.parametrize("build", [by_rows, by_closure, as_it_runs])
def test_sample_many_where_the_users_code_reads_the_data(build):
    with pm.Model() as model:
        build(pm.Data("y", np.zeros(2)))
    sets = [{"y": np.full(3, 4.0)}, {"y": np.r_[np.zeros(3), np.full(9, 20.0)]}]
    means = [trace.posterior["level"].mean() for trace in sample_many(model, sets, **OPTIONS)]
    np.testing.assert_allclose(means, [4, 15], atol=0.3)
    np.testing.assert_array_equal(model["y"].get_value(), np.zeros(2))


def test_sample_many_with_options_that_name_variables():
    with pm.Model() as model:
        x = pm.NormalMixture("x", [0.5, 0.5], mu=[-1.0, 1000.0], sigma=1.0, initval=-2.0)
    (trace,) = sample_many(model, [{}], compile_kwargs={"initial_points": {x: 1000.5}}, **OPTIONS)
    assert trace.posterior["x"].mean() == pytest.approx(1000, abs=0.3)


@pytest.mark.parametrize("dims", ["visit", None])
def test_with_data_of_other_rows_than_labels(dims):
    with pm.Model(coords={"visit": np.arange(25)}) as model:
        weight, level = pm.Data("weight", np.zeros(25), dims=dims), pm.Normal("level", 0, 100)
        pm.Deterministic("residual", weight - level, dims="visit")
        pm.Normal("scale", level, 1, observed=weight, dims="visit")
    compiled = nutpie.compile_pymc_model(model, backend="jaxlinker")
    for rows in (1, 100):
        posterior = run(compiled.with_data(weight=np.full(rows, 3.0)))
        assert float(posterior["level"].std()) == pytest.approx(rows**-0.5, rel=0.15)
        assert posterior["residual"].sizes["visit"] == rows


def test_with_data_takes_no_other_scalar_for_a_length():
    with pm.Model() as model:
        y = pm.Data("y", np.zeros(3), dims="row")
        level = pm.Normal("level", pytensor.shared(2.0), 0.01)
        pm.Normal("seen", level, observed=y, dims="row")
    compiled = nutpie.compile_pymc_model(model, backend="jaxlinker").with_data(y=np.zeros(40))
    pm.set_data({"y": np.zeros(40)}, model)
    found = compiled.posterior.logp_and_grad.values(np.array([2.0]))[0]
    np.testing.assert_allclose(found, model.compile_logp(mode="FAST_COMPILE")({"level": 2.0}))
    assert float(run(compiled)["level"].mean()) == pytest.approx(2, abs=0.05)


def test_with_data_after_the_model_has_changed():
    with pm.Model(coords={"site": list("abc")}) as model:
        y = pm.Data("y", np.zeros(3), dims="site")
        pm.Normal("seen", pm.Flat("level", dims="site"), 0.1, observed=y, dims="site")
        compiled = nutpie.compile_pymc_model(model, backend="jaxlinker")
        pm.set_data({"y": np.ones(3)}, coords={"site": list("xyz")})
        pm.HalfNormal("forecast", dims="site")
    level = run(compiled.with_data(y=np.full(3, 2.0)))["level"]
    assert list(level["site"]) == list("abc")
    np.testing.assert_allclose(level.mean(("chain", "draw")), 2, atol=0.05)
    assert run(compiled.with_data(y=np.zeros(5)))["level"].sizes["site"] == 5


def test_one_row_of_data_is_not_stretched():
    with pm.Model() as model:
        x = pm.Data("x", np.ones(5))
        pm.Normal("outcome", pm.Normal("slope") * x, observed=pm.Data("y", np.ones(5)))
    compiled = nutpie.compile_pymc_model(model, backend="jaxlinker", audit=False)
    with pytest.raises(ValueError, match="Runtime broadcasting"):
        compiled.with_data(x=np.ones(1))
    pm.set_data({"x": np.ones(1)}, model)
    with pytest.raises(ValueError, match="(?s)Runtime broadcasting.*'outcome'"):
        sample(model, audit=False)


def test_the_mode_ends_with_the_fit(monkeypatch):
    with pm.Model() as model:
        pm.Normal("x")
    sample(model)
    with pytest.raises(ValueError, match="target_accept"):
        sample(model, target_accept=2)
    assert fit.current.get() is None
    monkeypatch.setattr("jaxlinker.pytensor.linker.linked", None)
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        model.check_start_vals(model.initial_point())
