"""Draws after a seed inside the forward pass are eager's own."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import jaxlinker as jl
from jaxlinker.torch import compile
from tests.torch_.agree import Fn, agree, agree_with_gradients, assert_same

slow = pytest.mark.slow


def test_draws_that_read_no_values_are_constants():
    def fn(x):
        torch.manual_seed(11)
        own = torch.Generator().manual_seed(3)
        return [
            x @ randn(3, 2),
            torch.rand_like(x),
            x[torch.randperm(2, generator=own)],
            torch.empty(3).uniform_(generator=own),
            nn.init.normal_(torch.empty(2)),
        ]

    x, before = randn(2, 3), torch.get_rng_state()
    f = compile(fn, (x,))
    assert torch.equal(before, torch.get_rng_state()) and not f.state
    assert_same(f(x), fn(x))


def noisy(x):
    torch.manual_seed(5)
    return F.dropout(x), torch.multinomial(x.exp(), 2), randn(2), torch.bernoulli(x.sigmoid())


def test_draws_that_read_values_are_left_to_pytorch():
    with pytest.warns(jl.FallbackWarning, match="after a seed inside forward"):
        f = agree_with_gradients(noisy, randn(4, 5))
        f, x = pickle.loads(pickle.dumps(f)), randn(4, 5)
    assert_same(f(x), noisy(x))


@slow
def test_only_draws_under_the_seed_repeat():
    def fn(x):
        with torch.random.fork_rng():
            torch.manual_seed(1)
            fixed = torch.rand_like(x)
        return fixed, torch.rand_like(x)

    x = randn(8)
    f = compile(fn, (x,))
    first, second = f(x), f(x)
    assert_same([first[0], second[0]], [fn(x)[0]] * 2)
    assert (first[1] != second[1]).all()


@slow
def test_a_generator_of_the_module_draws_afresh_unless_it_is_seeded_in_the_call():
    def fn(holder, x, seed):
        if seed is not None:
            holder.generator.manual_seed(seed)
        return x + randn(4, generator=holder.generator)

    holder, x = nn.Identity(), randn(4)
    holder.generator = torch.Generator().manual_seed(2)
    f = agree(Fn(fn, holder), x, 7)
    assert (f(x, None) != f(x, None)).all()


@slow
def test_distributions_and_a_seed_from_data():
    def sample(x):
        torch.manual_seed(3)
        return torch.distributions.Normal(x, 2.0, validate_args=False).rsample(), torch.normal(x, 1)

    with pytest.warns(jl.FallbackWarning):
        agree(sample, randn(3))

    def from_data(x):
        torch.manual_seed(x.argmax())
        return randn(2)

    with pytest.raises(Exception, match='backend="jaxlinker"'):
        compile(from_data, (randn(3),))


@slow
def test_a_seed_under_the_backend_repeats_the_draws():
    compiled, x = torch.compile(noisy, backend="jaxlinker"), randn(4, 5)
    assert_same(compiled(x), compiled(x))


def test_a_draw_from_a_restored_state_is_refused():
    def twice(x):
        with torch.random.fork_rng():
            first = F.dropout(x)
        return first - F.dropout(x)

    with pytest.raises(NotImplementedError, match="restored random state"):
        compile(twice, (randn(3),))


def test_a_layer_that_is_made_under_a_seed():
    def fn(x):
        torch.manual_seed(0)
        return nn.Linear(3, 2)(x)

    agree(fn, randn(3))


def test_a_distribution_validates_in_each_call(monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)
    f = agree(lambda x: torch.distributions.Gamma(x, 2.0).log_prob(3 - x), torch.ones(2))
    with pytest.raises(ValueError, match="parameter concentration of distribution Gamma"):
        f(-torch.ones(2))
    with pytest.raises(ValueError, match="the value of"):
        f(4 * torch.ones(2))
