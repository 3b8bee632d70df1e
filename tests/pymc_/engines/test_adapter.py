"""What nutpie sees of a compiled loop and of a Python callback, which is the same."""

from contextlib import closing, contextmanager

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pytensor.raise_op import Assert

from jaxlinker.pymc.calls import posterior_of
from jaxlinker.pymc.engines.nutpie import code
from jaxlinker.pymc.engines.nutpie.adapter import Adapter, RunState
from jaxlinker.pymc.functions import ModelFunction
from jaxlinker.pytensor import get_mode


@contextmanager
def roots(monkeypatch, is_loop):
    with pm.Model() as model:
        x = pm.Flat("x", shape=3)
        pm.Potential("roots", pt.sqrt(Assert()(x, x[0] < 10)).sum())
    if not is_loop:
        monkeypatch.setattr(code, "pure_or_none", lambda function: None)
    posterior, state = posterior_of(model, get_mode()), RunState(3)
    compiled = code.Code(posterior, posterior.logp_and_grad)
    with closing(compiled.open(1, np.random.default_rng)) as function:
        assert isinstance(function, code.PythonCallback) != is_loop
        yield Adapter("logp", function, state), state


@pytest.mark.parametrize("is_loop", [True, False])
def test_rejections_and_the_end_of_a_run(monkeypatch, is_loop):
    with roots(monkeypatch, is_loop) as (adapter, state):
        assert not adapter.logp([1, 1, -1])[0]  # The value is NaN.
        assert not adapter.logp([1, 1, 0])[0]  # Only the gradient is infinite.
        assert not adapter.logp([10, 1, -1])[0]  # The check fails where the value is NaN anyway.
        assert adapter.logp([1, 4, 9])[:2] == (True, 6) and state.is_running
        assert not adapter.logp([10, 1, 2])[0] and adapter.has_failed
        assert state.fatal_position.tolist() == [10, 1, 2]
    accepted, value, gradient = adapter.logp([1, 2, 3])
    assert (accepted, value, gradient.tolist()) == (True, -7, [-1, -2, -3])


def test_an_interrupt_inside_a_call_through_python_is_kept(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    with roots(monkeypatch, False) as (adapter, state):
        monkeypatch.setattr(ModelFunction, "evaluate", interrupt)
        assert not adapter.logp([1, 2, 3])[0] and state.has_failed
    assert isinstance(adapter.function.error, KeyboardInterrupt)
