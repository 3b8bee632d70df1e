"""The first call of each program is compared with eager PyTorch."""

import copy
import itertools
import pickle
import random

import jax
import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

import jaxlinker as jl
from jaxlinker.torch import compile
from jaxlinker.torch.translate.registry import TRANSLATIONS
from tests.torch_.agree import Fn, agree, assert_same

aten, slow = torch.ops.aten, pytest.mark.slow
SCALE = 2.0


@pytest.fixture
def wrong_tanh(monkeypatch):
    monkeypatch.setitem(TRANSLATIONS, aten.tanh.default, TRANSLATIONS[aten.sin.default])


def test_a_wrong_translation_is_refused_every_time_unless_the_audit_is_off(wrong_tanh):
    x = randn(3)
    f = compile(nn.Tanh(), (x,))
    for argument in (x, torch.zeros(3)):
        with pytest.raises(jl.AuditError, match=r'result 0 is .* eager\'s .*backend="jaxlinker"'):
            f(argument)
    assert_same(compile(nn.Tanh(), (x,), audit=False)(x), x.sin())


def test_an_exported_program_is_audited(wrong_tanh):
    with pytest.raises(jl.AuditError):
        compile(torch.export.export(nn.Tanh(), (randn(3),)))(randn(3))


def test_a_first_call_under_the_callers_transformations_is_audited_on_the_example(wrong_tanh):
    f = compile(nn.Tanh(), (randn(3),))
    with pytest.raises(jl.AuditError):
        jax.jit(jax.grad(lambda x: f.jax_fn(x).sum()))(np.zeros(3, "float32"))


def smooth(norm, x):
    norm.running_mean.copy_(x.tanh())
    return F.dropout(x)


def test_a_wrong_new_state_is_refused_beside_random_results_and_is_not_stored(wrong_tanh):
    f = compile(Fn(smooth, nn.BatchNorm1d(3)), (randn(3),))
    with pytest.raises(jl.AuditError, match="the new 'layers.0.running_mean' is"):
        f(randn(3))
    assert not f.state["layers.0.running_mean"].any()


def test_a_range_that_differs_gives_way_to_exact_programs():
    def fn(x):
        return x * (2 if isinstance(x.shape[0], torch.SymInt) else 1)

    f = agree(fn, randn(3))
    with pytest.warns(jl.AuditWarning, match="exported for each size"):
        assert_same(f(x := randn(4)), x)
    assert_same(f(x := randn(5)), x)


@slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: x + torch.compiler.is_exporting(),
        lambda: lambda x: x + np.random.default_rng().random(),
        lambda: lambda x, count=itertools.count(): x + next(count),  # noqa: B008
        lambda: lambda x: x + (0 if torch.compiler.is_exporting() else 0 * random.random()),
        lambda: lambda x: (x * 2, torch.compiler.is_exporting() or x.add_(1))[0],
        lambda: lambda x: x.double() if torch.compiler.is_exporting() else x,
    ],
)
def test_what_export_loses_is_refused(make):
    f, before = compile(make(), (randn(3),)), random.getstate()
    with pytest.raises(jl.AuditError):
        f(randn(3))
    assert random.getstate() == before


@slow
def test_code_that_asks_whether_gradients_are_on_is_audited_for_each_answer():
    f = agree(lambda x: x + torch.is_grad_enabled(), x := randn(2))
    with torch.no_grad(), pytest.raises(jl.AuditError):
        f(x)
    assert_same(f(x), x + 1)


@slow
def test_a_write_that_only_eager_makes_is_found_and_does_not_reach_the_state():
    def fn(layer, x):
        if not torch.compiler.is_exporting():
            layer.bias.data.add_(1)
        return x + 1

    layer = nn.Linear(2, 2)
    f, before = compile(Fn(fn, layer), (randn(2),)), layer.bias.detach().clone()
    with pytest.raises(jl.AuditError, match="the new 'layers.0.bias'"):
        f(randn(2))
    assert_same([f.state["layers.0.bias"], layer.bias], [before, before])


def test_the_audit_leaves_no_trace():
    module, x = nn.Sequential(nn.BatchNorm1d(2), nn.Dropout()), randn(4, 2)
    twin, f, before = copy.deepcopy(module), compile(module, (x,)), torch.get_rng_state()
    f.seed(1)
    pure = jax.jit(f.apply)(f.state, x.numpy())[0]
    np.testing.assert_allclose(f(x), pure, atol=1e-5)
    assert torch.equal(torch.get_rng_state(), before)
    assert_same(module.state_dict(), twin.state_dict())
    twin(x)
    assert_same({name: f.state[name] for name in twin.state_dict()}, dict(twin.state_dict()))


@slow
def test_eager_gets_the_state_also_where_a_closure_reads_a_weight():
    layer, x = nn.Linear(2, 2), randn(2)
    f = compile(Fn(lambda inner, x: inner(x) + layer.bias, layer), (x,))
    f.state = {"layers.0.weight": torch.zeros(2, 2), "layers.0.bias": torch.ones(2)}
    assert f(x).tolist() == [2, 2]


@slow
def test_an_error_that_only_eager_raises_is_raised():
    x = randn(2, 3)
    f = compile(lambda x: x.view(6), (x,))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        f(x.T.contiguous().T)


def nearly_singular(x):
    return torch.linalg.inv(x[:, :3] @ x[:, :3].T + 1e-5 * torch.eye(len(x)))


@slow
@pytest.mark.parametrize(
    "fn",
    [
        nearly_singular,
        lambda x: (1e4 + x).var(1) - (1e4 + x).square().mean(1) + (1e4 + x).mean(1).square(),
        lambda x: (x.softmax(1).sum(1) > 1, (x.softmax(1).sum(1) * 3).floor()),
        lambda x: x.round().topk(5),
        lambda x: x.round().sort(0, True),
        lambda x: x.tanh().exp().double(),
        lambda x: torch.linalg.svd(x),
        lambda x: (x.bfloat16() @ x.bfloat16().T).softmax(1) @ x.bfloat16(),
        lambda x: torch.cdist(50 + 0.01 * x, 50 + 0.01 * x),
        lambda x: (torch.empty(3), x.new_empty_strided((9,), (2,)), x[torch.rand(32) > 0.5]),
    ],
)
def test_rounding_ties_and_draws_raise_no_alarm(fn):
    x = randn(32, 32)
    f = compile(fn, (x,))
    f(x)
    assert [[*program.audits.values()] for program in f._programs.values()] == [[None]]


@slow
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.tanh()[(x > 0).long().argsort()],
        lambda x: x.tanh() + x.round().median(),
        lambda x: x.tanh().double(),
        lambda x: x.tanh() + torch.distributions.Categorical(x.view(16, 3).softmax(1)).entropy()[0],
    ],
)
def test_ties_and_rounding_that_do_not_show_hide_no_wrong_translation(fn, wrong_tanh):
    with pytest.raises(jl.AuditError):
        compile(fn, (x := randn(48),))(x)


def test_slices_of_a_large_tensor_are_audited():
    rows = torch.arange(3e6).reshape(-1, 6)
    for x in (rows[-3:], rows[200_000:200_003, ::2], rows[-1].expand(2, 6), rows[len(rows) :]):
        agree(torch.neg, x)


@slow
def test_an_operator_that_draws_in_pytorch_gives_eagers_draws():
    @torch.library.custom_op("audited::noisy", mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + torch.randn_like(x)

    noisy.register_fake(torch.empty_like)
    with pytest.warns(jl.FallbackWarning):
        f = compile(lambda x: noisy(x), (x := randn(2),))
        torch.manual_seed(1)
        found = f(x).block_until_ready()
    torch.manual_seed(1)
    assert_same(found, noisy(x))


def scaled(x):
    return x * SCALE


def test_a_pickle_is_audited_where_it_is_opened(monkeypatch):
    stored = pickle.dumps(agree(scaled, x := randn(2)))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    with pytest.warns(jl.AuditWarning):
        assert_same(pickle.loads(stored)(x), x * 3)


@slow
def test_a_branch_with_weights_is_audited_and_still_runs_in_eager():
    def fn(layer, x):
        return torch.cond(x.sum() > 0, lambda x: layer(x), lambda x: -x, (x,))

    agree(Fn(fn, nn.Linear(2, 2)), torch.ones(2))


def test_an_example_needs_no_values():
    assert compile(torch.neg, (torch.empty(1, device="meta"),))(torch.ones(1)) == -1


@pytest.mark.parametrize("by_class", [False, True])
def test_what_an_export_cannot_see_of_a_parameter_is_not_lost(by_class):
    class Scaled(nn.Parameter):
        scale = 5.0

    module = Fn(lambda layer, x: layer(x) * getattr(layer.weight, "scale", 1.0), nn.Linear(2, 2))
    if by_class:
        module.layers[0].weight = Scaled(torch.ones(2, 2))
    else:
        module.layers[0].weight.scale = 5.0
    with pytest.raises(jl.AuditError):
        agree(module, torch.ones(2))
