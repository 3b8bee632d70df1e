"""What a forward pass leaves for the next one lasts, does no harm, or is refused."""

import copy
import random
import time

import numpy as np
import pytest
import torch
from torch import nn, randn

from jaxlinker.torch import compile
from tests.torch_.agree import Fn, agree, assert_same

slow = pytest.mark.slow


def holder(fn):
    part = nn.Identity()
    part.register_buffer("unset", None)
    part.register_buffer("a", torch.zeros(2))
    part.register_buffer("b", torch.ones(2))
    part.steps, part.size, part.log, part.plain = 0, 0, [], torch.zeros(2)
    part.rng, part.fresh = np.random.default_rng(0), True
    return Fn(fn, part)


def noted(part, x):
    part.unset = part.last = x.amax()
    part.input = x
    return x + part.a + part.last


def swapped(part, x):
    old = part.a
    part.a, part.b = part.b + x, part.a
    return old


def cached(part, x):
    if len(x) > part.size:
        part.size, part.unset = len(x), torch.arange(len(x)).to(x)
    return x + part.unset[: len(x)]


@pytest.mark.parametrize("fn", [noted, swapped, cached])
def test_assignments_give_eagers_results_and_leave_the_module_alone(fn):
    module = holder(fn)
    twin, log = copy.deepcopy(module), module.layers[0].log
    f, part = compile(module, (randn(2),), audit=False), module.layers[0]
    for x in randn(3, 2):
        assert_same(f(x), twin(x))
    assert part.unset is None and part.size == 0 and part.log is log and not hasattr(part, "last")


@slow
@pytest.mark.parametrize("fn", [noted, cached])
def test_eager_calls_in_between_cause_no_steady_exports(fn):
    module = holder(fn)
    f = compile(module, (randn(2),))
    for x in randn(4, 2):
        expected = module(x)
        assert_same(f(x), expected)
    assert len(f._programs) == (2 if fn is cached else 1)


def counted(part, x):
    part.steps += 1
    return x * (part.steps > 100)


def previous(part, x):
    y, part.unset = x if part.unset is None else x - part.unset, x + 0
    return y


def first_mean(part, x):
    if part.unset is None:
        part.unset = x.mean()
    return x - part.unset


def ticking(part, x):
    part.plain = part.plain + 1
    return x * part.plain


def growing(part, x):
    part.a = torch.cat([part.a, x])
    return part.a.sum()


def remembered(part, x):
    part.log.append(x)
    return x * len(part.log)


def drawn_once(part, x):
    if part.unset is None:
        part.unset = torch.tensor(np.random.rand())
    return x * part.unset


@pytest.mark.halved
@pytest.mark.parametrize(
    ("fn", "name"),
    [
        (counted, "layers.0.steps"),
        (first_mean, "layers.0.unset"),
        (ticking, "layers.0.plain"),
        (previous, "layers.0.unset"),
        (growing, "layers.0.a"),
        (remembered, "layers.0.log"),
        (lambda part, x: x + part.rng.random(), "layers.0.rng"),
        (lambda part, x: x + np.random.rand(), "from numpy.random"),
        (drawn_once, "from numpy.random"),
        (lambda part, x: x + random.random(), "from random"),
    ],
)
def test_what_would_not_last_is_refused(fn, name):
    module, before = holder(fn), (random.getstate(), np.random.get_state()[2])
    with pytest.raises(NotImplementedError, match=f'{name}.*backend="jaxlinker"'):
        compile(module, (randn(2),), audit=False)
    part = module.layers[0]
    assert (part.steps, part.unset, part.log, part.a.tolist()) == (0, None, [], [0, 0])
    assert (random.getstate(), np.random.get_state()[2]) == before


@slow
def test_a_count_that_nothing_reads_is_named_and_stays():
    calls, log = 0, []

    def fn(x):
        nonlocal calls
        calls += 1
        log.append(x.sum())
        return -x

    with pytest.warns(UserWarning, match="fills in .*calls.*log"):
        f = compile(fn, (torch.ones(1),))
    assert (f(torch.ones(1)), calls, log) == (-1, 0, [])


@slow
def test_a_first_pass_that_is_unlike_the_later_ones_is_refused():
    def fn(part, x):
        is_first, part.fresh = part.fresh, False
        return x * is_first

    with pytest.raises(RuntimeError, match="in a second call"):
        compile(holder(fn), (randn(2),))(randn(2))


@slow
def test_numpys_draws_after_a_seed_are_eagers_and_so_is_its_generator():
    def fn(x):
        np.random.seed(3)
        return x + np.random.rand()

    x = randn(2)
    f = compile(fn, (x,))
    assert_same([f(x), np.random.rand()], [fn(x), np.random.rand()])


def test_a_container_that_the_module_fills_must_be_returned():
    def step(x, memory):
        memory["h"] = memory["h"] + x
        return memory["h"]

    with pytest.raises(NotImplementedError, match="into a dict that it is given"):
        compile(step, (x := randn(2), {"h": randn(2)}))
    agree(lambda x, memory: (step(x, memory), memory), x, {"h": randn(2)})


@slow
def test_a_number_that_is_only_overwritten_is_named():
    def fn(part, x):
        part.called_at = time.perf_counter()
        return -x

    with pytest.warns(UserWarning, match="fills in layers.0.called_at"):
        agree(holder(fn), randn(2))


@pytest.mark.filterwarnings("ignore:The module fills in")
def test_a_hook_that_closes_over_the_module_hands_it_a_value():
    class Features(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.found = nn.Linear(2, 2), {}
            self.layer.register_forward_hook(lambda *args: self.found.update(inner=args[2]))

        def forward(self, x):
            return self.layer(x) + self.found["inner"]

    module = Features()
    f = agree(module, randn(2, 2))
    assert_same(f(x := randn(3, 2)), module(x))
