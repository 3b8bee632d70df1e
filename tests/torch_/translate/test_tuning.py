"""The CPU layouts against eager PyTorch, which has none of them."""

import jax
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from jaxlinker.torch import compile
from tests.torch_.agree import Fn, agree, agree_with_gradients, assert_same


def test_channels_stay_last_through_broadcasts_joins_and_pools():
    def fn(conv, norm, x, row):
        y = conv(x)
        gated = torch.where(y > row, y, x[:1, :1] * row)
        joined = torch.cat([F.relu(norm(y)), gated], 1)
        return F.avg_pool2d(joined, 2).tanh(), torch.cat([y, y], -1), y + row.expand(2, 1, 1, 1, 5)

    torch.manual_seed(0)
    module = Fn(fn, nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3))
    x, row = randn(2, 2, 4, 5), randn(5)
    f = agree_with_gradients(module, x, row)
    x[0, 0, 0, 0] = torch.nan
    assert_same(f(x, row), module(x, row))


def padded_and_permuted(depthwise, x):
    y = depthwise(F.pad(depthwise(x), (0, 1, 2, -1), value=0.5))
    pixels = y.permute(0, 2, 3, 1).tanh().permute(0, -1, 1, 2)
    return F.pad(pixels + y, (1, 0, 0, 2, 1, 3)), F.pad(y, (2, 1))


def test_channels_stay_last_through_padding_and_after_a_layer_on_pixels():
    torch.manual_seed(0)
    module = Fn(padded_and_permuted, nn.Conv2d(4, 4, 3, padding=1, groups=4))
    agree_with_gradients(module, randn(2, 4, 6, 7))


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.weight = nn.Linear(512, 1024), nn.Parameter(randn(1024, 3) / 30)

    def forward(self, x):
        return torch.addmm(x[0, 0, :3], self.wide(x).flatten(0, 1), self.weight)


@pytest.mark.parametrize("rows", [(1, 1), (1, 3), (2, 8), (3, 7)], ids=str)
def test_swapped_factors_and_weights_that_are_stored_transposed(rows):
    torch.manual_seed(0)
    module, x = Products(), randn(*rows, 512)
    f = agree_with_gradients(module, x)
    x[-1, -1, 3] = torch.nan
    assert_same(f(x), module(x))


def test_the_padding_of_swapped_factors_makes_no_nan_of_an_infinite_weight():
    torch.manual_seed(0)
    module, x = nn.Linear(512, 1024), randn(3, 512)
    module.weight.data[5, 7] = torch.inf
    assert_same(compile(module, (x,))(x), module(x))


@pytest.mark.parametrize("batch", [1, 4])
def test_attention_at_a_size_where_it_becomes_one_kernel(batch):
    torch.manual_seed(0)
    query, key, value = randn(3, batch, 4, 128, 32)
    mask = torch.rand(batch, 1, 128, 128) < 0.5
    mask[0, 0, 0], mask[0, 0, 1] = False, torch.arange(128) == 9  # No key, and exactly one.
    module = Fn(F.scaled_dot_product_attention)
    f = agree_with_gradients(module, query, key, value, mask)
    query[0, 1, 2, 3], value[0, 2, 9, 1] = torch.nan, torch.nan
    assert_same(f(query, key, value, mask), module(query, key, value, mask))

    lowest = torch.zeros(mask.shape).masked_fill(~mask, torch.finfo(torch.float32).min)
    lowest[0, 0, 4, 5] = torch.nan
    assert_same(f(query, key, value, lowest), module(query, key, value, lowest))


def test_a_large_scale_does_not_overflow_the_queries():
    torch.manual_seed(0)
    query, key, value = randn(3, 1, 2, 4, 8)
    agree(Fn(F.scaled_dot_product_attention), query * 1e37, key.sign() * 1e-37, value, scale=100.0)


def test_a_safe_softmax_of_lines_with_infinities_and_nan():
    torch.manual_seed(0)
    x = randn(256, 512)
    x[0], x[1, 1:], x[2, 7], x[3, 7] = -torch.inf, -torch.inf, torch.nan, torch.inf
    x[4], x[4, 5] = -torch.inf, torch.nan
    module = Fn(lambda x: torch.ops.aten._safe_softmax(x, -1))
    assert_same(compile(module, (x,))(x), module(x))


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 3, "stride": 2, "padding": 1},
        {"kernel_size": (2, 3), "stride": (3, 2), "dilation": (2, 1), "ceil_mode": True},
        {"kernel_size": 2, "padding": 1, "ceil_mode": True},
    ],
)
def test_small_windows_of_a_large_image_are_unrolled(options):
    torch.manual_seed(0)
    module, x = nn.MaxPool2d(**options, return_indices=True), randn(2, 3, 12, 11).round()
    f = agree_with_gradients(module, x)
    x[0, 0, 2, 2:4], x[1, 1] = torch.nan, -torch.inf
    assert_same(f(x), module(x))


def test_a_change_to_one_of_many_weights_is_seen():
    torch.manual_seed(0)
    module, x = nn.Sequential(*(nn.Linear(2, 2) for _ in range(10))), randn(3, 2)
    f = agree(module, x)
    module[9].bias.data += 1
    f.state = {"9.bias": module[9].bias}
    assert_same(f(x), module(x))


@pytest.mark.parametrize("taps, groups", [(3, 4), (1, 1)], ids=["depthwise", "pointwise"])
def test_the_gaps_of_a_stride_make_no_nan_of_an_infinite_weight(taps, groups):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(4, 4, taps, 2, groups=groups), randn(2, 4, 8, 8, requires_grad=True)
    layer.weight.data[0, 0, 0, 0] = torch.inf
    f = compile(layer, (x,))
    gradient = jax.jit(jax.grad(lambda state, x: f.apply(state, x)[0].sum(), 1))
    with jax.numpy_rank_promotion("raise"):  # Kernels are traced late, under the caller's settings.
        found = gradient(f.state, x.detach().numpy())
    assert_same(found, *torch.autograd.grad(layer(x).sum(), x))


def test_a_transposed_convolution_with_an_empty_result():
    def fn(x, weight):
        return F.conv_transpose2d(x, weight, None, (7, 3), (0, 1), (2, 1))

    agree_with_gradients(fn, randn(2, 1, 5, 1), randn(1, 1, 9, 1))


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a tuning for the CPU")
@pytest.mark.parametrize("fn", [torch.tanh, torch.atan, lambda x: x.atan2(torch.ones(()))])
def test_wide_registers_are_used_where_they_give_the_right_answer(fn, monkeypatch):
    options, jit = [], jax.jit
    monkeypatch.setattr(jax, "jit", lambda f, **given: options.append(given) or jit(f, **given))
    agree(fn, randn(1000))
    last = [given["compiler_options"] for given in options if "compiler_options" in given][-1]
    is_sound = fn is torch.tanh or jax.__version_info__ >= (0, 12)
    assert ("xla_cpu_prefer_vector_width" in last) == is_sound
