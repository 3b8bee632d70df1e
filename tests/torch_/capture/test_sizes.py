"""One export, and a few padded programs, for many sizes."""

import pickle

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import jaxlinker.torch
from tests.torch_.agree import Fn, assert_same, recent

LENGTHS = [9, 14, 11, 20, 12, 2, 1, 17, 16, 3]


def rows(n):
    return torch.randn(2, 4, n, generator=torch.Generator().manual_seed(n))


def follow(module, lengths=LENGTHS, arguments=lambda n: (rows(n),), **options):
    f = jaxlinker.torch.compile(module, arguments(lengths[0]), **options)
    for n in lengths:
        with torch.no_grad():
            assert_same(f(*arguments(n)), module(*arguments(n)), 1e-4)
    return f


def attend(x):
    x = x.transpose(1, 2)[:, None]
    return F.scaled_dot_product_attention(x, x, x, is_causal=True)


@recent
@pytest.mark.parametrize(
    "make",
    [
        lambda: attend,
        lambda: lambda x: (x.softmax(-1), x.flip(2).cumsum(2), x.std()),
        lambda: nn.Sequential(
            nn.Conv1d(4, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool1d(1)
        ),
        lambda: lambda x: (F.max_pool1d(x, 3, 2, 1), F.avg_pool1d(x, 2, 1, 1, False, False)),
        lambda: lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1)),
        lambda: lambda x: (F.adaptive_max_pool1d(x, 1), F.adaptive_avg_pool1d(x, 3)),
        lambda: lambda x: torch.cat([x, x], 2).flatten(1) + torch.arange(x.shape[2] * 8),
    ],
)
@pytest.mark.halved
def test_new_sizes_need_no_export_and_few_programs(make, exports):
    f = follow(make(), [9, 14, 11, 20, 12, 17, 16, 5, 31, 27])
    assert len(exports) == 2
    assert "padded program" in str(f.explain(rows(27)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * 2 if x.shape[2] > 11 else x + 1,
        lambda x: x[..., ::2] if x.shape[2] % 2 else x.unflatten(2, (-1, 2)),
        lambda x: x[..., 1:].squeeze(),
        lambda x: x[..., :12] / x.shape[2] ** 0.5,
        lambda x: sum(x.unbind(2)),
        lambda x: F.max_pool1d(F.pad(x, (4, 4)), 9).squeeze(2),
        lambda x: x * (x.shape[2] if isinstance(x.shape[2], int) else 1),
        lambda x: x * (f"{x.shape[2]}" in ("11", "16")),
        lambda x: (x, x.shape[2]),
        lambda x: F.adaptive_avg_pool1d(x, 4),
        lambda x: (F.max_pool1d(x, 3, 2, 1, 1, True), F.avg_pool1d(x, 3, 2, 1, True)),
        lambda x: F.interpolate(x, scale_factor=1.5, mode="linear"),
        lambda x: F.pad(x, (0, -x.shape[2] % 4)),
        lambda x: x[x > 1.5].squeeze(),
        lambda x: x.as_strided((2, 2), (x.shape[2], 1)),
    ],
)
@pytest.mark.halved
def test_what_the_code_asks_of_a_size_holds_for_each(fn):
    follow(fn)


def test_an_integer_argument_is_a_size_too(exports):
    follow(lambda x, n: x[..., :n].sum(2) * n, [3, 5, 4, 7, 8, 6], lambda n: (rows(9), n))
    assert len(exports) == 3


def test_a_test_of_an_integers_type_or_text_goes_eagers_way():
    def choose(x, n):
        return x * (isinstance(n, int) and n > 5) + (n > 8 and str(n) == "9")

    follow(choose, [2, 3, 7, 10, 9], lambda n: (rows(3), n))


def test_the_backend_squeezes_a_derived_length_of_one():
    compiled = torch.compile(lambda x: x[..., ::3].squeeze(2), backend="jaxlinker")
    for n in (8, 9, 3, 7):
        assert_same(compiled(rows(n)), rows(n)[..., ::3].squeeze(2))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x * ((x.shape[2] > 10) is True),
        lambda x: x * (type(x.shape[2]) is int),
        lambda x: x * isinstance(x.shape[2] / 2, float) + ((x.shape[2] / 2 <= 6) is False),
        lambda x: x * (f"{x.shape[2]:03d}" == "011") + (repr(x.shape[2]) == "14"),
    ],
)
@pytest.mark.halved
def test_a_size_passes_for_a_number_without_the_audit(fn):
    follow(fn, [9, 14, 11, 5], audit=False)


def test_distances_take_eagers_formula_on_each_side_of_25_rows():
    f = jaxlinker.torch.compile(torch.cdist, (rows(3).mT, rows(2).mT), audit=False)
    for x in (rows(30), rows(31), 50 + rows(6) / 100):
        assert_same(f(x.mT, x.mT[:, :2]), torch.cdist(x.mT, x.mT[:, :2]), 2e-3)


@pytest.mark.slow
def test_an_exported_programs_distances_take_eagers_formula():
    shapes = (({0: torch.export.Dim("n", max=25)}, None),)
    program = torch.export.export(
        Fn(torch.cdist), (torch.ones(20, 2), torch.ones(3, 2)), None, dynamic_shapes=shapes
    )
    f = jaxlinker.torch.compile(program)
    for x in (torch.rand(20, 2), *(50 + torch.rand(n, 2) / 100 for n in range(4, 9))):
        assert_same(f(x, x[:3] + 1e-2), torch.cdist(x, x[:3] + 1e-2), 1e-4)


def test_an_integer_that_the_code_tells_from_a_symbol_stays_exact():
    def last(x, n):
        return x[..., -n:] if type(n) is int else x[..., n]

    f = follow(last, [3, 5, 4], lambda n: (rows(9), n))
    assert "symbolic integer" in str(f.explain(rows(9), 4))


def test_a_size_that_the_module_needs_is_named_and_not_tried_for_ever(exports):
    f = follow(lambda x: sum(x.unbind(2)), [3, 4, 5, 6, 7])
    assert len(exports) == 5 + 2
    assert "needs the size of args[0]" in str(f.explain(rows(7)))


def test_errors_are_those_of_the_true_size():
    f = follow(
        lambda x, i: x[..., i], [9, 14, 11, 12, 13], lambda n: (rows(n), torch.tensor([n - 1]))
    )
    with pytest.raises(IndexError, match=r"index 10 .* size 10"):
        f(rows(10), torch.tensor([10]))
    g = follow(lambda x: x[..., 8], [9, 14, 11])
    with pytest.raises(IndexError):
        g(rows(8))


def test_padding_can_be_turned_off(exports):
    f = follow(torch.sin, [3, 4, 5, 6, 7], pad=False)
    assert len(exports) == 5 and "padded" not in str(f.explain(rows(7)))


def test_a_range_survives_a_pickle(exports):
    f = pickle.loads(pickle.dumps(follow(nn.Softmax(2), [3, 4])))
    assert_same(f(rows(9)), rows(9).softmax(2))
    assert len(exports) == 2


def test_gradients_and_checkpoints_at_a_later_size():
    module = Fn(
        lambda layer, x: checkpoint(layer, x, use_reentrant=False).sin(), nn.Conv1d(4, 2, 3)
    )
    f, x = follow(module, [5, 6]), rows(8).requires_grad_()
    gradient = jax.grad(lambda x: f.jax_fn(x).sum())
    module(x).sum().backward()
    np.testing.assert_allclose(gradient(x.detach().numpy()), x.grad, atol=1e-5)
    assert "remat" in str(jax.make_jaxpr(gradient)(x.detach().numpy()))


def test_the_backend_takes_symbolic_sizes_forward_and_backward():
    module = Fn(lambda layer, x: attend(layer(x.mT).mT).mean(), nn.Linear(4, 4))
    compiled, events = torch.compile(module, backend="jaxlinker"), []

    def listener(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        for n in [9, 14, 11, 20, 12, 17, 16, 19]:
            events.clear()
            found, expected = (
                [y := f(rows(n)), *torch.autograd.grad(y, [*module.parameters()])]
                for f in (compiled, module)
            )
            assert_same(found, expected, 1e-4)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert not [name for name in events if "backend_compile" in name]
