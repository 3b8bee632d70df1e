"""A bad model raises an error that names its variable and line, under every sampler."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.compile.builders import OpFromGraph
from pytensor.gradient import disconnected_type
from pytensor.raise_op import Assert

from jaxlinker.pymc.engines.nutpie import code
from jaxlinker.pymc.engines.nutpie.plan import Plan
from tests.pymc_.models import sample

SAMPLERS = ["nutpie", "numpyro", "blackjax"]
HERE = r"defined at .*test_errors.py:\d+\n +"


def run(sampler, **options):
    return sample(nuts_sampler=sampler, chains=1, draws=200, tune=50, **options)


@pytest.mark.parametrize("sampler", ["nutpie", "numpyro", "pymc"])
def test_a_bad_index_in_the_data(sampler):
    with pm.Model():
        group = pm.Data("group", np.array([1, 2, 3]))
        pm.Normal("y", pm.Normal("level", shape=3)[group], observed=np.zeros(3))
        with pytest.raises(
            IndexError, match=rf"(?s)index 3 is out.*density of 'y', {HERE}pm.Normal"
        ):
            run(sampler)


def test_a_bad_index_in_a_refit():
    with pm.Model():
        group = pm.Data("group", np.array([0, 1, 2]))
        pm.Normal("y", pm.Normal("level", shape=3)[group], observed=np.zeros(3))
        run("nutpie")
        pm.set_data({"group": [1, 2, 3]})
        with pytest.raises(IndexError, match="(?s)index 3 is out.*density of 'y'"):
            run("nutpie")


@pytest.mark.parametrize("sampler", SAMPLERS)
@pytest.mark.parametrize("role", ["deterministic", "log density of"])
@pytest.mark.halved
def test_an_index_that_leaves_its_range(capfd, sampler, role):
    with pm.Model():
        picked = pt.as_tensor(np.zeros(3) + [0, 0.1, 0])[abs(2 * pm.Normal("k")).astype("int64")]
        (pm.Deterministic if role == "deterministic" else pm.Potential)("pick", picked)
        with pytest.raises(IndexError, match=rf"(?s)out of bounds.*{role} 'pick'"):
            run(sampler)
    assert "panic" not in capfd.readouterr().err


def test_a_bad_index_in_an_op_with_its_own_gradient():
    x, i = pt.dvector(), pt.lvector()

    def pullback(inputs, outputs, cotangents):
        return [inputs[0].zeros_like()[inputs[1]].inc(cotangents[0]), disconnected_type()]

    pick = OpFromGraph([x, i], [x[i]], pullback=pullback, connection_pattern=[[True], [False]])
    with pm.Model():
        level = pick(pm.Normal("level", shape=2), pm.Data("group", [1]).astype("int64"))
        pm.Normal("y", level, 0.1, observed=[3.0])
        options = {"compile_kwargs": {"freeze_model": False}}
        assert abs(run("nutpie", **options).posterior["level"][..., 1].mean() - 3) < 0.1
        pm.set_data({"group": [7]})
        with pytest.raises(IndexError, match="index 7 is out"):
            run("nutpie", **options)


@pytest.mark.parametrize("calls", ["loop", "shared", "Python"])
def test_an_assertion_counts_only_where_the_density_is_finite(monkeypatch, calls):
    if calls == "Python":
        monkeypatch.setattr(code, "pure_or_none", lambda function: None)
    if calls == "shared":
        monkeypatch.setattr(Plan, "of", lambda cost, devices, chains, *_: Plan(1, sharing=chains))
    for bound, fails in ((0, False), (1, True)):
        with pm.Model():
            x = pm.HalfNormal("x", default_transform=None, initval=2.5)
            pm.Potential("checked", Assert("too small")(x, x >= bound) / 10)
            if fails:
                with pytest.raises(AssertionError, match="(?s)too small.*'checked'"):
                    run("nutpie")
            else:
                assert run("nutpie").posterior["x"].min() >= 0


def test_an_error_of_python_code():
    class Picky(pt.Op):
        itypes = otypes = [pt.dscalar]

        def perform(self, node, inputs, outputs):
            outputs[0][0] = {True: inputs[0].copy()}[bool(inputs[0] < 1.5)]

    with pm.Model(), pytest.warns(UserWarning, match="Picky"), pytest.raises(KeyError):
        pm.Deterministic("picky", Picky()(pm.Normal("x")))
        run("nutpie")


@pytest.mark.parametrize("sampler", ["nutpie", "numpyro", "pymc"])
def test_nan_in_the_data(sampler):
    with pm.Model():
        x = pm.Data("dose", np.zeros(4))
        x.set_value([0.1, np.nan, 0.3, np.nan])
        pm.Normal("y", pm.Normal("slope") * x, observed=np.ones(4))
        wanted = rf"(?s)is nan in rows 1, 3 for 'y', {HERE}.*'dose' .* hold NaN in rows 1, 3"
        with pytest.raises(pm.exceptions.SamplingError, match=wanted):
            run(sampler)


def test_nan_in_data_that_are_arguments():
    with pm.Model():
        pm.Normal("y", pm.Normal("slope") * pm.Data("dose", np.zeros(2)), observed=np.ones(2))
        pm.set_data({"dose": [0, np.nan]})
        with pytest.raises(pm.exceptions.SamplingError, match="'dose' .* hold NaN in row 1"):
            run("nutpie", compile_kwargs={"freeze_model": False})


def test_a_deterministic_that_changes_its_shape():
    with pm.Model(), pytest.raises(ValueError, match="'kept' has the shape .* `var_names`"):
        x = pm.Normal("x", shape=2)
        pm.Deterministic("kept", x[x > 0])
        run("nutpie")


def test_an_unknown_option():
    with pm.Model(), pytest.warns(UserWarning, match="ignores.*freeze_modle"):
        pm.Normal("x")
        run("nutpie", compile_kwargs={"freeze_modle": True})


@pytest.mark.parametrize(
    ("build", "wanted"),
    [
        (lambda x: pm.Poisson("y", abs(x), observed=[1, -1]), "is -inf in row 1 for 'y'"),
        (lambda x: pm.Normal("y", 0, -1 - x**2, observed=1), "condition 'sigma > 0' for 'y'"),
        (
            lambda x: pm.Potential("p", pm.Flat("z", shape=2).clip(5, 9)),
            "zero in rows 0, 1 for 'z'",
        ),
    ],
)
def test_other_invalid_starts(build, wanted):
    with pm.Model(), pytest.raises(pm.exceptions.SamplingError, match=wanted):
        build(pm.Normal("x"))
        run("nutpie")


@pytest.mark.parametrize("sampler", ["nutpie", "numpyro"])
def test_an_invalid_jitter_is_drawn_again(sampler):
    with pm.Model():
        pm.Normal("y", 0, pm.Normal("sigma", -0.2, 1), observed=np.linspace(0.1, 2, 5))
        assert run(sampler, random_seed=3).posterior["sigma"].min() > 0
