"""Layers against eager PyTorch and autograd. Each test compiles many variants as one program."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

import jaxlinker.torch
from jaxlinker.ops.control import Scan
from tests.torch_.agree import Fn, agree, agree_with_gradients, assert_same, recent


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def side_by_side(*layers):
    return Fn(lambda *args: [layer(args[-1]) for layer in args[:-1]], *layers)


def test_products():
    def fn(linear, x, b):
        return [
            linear(x),
            x @ b,
            x[0, 0] @ b,
            torch.addmm(b[0], x[0], b, beta=0.5, alpha=2),
            torch.addmm(b[0] * torch.nan, x[0], b, beta=0),
            torch.baddbmm(b[0], x, b.expand(2, 4, 5)),
            torch.addbmm(b[0], x, b.expand(2, 4, 5), alpha=3),
            torch.einsum("bij,jk->kb", x, b),
            x[0].softmax(0),
            x.log_softmax(-1),
        ]

    agree_with_gradients(Fn(fn, nn.Linear(4, 3)), randn(2, 3, 4), randn(4, 5))


@pytest.mark.parametrize("dtype", [torch.bfloat16, *slow(torch.float16, torch.float64)])
def test_layers_keep_their_dtype(dtype):
    layers = nn.Linear(6, 3), nn.Conv1d(4, 2, 3), nn.LayerNorm(6), nn.Softmax(1), nn.AvgPool1d(2)
    attention = Fn(lambda x: F.scaled_dot_product_attention(x, x, x))
    agree(side_by_side(*layers, attention).to(dtype), randn(2, 4, 6, dtype=dtype))


def test_attention():
    def fn(q, k, visible):
        attend = F.scaled_dot_product_attention
        return [
            attend(q, k, k, is_causal=True, enable_gqa=True),
            attend(q[:, :2], k, k, visible, scale=0.3),
            attend(q[0, 0], k[0, 0], k[0, 1], visible.float()),
        ]

    visible = torch.tensor([[1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]]).bool()
    agree_with_gradients(fn, randn(2, 4, 3, 8), randn(2, 2, 4, 8), visible)


def test_convolutions():
    layers = side_by_side(
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
        nn.Conv2d(4, 3, 1, stride=2, bias=False),
        nn.Conv2d(4, 4, 2, padding="same", padding_mode="circular", groups=4),
        nn.ConvTranspose2d(4, 6, 3, stride=2, padding=3, output_padding=1, groups=2, dilation=2),
        nn.Conv3d(2, 3, 2),
    )
    agree_with_gradients(layers, randn(2, 4, 7, 6))


def pools(x):
    return [
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool2d(x, (2, 3), 1, 1, (2, 1), return_indices=True),
        F.max_pool3d(x, 2, ceil_mode=True, return_indices=True),
        F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
        F.avg_pool3d(x, 2, divisor_override=3),
        F.adaptive_avg_pool2d(x, (3, 9)),
        F.adaptive_avg_pool3d(x, (2, 2, 3)),
    ]


def test_pooling_sends_the_gradient_to_the_first_of_equal_maxima():
    agree_with_gradients(pools, randn(2, 3, 7, 6).round())


@pytest.mark.slow
def test_pooling_with_nan_and_fractional_windows():
    x = randn(2, 3, 7, 6)
    x[0, 0, 1, 1:3], x[1, 1] = torch.nan, -torch.inf

    def fn(x, draws):
        return pools(x), torch.ops.aten.fractional_max_pool2d(x, [2, 3], [4, 3], draws)

    agree(fn, x, torch.rand(2, 3, 2))


def test_norms_and_their_running_statistics():
    frozen = nn.BatchNorm1d(4).eval()
    nn.init.uniform_(frozen.running_var, 0.5, 2)
    nn.init.normal_(frozen.running_mean)
    instance = nn.InstanceNorm1d(4, affine=True, track_running_stats=True)
    layers = nn.LayerNorm([4, 6]), nn.GroupNorm(2, 4), nn.RMSNorm(6), nn.BatchNorm1d(4)
    module = side_by_side(*layers, instance, frozen)
    for parameter in module.parameters():
        nn.init.normal_(parameter)
    f = agree_with_gradients(module, randn(3, 4, 6) + 2)
    for name, buffer in module.named_buffers():
        assert f.state[name] == pytest.approx(buffer.numpy(), abs=1e-5), name


@pytest.mark.slow
def test_resizing():
    def fn(x):
        results = []
        for mode, how in itertools.product(
            ["nearest", "nearest-exact", "bilinear", "bicubic"],
            [{"size": (11, 3)}, {"scale_factor": (1.7, 0.6)}],
        ):
            results.append(F.interpolate(x, mode=mode, **how))
            if mode.startswith("bi"):
                results.append(F.interpolate(x, mode=mode, align_corners=True, **how))
                results.append(F.interpolate(x, mode=mode, antialias=True, **how))
        cube = F.interpolate(x[None], (3, 4, 9), mode="trilinear")
        return results, cube, F.interpolate(x[0], 5, mode="linear")

    agree_with_gradients(fn, randn(1, 2, 5, 7))


def test_resizing_by_factors_that_leave_a_length_as_it_is_or_double_it():
    def fn(x):
        modes = "nearest", "bilinear", "bicubic"
        return [F.interpolate(x, scale_factor=(1.1, 2.05), mode=mode) for mode in modes]

    agree(fn, randn(1, 2, 5, 7))


@pytest.mark.parametrize("mode", ["bilinear", *slow("nearest", "bicubic")])
def test_grid_sampling(mode):
    def fn(grid, x):
        options = [("zeros", False), ("border", True), ("reflection", False), ("reflection", True)]
        return [F.grid_sample(x, grid, mode, *option) for option in options]

    agree_with_gradients(fn, 1.5 * randn(2, 3, 4, 2), randn(2, 3, 5, 6))


@pytest.mark.slow
def test_padding_and_patches():
    def fn(x):
        padded = [F.pad(x, (2, 1, 0, 1), mode) for mode in ("reflect", "replicate", "circular")]
        patches = F.unfold(x, 2, stride=2)
        cropped = F.pad(x, (-1, 2, 1, -2), value=3.0)
        return padded, cropped, F.fold(patches, (4, 4), 2, stride=2), F.pixel_shuffle(x, 2)

    agree_with_gradients(fn, randn(1, 4, 4, 4))


@pytest.mark.slow
def test_embeddings():
    def fn(*args):
        *layers, factors, ids, offsets = args
        return (
            [layer(ids) for layer in layers[:2]],
            [layer(ids, offsets) for layer in layers[2:]],
            layers[2](ids, offsets, factors),
        )

    layers = [
        nn.Embedding(6, 3, padding_idx=2),
        nn.Embedding(6, 3, scale_grad_by_freq=True),
        nn.EmbeddingBag(6, 3, mode="sum"),
        nn.EmbeddingBag(6, 3, mode="mean", padding_idx=2),
        nn.EmbeddingBag(6, 3, mode="max"),
    ]
    ids, offsets = torch.tensor([1, 5, 2, 2, 5, 0]), torch.tensor([0, 2, 2, 5])
    agree_with_gradients(Fn(fn, *layers), randn(6), ids, offsets)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTM(3, 4),
        *slow(lambda: nn.LSTM(3, 5, 2, bidirectional=True, batch_first=True, proj_size=2)),
        lambda: nn.GRU(3, 4),
        *slow(lambda: nn.RNN(3, 4, nonlinearity="relu", bias=False)),
    ],
    ids=["lstm", "deep lstm", "gru", "rnn"],
)
def test_recurrent_layers_are_scans(make):
    module, x = make(), randn(2, 3, 3)
    f = agree_with_gradients(module, x)
    assert_same(f(x[:, :2]), module(x[:, :2]))
    steps = f._bind((x,), {}).stateful.linked.traced_program.steps
    assert any(isinstance(step.node.op, Scan) for step in steps)


@pytest.mark.slow
def test_dropout_inside_attention_and_between_recurrent_layers():
    def fn(gru, x):
        ones = torch.ones(4000, 1)
        return gru(x)[0], F.scaled_dot_product_attention(ones, ones[:1], ones[:1], dropout_p=0.25)

    x = randn(2, 1, 3)
    f = jaxlinker.torch.compile(Fn(fn, nn.GRU(3, 8, 2, dropout=0.5)), (x,))
    (first, kept), (second, _) = f(x), f(x)
    assert (first != second).any()
    assert float((kept == 0).mean()) == pytest.approx(0.25, abs=0.03)
    assert float(kept.max()) == pytest.approx(4 / 3)


@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("channels", [3, *slow(5)])
def test_resized_bytes_are_exactly_eagers(channels, antialias):
    def fn(x):
        sizes = {"size": (7, 9)}, {"size": (31, 26)}, {"scale_factor": (1.01, 0.37)}
        options = itertools.product(["bilinear", "bicubic"], sizes, [False, True])
        return [
            F.interpolate(x, mode=mode, antialias=antialias, align_corners=corners, **size)
            for mode, size, corners in options
        ]

    x = torch.randint(256, (2, channels, 20, 26), dtype=torch.uint8)
    x[1] = 255 * (x[1] > 127)  # The cubic kernel overshoots at edges.
    agree(fn, x)


def test_the_backward_operator_of_weight_norm():
    def fn(gradient, v):
        results = []
        for dim, others in [(0, (1, 2)), (2, (0, 1))]:
            norms = v.square().sum(others, keepdim=True).sqrt()
            backward = torch.ops.aten._weight_norm_interface_backward
            results.append(backward(gradient, v, norms.cos(), norms, dim))
        return results

    agree(fn, randn(3, 4, 5), randn(3, 4, 5))


@recent
def test_a_check_of_all_elements():
    def fn(x):
        torch._check_tensor_all(x > 0)
        return x.log(), torch.ops.aten._is_any_true(x > 1)

    f = agree(fn, torch.tensor([1.0, 2.0]))
    with pytest.raises(RuntimeError):
        f(torch.tensor([1.0, -2.0]))


@pytest.mark.parametrize("rank", [1, 3])
def test_unpooling_gives_each_overlapping_window_its_gradient(rank):
    pool, unpool = (getattr(F, f"max_{name}{rank}d") for name in ("pool", "unpool"))
    agree_with_gradients(
        lambda x: unpool(*pool(x, 3, 1, return_indices=True), 3, 1), randn(2, 2, *[5] * rank)
    )


def test_unpooling_writes_into_no_other_channel():
    x, places = randn(2, 1, 1), torch.tensor([[[3]], [[0]]])
    f = agree(lambda x, places: F.max_unpool2d(x, places, 2), x, places)
    with pytest.raises(RuntimeError):
        f(x, places + 1)


def test_the_gradient_of_sampling_a_large_volume():
    module = Fn(lambda held, grid: F.grid_sample(held[0], grid, align_corners=False))
    module.layers.append(nn.ParameterList([randn(4, 11, 4, 4, 4)]))
    agree_with_gradients(module, randn(4, 23, 22, 21, 3).tanh())
