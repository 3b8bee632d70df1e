"""A program serves only the calls for which all that its export assumed still holds."""

import copy
import functools
import pickle
import threading
from collections import UserDict, defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn, randn

from jaxlinker.torch import compile
from tests.torch_.agree import Fn, agree, assert_same

slow = pytest.mark.slow
SCALE = 2.0


def test_train_and_eval_are_followed_and_each_is_exported_once(exports):
    norm, x = nn.BatchNorm1d(2), randn(4, 2)
    f = compile(nn.Sequential(norm), (x,))  # Nothing keeps the outer module.
    for mode in (True, False, True, False):
        norm.train(mode)
        assert_same(f(x), norm(x))
    assert len(exports) == 2


@slow
def test_a_module_that_is_compiled_in_both_modes_does_not_switch_in_silence():
    module, x = nn.Dropout(1.0), torch.ones(2)
    kept, training = compile(copy.deepcopy(module), (x,)), compile(module, (x,))
    evaluating = compile(module.eval(), (x,))
    with pytest.raises(ValueError, match="both in training and in evaluation"):
        training(x)
    assert [kept(x).tolist(), evaluating(x).tolist()] == [[0, 0], [1, 1]]
    del training
    module.train()
    assert evaluating(x).tolist() == [0, 0]


class Settings:
    shared = 1.0

    def __init__(self):
        self.own, self.unread = 1.0, 0

    def scaled(self, x):
        return x * self.own + self.shared


def test_a_number_in_a_closure_or_a_global_is_followed(monkeypatch):
    shift, x = 1.0, randn(2)
    f = agree(lambda x: x * SCALE + shift, x)
    shift = 5.0
    assert_same(f(x), x * 2 + 5)
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert_same(f(x), x * 3 + 5)


@slow
def test_whatever_the_code_reads_is_followed_and_nothing_else(exports, monkeypatch):
    settings, table, array, layer = Settings(), {"a": [1.0]}, np.ones(2, "float32"), nn.Linear(2, 2)
    large, named, x = torch.zeros(20_000), SimpleNamespace(step_1=1), randn(2)

    def fn(x):
        y = settings.scaled(layer(x)) * sum(table["a"]) + torch.from_numpy(array)
        return y + large[7] + named.step_1

    f = agree(fn, x)
    settings.unread, settings.own = 1, float("1")
    f(x)
    assert len(exports) == 1
    for change in [
        lambda: setattr(settings, "own", 2.0),
        lambda: monkeypatch.setattr(Settings, "shared", 3.0),
        lambda: setattr(settings, "shared", 4.0),
        lambda: table["a"].append(2.0),
        lambda: array.put(1, 7),
        lambda: nn.init.ones_(layer.weight),
        lambda: layer.bias.data[1].add_(1),
        lambda: large[7].add_(1),
        lambda: large.data.add_(1),
        lambda: setattr(named, "step_1", 2),
        lambda: layer.register_forward_hook(lambda *args: -args[2]),
    ]:
        change()
        assert_same(f(x), fn(x))


@slow
def test_the_attributes_and_parts_of_a_module_are_followed_into_a_pickle():
    module, x = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU()), randn(5, 2)
    f = agree(module, x)
    module[1].negative_slope = 0.5
    assert_same(pickle.loads(pickle.dumps(f))(x), module(x))
    module[1] = nn.Tanh()
    assert_same(f(x), module(x))
    module[0] = nn.Linear(2, 3)
    with pytest.raises(ValueError, match="'0.weight' is new, or has another shape"):
        f(x)


@slow
def test_a_method_and_a_module_that_cannot_be_copied_are_followed():
    settings, module, x = Settings(), nn.BatchNorm1d(2), randn(3, 2)
    module.lock = threading.Lock()
    f, g = agree(settings.scaled, x), agree(module, x)
    settings.own = module.eps = 3.0
    assert_same([f(x), g(x)], [settings.scaled(x), module(x)])
    assert int(module.num_batches_tracked) == g.state["num_batches_tracked"] == 2


@pytest.mark.parametrize("change", [nn.init.zeros_, lambda x: x.data.mul_(2)])
def test_weights_that_change_in_the_module_alone_are_not_ignored(change):
    module, x = nn.Linear(2, 2), randn(2)
    f, before = agree(module, x), module(x)
    change(module.weight)
    with pytest.raises(ValueError, match="'weight' has changed.*state_dict"):
        f(x)
    assert_same(f.apply(f.state, x)[0], before)
    f.state = module.state_dict()
    assert_same(f(x), module(x))
    change(module.bias)
    with pytest.raises(ValueError, match="'bias' has changed"):
        f(x)


def test_a_buffer_that_is_reset_in_the_module_alone_is_not_ignored():
    module, x = nn.BatchNorm1d(2), randn(3, 2)
    f = agree(module, x)
    f(x)
    module.reset_running_stats()
    with pytest.raises(ValueError, match="has changed"):
        f(x)
    f.state = module.state_dict()
    assert_same(f(x), module(x))


def test_the_default_dtype_is_followed():
    f = agree(lambda n: n / 3, n := torch.arange(3))
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(f(n), n / 3)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(f(n), n / 3)


def blank(x):
    y = x.clone()
    y.flatten()[::2] = 0
    return y


@pytest.mark.parametrize(
    "fn",
    [
        blank,
        pytest.param(lambda x: x * x.stride(0) + x.is_contiguous(), marks=slow),
        pytest.param(lambda x: (x.contiguous().add_(1), x + 0), marks=slow),
        pytest.param(lambda x: x.as_strided((2,), (1,)), marks=slow),
    ],
)
def test_a_layout_that_shows_has_its_own_program(fn):
    def layouts():
        x = torch.arange(1.0, 13).reshape(3, 4)
        return [x.T, x.T.contiguous(), x[:, :3], x[:2]]

    f = compile(fn, (layouts()[0],), audit=False)
    for ours, theirs in zip(layouts(), layouts()):
        assert_same([f(ours), ours], [fn(theirs), theirs])


def test_one_tensor_given_twice_is_one():
    def fn(x, y):
        return x + y + 10 * (x is y)

    x = randn(2)
    f = compile(fn, (x, x), audit=False)
    for y in (x, x + 1, x):
        assert_same(f(x, y), fn(x, y))


@slow
def test_a_module_from_inference_mode():
    with torch.inference_mode():
        layer = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()
        for module in (layer, Fn(lambda inner, x: inner(x), layer), lambda x: layer(x)):
            f = agree(module, randn(2, 2))
            assert_same(f(x := randn(5, 2)), layer(x))


def test_a_global_with_the_name_of_an_attribute_causes_no_export(exports, monkeypatch):
    monkeypatch.setitem(globals(), "mean", None)
    f = compile(lambda x: x.mean(), (x := randn(2),))
    for _ in range(2):
        globals()["mean"] = f(x)
    assert len(exports) == 1


@slow
def test_distributions_wrapped_containers_and_global_hooks_are_followed():
    prior, x = torch.distributions.Bernoulli(torch.full((2,), 0.2)), randn(2)
    table, counts = UserDict(a=1.0), defaultdict(int, a=1)
    module = Fn(lambda x: x * prior.logits + prior.probs * table["a"] + len(counts))
    f = agree(module, x)
    for change in [lambda: prior.probs.add_(0.5), lambda: table.update(a=2.0), counts.clear]:
        change()
        assert_same(f(x), module(x))
    assert not counts
    with nn.modules.module.register_module_forward_hook(lambda m, _, y: -y if type(m) is Fn else y):
        assert_same(f(x), module(x))


def test_a_memoised_function_keeps_no_tensor_of_the_trace():
    ramp = functools.cache(lambda n: torch.arange(n))
    agree(lambda x: x * ramp(2), randn(2))
    assert type(ramp(2)) is torch.Tensor
