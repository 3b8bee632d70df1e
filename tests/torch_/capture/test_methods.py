"""A bound method of a module has that module's weights as its state."""

import copy
import gc
import pickle
import threading
import weakref

import jax
import pytest
import torch
from torch import nn, randn

import jaxlinker as jl
from jaxlinker.torch import compile
from tests.torch_.agree import assert_same


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(3, 2), nn.Linear(2, 3)
        self.gain = nn.Parameter(randn(2))
        self.register_buffer("calls", torch.zeros(()), persistent=False)
        self.shift, self.count = 1.0, 0

    def encode(self, x, power=1):
        self.calls = self.calls + self.training
        return (self.encoder(x) * self.gain + self.shift) ** power

    def two_faced(self, x):
        return self.encoder(x) + torch.compiler.is_exporting()

    def counting(self, x):
        self.count += 1
        return x * self.count


def test_state_and_gradients():
    module, x = Coder(), randn(4, 3)
    f = compile(module.encode, (x,), {"power": 2})
    assert f.state.keys() == {*module.state_dict(), "calls"}
    assert_same(f(x, power=2), module.encode(x, power=2))
    assert f.state["calls"] == module.calls.item() == 1
    found = jax.grad(lambda state: f.apply(state, x, power=2)[0].sum())(f.state)
    module.encode(x, power=2).sum().backward()
    for name, weight in module.named_parameters():
        assert_same(found[name], torch.zeros_like(weight) if weight.grad is None else weight.grad)


def test_changes_to_the_module_are_followed():
    module, x = Coder(), randn(4, 3)
    f = compile(module.encode, (x,))
    module.eval().shift = 5.0
    assert_same(f(x), module.encode(x))
    assert f.state["calls"] == 0
    for weight in (module.gain, module.encoder.bias):
        nn.init.normal_(weight)
        with pytest.raises(ValueError, match="has changed since"):
            f(x)
        f.state = module.state_dict()
        assert_same(f(x), module.encode(x))


@pytest.mark.slow
def test_it_outlives_the_module_and_is_pickled():
    module, x = Coder().eval(), randn(4, 3)
    f, expected = compile(module.encode, (x,)), module.encode(x).detach()
    held = weakref.ref(module.gain)
    del module
    gc.collect()
    assert held() is None
    for g in (pickle.loads(pickle.dumps(f)), copy.deepcopy(f), f):
        assert_same([g(x), g(x[0])], [expected, expected[0]])


@pytest.mark.slow
def test_a_module_that_cannot_be_copied():
    module, x = Coder(), randn(4, 3)
    module.lock = threading.Lock()
    f = compile(module.encode, (x,))
    found = f(x)
    assert module.calls == 0
    assert_same(found, module.encode(x))
    module.shift = 2.0
    assert_same(f(x[0]), module.encode(x[0]))


@pytest.mark.slow
def test_the_audit_and_side_effects():
    module, x = Coder(), randn(4, 3)
    with pytest.raises(jl.AuditError):
        compile(module.two_faced, (x,))(x)
    with pytest.raises(NotImplementedError, match="count in each call"):
        compile(module.counting, (x,))
    assert module.count == 0


@pytest.mark.slow
def test_forward_itself_runs_without_the_modules_hooks():
    module, x = nn.LSTM(3, 2), randn(4, 3)
    module.register_forward_hook(lambda *_: 0)
    f = compile(module.forward, (x,))
    assert f.state.keys() == module.state_dict().keys()
    assert_same([f(x), f(x[:2])], [module.forward(x), module.forward(x[:2])])
