import operator
from dataclasses import dataclass
from unittest.mock import Mock

import jax
import numpy as np
import pytest

import jaxlinker as jl
from jaxlinker.testing import check_lowering

pytestmark = pytest.mark.filterwarnings("ignore::jaxlinker.FallbackWarning")
x = jl.tensor("x", "float64", (None,))
X = np.array([1 + 1e-12, 2.0, 3.0])


class Negative(Exception):
    pass


@dataclass(frozen=True)
class Root(jl.Op):
    def perform(self, node, inputs, output_storage):
        if (inputs[0] < 0).any():
            raise Negative("no root")
        output_storage[0][0] = np.sqrt(inputs[0])

    def pullback(self, inputs, outputs, cotangents):
        return [cotangents[0] / (2 * outputs[0])]


@dataclass(frozen=True)
class Echo(jl.Op):
    def perform(self, node, inputs, output_storage):
        output_storage[0][0] = inputs[0]


def test_python_code_runs_with_its_gradient():
    check_lowering(lambda x: Root()(x * x * x), lambda x: x**1.5, X, rtol=1e-15)


@pytest.mark.parametrize("value", [np.array([2**62 + 1]), np.array(1e-300 + 2j), np.ones(2, bool)])
def test_every_dtype_crosses_intact(value):
    check_lowering(Echo(), lambda x: x, value, rtol=0)


@pytest.mark.parametrize("build", [Root(), lambda x: jl.scan(lambda c, v: (c, Root()(v)), 0, x)[1]])
@pytest.mark.parametrize("checks", [True, False])
def test_exceptions_keep_their_class(build, checks):
    f = jl.function([x], build(x), checks=checks)
    with pytest.raises(Negative, match="no root"):
        f(-X)
    np.testing.assert_allclose(f(X), np.sqrt(X))


def test_the_callback_of_other_devices_keeps_every_digit(monkeypatch):
    used = Mock(side_effect=operator.call)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, default, **_: used(default, *x))
    with jax.enable_x64(True):
        root = jax.jit(jl.function([x], Root()(x)).jax_fn)(X)
    np.testing.assert_array_equal(root, np.sqrt(X))
    assert used.called


def test_one_warning_or_a_refusal():
    with pytest.warns(jl.FallbackWarning, match="Root") as caught:
        jl.function([x], Root()(Root()(x)))(X)
    assert len(caught) == 1
    with pytest.raises(jl.UnsupportedOpError, match="Root"):
        jl.function([x], Root()(x), fallback=False)
