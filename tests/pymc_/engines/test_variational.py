"""`pm.fit` makes many steps in a call of XLA, and behaves as if it made them one by one."""

import gc

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.variational.callbacks import CheckParametersConvergence, Tracker
from pytensor.compile.ops import wrap_py

import jaxlinker.pytensor  # noqa: F401
from jaxlinker.pymc.engines import variational
from jaxlinker.pytensor.repeat import Repeater

OPTIONS = {"backend": "jaxlinker", "progressbar": False}


@pytest.fixture
def calls(monkeypatch):
    """The number of steps that each call of XLA was asked for."""
    counts, run = [], Repeater.run
    monkeypatch.setattr(Repeater, "run", lambda x, v, n: counts.append(n) or run(x, v, n))
    monkeypatch.setattr(variational, "_SECONDS", 1e3)
    return counts


def advi(kind=pm.ADVI):
    with pm.Model():
        pm.Normal("y", pm.Normal("level", 0, 100), observed=pm.Data("seen", np.full(25, 3.0)))
        return kind(random_seed=1)


def state(inference):
    return np.concatenate([inference.hist, *(p.get_value() for p in inference.approx.params)])


@pytest.mark.parametrize("kind", [pm.ADVI, pytest.param(pm.FullRankADVI, marks=pytest.mark.slow)])
def test_the_posterior_is_found_in_few_calls(kind, calls):
    found = advi(kind).fit(6000, obj_optimizer=pm.adam(learning_rate=0.005), **OPTIONS)
    assert abs(found.mean_data["level"] - 3) < 0.1 and abs(found.std_data["level"] - 0.2) < 0.05
    assert len(found.hist) == len(set(found.hist)) == 6000 and len(calls) < 20


def test_callbacks_and_refining_do_not_change_a_seeds_fit():
    whole, tracked, refined = advi(), advi(), advi()
    whole.fit(60, **OPTIONS)
    tracker = Tracker(mean=lambda: tracked.approx.params[0].get_value()[0])
    tracked.fit(60, callbacks=[tracker], **OPTIONS)
    refined.fit(25, **OPTIONS)
    refined.refine(35, progressbar=False)
    np.testing.assert_array_equal(state(tracked), state(whole))
    np.testing.assert_array_equal(state(refined), state(whole))
    assert len(set(tracker["mean"])) == 60
    assert np.isfinite(refined.state.step())


def test_a_check_of_convergence_sees_the_steps_that_it_asks_for(calls):
    class Plain(CheckParametersConvergence):
        pass

    fits, counts = [advi(), advi()], []
    for fit, kind in zip(fits, (CheckParametersConvergence, Plain)):
        check = kind(every=30, diff="absolute", tolerance=0.5)
        fit.fit(5000, callbacks=[check], obj_optimizer=pm.adam(learning_rate=0.05), **OPTIONS)
        counts.append(len(calls))
    np.testing.assert_array_equal(*map(state, fits))
    assert 30 < len(fits[0].hist) < 4999 and counts[0] < counts[1] / 5


def test_a_callback_may_change_the_data():
    inference = advi()

    def spoil(approx, losses, done):
        if done == 7:
            approx.model["seen"].set_value(np.full(30, np.nan))

    with pytest.raises(FloatingPointError, match="NaN occurred"):
        inference.fit(100, callbacks=[spoil], **OPTIONS)
    assert len(inference.hist) == 7


def test_a_nan_ends_the_fit_at_its_step(calls):
    inference = advi()
    seen, counter = inference.approx.model["seen"], pytensor.shared(0)
    updates = {counter: counter + 1, seen: pt.switch(counter < 40, seen, np.nan)}
    with pytest.raises(FloatingPointError, match=r"RV `level`.ravel\(\)\[0\] is NaN"):
        inference.fit(500, more_updates=updates, **OPTIONS)
    assert (len(inference.hist), counter.get_value()) == (41, 42) and max(calls) > 1


def test_a_failed_check_leaves_the_state_before_it(calls):
    counter = pytensor.shared(0)
    with pytest.raises(IndexError):
        advi().fit(500, more_updates={counter: pt.arange(1, 41)[counter]}, **OPTIONS)
    assert counter.get_value() == 40 and max(calls) > 1


def test_ctrl_c_keeps_the_steps_that_were_reported(calls, monkeypatch):
    step, whole, stopped = variational._Steps.__call__, advi(), advi()
    whole.fit(30, **OPTIONS)

    def interrupted(steps):
        if steps._done == 30:
            raise KeyboardInterrupt
        return step(steps)

    monkeypatch.setattr(variational._Steps, "__call__", interrupted)
    stopped.fit(1000, **OPTIONS)
    np.testing.assert_array_equal(state(stopped), state(whole))


def test_a_mask_among_the_data_may_change(calls):
    with pm.Model():
        mask = pm.Data("mask", np.array([True, False, True]))
        pm.Normal("y", pm.Normal("level", 0, 100, shape=3)[mask], observed=[-2.0, 2.0])
        inference = pm.ADVI(random_seed=0)
    inference.fit(1500, obj_optimizer=pm.adam(learning_rate=0.02), **OPTIONS)
    mask.set_value(np.array([False, True, True]))
    inference.refine(3000, progressbar=False)
    assert abs(inference.approx.params[0].get_value()[1] + 2) < 1 and calls


def test_data_that_keep_changing_the_program_leave_the_loop(calls):
    with pm.Model():
        seen = pm.Data("seen", np.zeros(2))
        pm.Normal("y", pm.Normal("level"), observed=seen)
        inference = pm.ADVI(random_seed=0)

    def resize(approx, losses, step):
        seen.set_value(np.zeros(2 + step % 2))

    inference.fit(20, callbacks=[resize], **OPTIONS)
    assert len(calls) == 3 and np.isfinite(inference.hist).sum() == 20


def test_minibatches_are_drawn_anew(calls):
    with pm.Model():
        batch = pm.Minibatch(np.arange(100.0) / 10, batch_size=5)
        pm.Normal("y", pm.Normal("level", 0, 100), observed=batch, total_size=100)
        found = pm.fit(4000, random_seed=0, obj_optimizer=pm.adam(learning_rate=0.01), **OPTIONS)
    assert abs(found.mean_data["level"] - 4.95) < 0.3 and calls


@pytest.mark.filterwarnings("ignore:.*Python code")
def test_python_code_is_called_step_by_step(calls):
    counter = pytensor.shared(0)
    following = wrap_py([pt.lscalar], [pt.lscalar])(lambda n: np.array(n + 1))
    advi().fit(20, more_updates={counter: following(counter)}, **OPTIONS)
    assert counter.get_value() == 20 and not calls


def test_a_loop_ends_with_its_fit():
    gc.collect()
    before = len(variational._repeaters)
    advi().fit(2, **OPTIONS)
    gc.collect()
    assert len(variational._repeaters) == before
