"""`sample_many`: its posteriors, what it leaves alone, and what it does with failures."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pymc as pm
import pytest

from jaxlinker.pytensor import sample_many
from tests.pymc_.models import (
    QUIET,
    assert_posterior,
    compilations,
    data_set,
    regression,
)

OPTIONS = QUIET | {"draws": 400, "tune": 200, "chains": 2, "cores": 2}
FIRST = data_set(0, 40)


def test_each_fit_has_its_own_posterior_and_the_model_is_unchanged(capsys):
    model, sets = regression(FIRST), [data_set(i, rows) for i, rows in enumerate([70, 90, 75, 70])]
    traces = sample_many(model, sets, **OPTIONS | {"progressbar": True})
    for trace, data in zip(traces, sets, strict=True):
        assert_posterior(trace, data)
        np.testing.assert_array_equal(trace.constant_data["x"], data["x"])
    for name, value in FIRST.items():
        np.testing.assert_array_equal(model[name].get_value(), value)
    assert capsys.readouterr().out.count("4/4") == 1


def test_another_backend():
    [trace] = sample_many(regression(FIRST), [FIRST], backend="numba", **OPTIONS)
    assert_posterior(trace, FIRST)


def test_a_seed_gives_each_position_its_draws_on_any_number_of_cores():
    model, sets = regression(FIRST), [data_set(1, 40)] * 3
    with compilations() as seen:
        runs = [sample_many(model, sets, **OPTIONS | {"cores": cores}) for cores in (6, 1)]
    wide, narrow = (np.array([trace.posterior["slope"] for trace in run]) for run in runs)
    np.testing.assert_array_equal(wide, narrow)
    assert len(np.unique(wide[:, 0, -1])) == 3 and len(seen) == 2


def test_coords_and_data_that_a_set_leaves_out():
    with pm.Model(coords={"row": [0, 1], "unit": ["a"]}) as model:
        centre, y = pm.Data("centre", 0.0), pm.Data("y", np.zeros(2), dims="row")
        pm.Normal("free", centre, 0.1, dims="unit")
        mu = pm.Normal("mu", centre)
        pm.Deterministic("residual", y - mu, dims="row")
        pm.Normal("seen", mu, observed=y, dims="row")
    sets = [{"centre": 8.0, "y": [4.0] * 3}, {}, {"y": [3.0, 3.0]}]
    coords = [{"row": list("xyz"), "unit": ["b", "c"]}, None, {"row": [7, 8]}]
    options = OPTIONS | {"cores": 1, "initvals": {mu: 1.0}}
    posteriors = [t.posterior for t in sample_many(model, sets, coords=coords, **options)]
    assert [list(p["row"].values) for p in posteriors] == [list("xyz"), [0, 1], [7, 8]]
    assert [list(p["unit"].values) for p in posteriors] == [["b", "c"], ["a"], ["a"]]
    np.testing.assert_allclose([p["mu"].mean() for p in posteriors], [5, 0, 2], atol=0.15)
    assert model.coords == {"row": (0, 1), "unit": ("a",)}


def test_a_failure_loses_no_other_fit():
    sets = [FIRST, FIRST | {"group": FIRST["group"] + 1}, data_set(2, 40)]
    with pytest.warns(RuntimeWarning, match="Data set 1 failed: IndexError: index 3"):
        first, error, last = sample_many(regression(FIRST), sets, **OPTIONS)
    assert isinstance(error, IndexError) and "in data set 1" in str(error)
    assert_posterior(first, sets[0])
    assert_posterior(last, sets[2])
    with pytest.raises(IndexError, match="(?s)'outcome'.*in data set 0"):
        sample_many(regression(FIRST), sets[1:2], **OPTIONS)


@pytest.mark.parametrize(
    "sets, options, error, message",
    [
        ([FIRST, {"z": 1}], {}, KeyError, r"data set 1 names \['z'\]"),
        ([FIRST], {"coords": [{"place": [1]}]}, KeyError, r"data set 0 names \['place'\]"),
        ([FIRST], {"coords": [None, None]}, ValueError, "1 data sets, but coords for 2"),
        (FIRST, {}, TypeError, "must be sequences"),
        ([FIRST, [1.0]], {}, TypeError, "data set 1 must be a dict"),
    ],
)
def test_bad_arguments(sets, options, error, message):
    with pytest.raises(error, match=message):
        sample_many(regression(FIRST), sets, **options)


def test_no_data_sets():
    assert sample_many(regression(FIRST), [], **OPTIONS) == []


def test_another_sampler():
    with pm.Model() as model:
        chance = pm.Data("chance", 0.5)
        pm.Bernoulli("hit", chance)
    traces = sample_many(model, [{"chance": 0.1}, {"chance": 0.9}], **OPTIONS | {"cores": 1})
    np.testing.assert_allclose([t.posterior["hit"].mean() for t in traces], [0.1, 0.9], atol=0.06)


def test_each_fit_gets_the_options_as_they_were_given():
    options = OPTIONS | {"target_accept": 0.9, "nuts": {"max_treedepth": 2}}
    for trace in sample_many(regression(FIRST), [FIRST] * 2, **options):
        assert trace.sample_stats["depth"].max() == 2


def test_an_interrupt_stops_pymcs_own_sampler():
    def interrupt(trace, draw):
        if draw.draw_idx == 5:
            os.kill(os.getpid(), signal.SIGINT)

    options = OPTIONS | {"cores": 1, "tune": 10**6, "callback": interrupt}
    with pytest.warns(RuntimeWarning, match="1 unfinished"):
        assert sample_many(regression(FIRST), [FIRST], **options) == [None]


def test_an_interrupt_keeps_the_finished_fits(monkeypatch):
    sample, calls = pm.sample, []

    def endless_from_the_second(**options):
        calls.append(time.monotonic())
        if len(calls) == 2:
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        return sample(**options | ({"tune": 10**8} if len(calls) > 1 else {}))

    monkeypatch.setattr(pm, "sample", endless_from_the_second)
    with pytest.warns(RuntimeWarning, match="2 unfinished"):
        first, *others = sample_many(regression(FIRST), [FIRST] * 3, **OPTIONS | {"cores": 1})
    assert_posterior(first, FIRST)
    assert others == [None, None] and len(calls) == 2


DISTRIBUTED = """
import sys, jax
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[2]))
import pymc as pm
from jaxlinker.pytensor import sample_many
from tests.pymc_.models import QUIET, assert_posterior, data_set, regression

sample, calls = pm.sample, []
pm.sample = lambda **options: calls.append(1) or sample(**options)
sets = [data_set(i, 40) for i in range(3)]
sets.append(sets[0] | {"group": sets[0]["group"] + 1})
*traces, error = sample_many(regression(sets[0]), sets, draws=400, tune=200, cores=1, **QUIET)
assert len(calls) == 2 and "in data set 3" in str(error)
for trace, data in zip(traces, sets):
    assert_posterior(trace, data)
"""


@pytest.mark.slow
def test_two_processes_share_the_fits(pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = "{}:{}".format(*free.getsockname())
    children = [
        subprocess.Popen([sys.executable, "-c", DISTRIBUTED, address, i], cwd=pytestconfig.rootpath)
        for i in "01"
    ]
    try:
        assert [child.wait(200) for child in children] == [0, 0]
    finally:
        for child in children:
            child.kill()
