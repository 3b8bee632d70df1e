"""PyTorch's own layers that read values in Python or call a fused kernel, on both routes."""

import copy

import jax
import pytest
import torch
from torch import nn, randn
from torch.nn import functional as F

from jaxlinker.torch import compile
from jaxlinker.torch.backend import backend
from tests.torch_.agree import Fn, agree, agree_with_gradients, assert_same

slow = pytest.mark.slow
CAUSAL = nn.Transformer.generate_square_subsequent_mask(5)
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])


def through_backend(module, *args, **kwargs):
    """Return a call's results, and the text of the graphs that ran in JAX."""
    graphs = []

    def noting(graph, examples):
        graphs.append(graph.code)
        return backend(graph, examples, options={"fallback": False})

    torch.compiler.reset()
    return torch.compile(module, backend=noting)(*args, **kwargs), "".join(graphs)


def encoder_layer(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True, **options).eval()
    for weight in layer.parameters():
        nn.init.normal_(weight, std=0.4)
    return layer


def test_one_program_serves_a_causal_mask_and_any_other(exports):
    module = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 16, batch_first=True), 1).eval()
    target, memory = randn(2, 5, 8), randn(2, 3, 8)
    f = agree(module, target, memory, CAUSAL)
    for mask in (CAUSAL.T.contiguous(), randn(5, 5)):
        assert_same(f(target, memory, mask), module(target, memory, mask))
    assert len(exports) == 1


@slow
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "masks",
    [
        {"src_mask": CAUSAL.T, "tgt_mask": CAUSAL, "memory_mask": CAUSAL / 2},
        {"src_mask": CAUSAL.isinf(), "tgt_mask": CAUSAL.isinf(), "src_key_padding_mask": PADDING},
        {"src_mask": CAUSAL.isinf().repeat(4, 1, 1), "memory_key_padding_mask": PADDING},
        {"tgt_mask": CAUSAL, "tgt_is_causal": True, "tgt_key_padding_mask": PADDING * -1e9},
    ],
)
def test_a_transformer_with_masks(masks, training):
    module = nn.Transformer(8, 2, 1, 1, 16, 0.0, batch_first=True).train(training)
    args = randn(2, 5, 8), randn(2, 5, 8)
    agree(module, *args, **masks)
    masks = {"src_is_causal": False, "tgt_is_causal": False} | masks  # Or Dynamo breaks the graph.
    with torch.set_grad_enabled(training):
        found, graphs = through_backend(module, *args, **masks)
        assert_same(found, module(*args, **masks))
    assert "multihead_attn" in graphs and "linear2" in graphs


@pytest.mark.parametrize(
    ("options", "masks"),
    [
        ({"norm_first": True, "activation": "gelu"}, {"src_key_padding_mask": PADDING}),
        pytest.param({}, {}, marks=slow),
        pytest.param({}, {"src_mask": CAUSAL, "src_key_padding_mask": PADDING * -1.0}, marks=slow),
        pytest.param({}, {"src_key_padding_mask": PADDING | PADDING[:, 4:]}, marks=slow),
    ],
)
def test_the_fused_encoder_layer(options, masks):
    module, x = encoder_layer(**options), randn(2, 5, 8)
    with torch.no_grad():
        found, graphs = through_backend(module, x, **masks)
        assert_same(found, module(x, **masks))
    assert "_transformer_encoder_layer_fwd" in graphs


@slow
@pytest.mark.parametrize("average", [False, True])
@pytest.mark.parametrize(
    ("mask", "kind"),
    [(None, None), (CAUSAL.isinf(), 0), (PADDING, 1), (CAUSAL.isinf().repeat(2, 2, 1, 1), 2)],
)
def test_the_fused_attention(mask, kind, average):
    def attend(x, *weights):
        return torch._native_multi_head_attention(
            x, x, x, 8, 2, *weights, mask, True, average, kind
        )

    args = randn(2, 5, 8), *(x.detach() for x in encoder_layer().self_attn.parameters())
    assert_same(compile(attend, args, fallback=False)(*args), attend(*args))
    assert_same(through_backend(attend, *args)[0], attend(*args))


@slow
@pytest.mark.parametrize("need_weights", [False, True])
def test_attention_without_gradients_at_several_lengths(need_weights):
    module = Fn(lambda m, x: m(x, x, x, need_weights=need_weights), encoder_layer().self_attn)
    layer = encoder_layer()
    torch.compiler.reset()
    for eager in (module, layer):
        compiled = torch.compile(eager, backend="jaxlinker", options={"fallback": False})
        for x in (randn(2, 5, 8), randn(3, 4, 8), randn(4, 6, 8)):
            with torch.no_grad():
                assert_same(compiled(x), eager(x))


@pytest.mark.parametrize("cls", [nn.BatchNorm1d, pytest.param(nn.SyncBatchNorm, marks=slow)])
def test_batch_norm_with_a_cumulative_average(cls):
    module = nn.Sequential(cls(3, momentum=None), nn.BatchNorm1d(3))
    f = compile(module, (randn(4, 3),))
    for scale in (1, 2, 5):
        x = scale * randn(4, 3)
        assert_same(f(x), module(x))
    assert_same(f.state, {name: module.state_dict()[name] for name in f.state})


@slow
def test_a_cumulative_average_with_gradients_and_through_the_backend():
    module = nn.BatchNorm2d(3, momentum=None)
    agree_with_gradients(copy.deepcopy(module), randn(2, 3, 2, 2))
    twin = copy.deepcopy(module)
    for x in randn(3, 2, 3, 2, 2):
        found = through_backend(twin, x)[0]
        assert_same([found, twin.state_dict()], [module(x), module.state_dict()])


@slow
def test_gaussian_nll_loss():
    x, y, variance = randn(4, 3), randn(4, 3), torch.tensor([0.0, 1, 2, 3])
    f = agree_with_gradients(lambda v, x, y: F.gaussian_nll_loss(x, y, v, eps=0.5), variance, x, y)
    with pytest.raises(ValueError, match="var has negative"):
        f(variance - 1, x, y)
    agree(nn.GaussianNLLLoss(full=True, reduction="none"), x, y, 2.0)


@slow
def test_bilinear_through_the_backend():
    module, args = nn.Bilinear(2, 3, 4), [randn(5, n, requires_grad=True) for n in (2, 3)]
    results = [through_backend(module, *args)[0], module(*args)]
    wanted = [*args, *module.parameters()]
    assert_same(*([y, torch.autograd.grad(y.cos().sum(), wanted)] for y in results))


@slow
def test_weights_of_samples_in_a_bag_through_the_backend():
    module = nn.EmbeddingBag(4, 3, mode="sum", padding_idx=1, include_last_offset=True)
    weights = randn(5, requires_grad=True)
    args = torch.tensor([0, 1, 3, 3, 2]), torch.tensor([0, 2, 2, 5]), weights
    results = [through_backend(module, *args)[0], module(*args)]
    assert_same(*(torch.autograd.grad(y.cos().sum(), weights) for y in results))


@slow
def test_adaptive_softmax():
    module, x = nn.AdaptiveLogSoftmaxWithLoss(8, 6, [2, 4], 2.0), randn(4, 8)
    targets = torch.tensor([0, 3, 5, 1])
    f = agree_with_gradients(module, x, targets)
    assert_same(f(x[0], targets[2]), module(x[0], targets[2]))
    with pytest.raises(RuntimeError, match=r"Target values should be in \[0, 5\]"):
        f(x, targets + 1)
    with pytest.raises(RuntimeError, match="a row of the input for each target"):
        f(x, targets[1:])


LABELS = torch.tensor([[3, 0, -1, 1], [1, -1, 0, 0], [2, 2, 1, 3], [-1, 0, 0, 0]])


@pytest.mark.parametrize("reduction", ["mean", pytest.param("none", marks=slow)])
def test_multilabel_margin_loss_ends_at_the_first_negative_label(reduction):
    module, x = nn.MultiLabelMarginLoss(reduction=reduction), randn(4, 4)
    f = agree_with_gradients(module, x, LABELS)
    assert_same(f(x[0], LABELS[0]), module(x[0], LABELS[0]))
    with pytest.raises(RuntimeError, match="out of range"):
        f(x, LABELS + 1)


@slow
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_multilabel_margin_loss_through_the_backend(reduction):
    module, x = nn.MultiLabelMarginLoss(reduction=reduction), randn(4, 4, requires_grad=True)
    results = [through_backend(module, x, LABELS)[0], module(x, LABELS)]
    assert_same(*([y, torch.autograd.grad(y.cos().sum(), x)] for y in results))


TARGETS = torch.tensor([[1, 1, 2], [3, 2, -7], [9, 9, 9], [2, 2, 2]])
STEPS, COUNTS = torch.tensor([6, 4, 2, 6]), torch.tensor([3, 2, 0, 3])
JOINED = torch.tensor([1, 1, 2, 3, 2, 2, 2, 2], dtype=torch.int32)
TOO_FEW = torch.tensor([6, 0, 0, 4])


def log_probs():
    return randn(6, 4, 5).log_softmax(2)


@pytest.mark.parametrize(
    ("rest", "options"),
    [
        ((TARGETS, TOO_FEW, COUNTS), {"zero_infinity": True}),
        pytest.param((TARGETS - 1, STEPS, COUNTS), {"blank": 4, "reduction": "sum"}, marks=slow),
        pytest.param((JOINED, (6, 4, 2, 6), (3, 2, 0, 3)), {"reduction": "none"}, marks=slow),
        pytest.param((TARGETS[:, :0], STEPS, 0 * COUNTS), {}, marks=slow),
    ],
)
def test_ctc_loss(rest, options):
    agree_with_gradients(nn.CTCLoss(**options), log_probs(), *rest)


@slow
def test_ctc_loss_of_one_sequence_of_other_sizes_and_without_an_alignment():
    module, x = nn.CTCLoss(reduction="none"), log_probs().double()
    agree(module, x[:, 0], TARGETS[0], STEPS[0], COUNTS[0])
    f = agree(module, x, JOINED, TOO_FEW, COUNTS)
    for n in (4, 3, 2):
        args = x[: n + 2, :n], JOINED[: COUNTS[:n].sum()], STEPS[:n].clamp(max=n + 2), COUNTS[:n]
        assert_same(f(*args), module(*args))
    with jax.enable_x64(True):
        found = jax.grad(lambda x: f.jax_fn(x, JOINED, TOO_FEW, COUNTS).sum())(x.numpy())
    module(x.requires_grad_(), JOINED, TOO_FEW, COUNTS).sum().backward()
    assert_same(found, x.grad)


@slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_lengths": STEPS + 1}, "at most len"),
        ({"input_lengths": -STEPS}, "at least 0"),
        ({"input_lengths": STEPS[:3]}, "size batch_size"),
        ({"input_lengths": STEPS.float()}, "integral"),
        ({"target_lengths": COUNTS + 1}, "at most the width"),
        ({"targets": JOINED[1:]}, "add up"),
        ({"targets": TARGETS[1:]}, "a row for each"),
        ({"blank": 5}, "label range"),
        ({"log_probs": torch.zeros(6)}, "2 or 3 dimensions"),
        ({"log_probs": torch.zeros(6, 4, 5).half()}, "not implemented"),
    ],
)
def test_ctc_loss_refuses_what_eager_does(change, message):
    lengths = {"input_lengths": STEPS, "target_lengths": COUNTS}
    kwargs = {"log_probs": log_probs(), "targets": TARGETS} | lengths | change
    with pytest.raises(RuntimeError) as eager:
        F.ctc_loss(**kwargs)
    with pytest.raises(eager.type, match=message):
        compile(F.ctc_loss, (), kwargs, audit=False)(**kwargs)


@slow
def test_ctc_loss_refuses_a_label_that_is_no_class():
    args = log_probs(), TARGETS + 2, STEPS, COUNTS
    with pytest.raises(RuntimeError, match="not among the classes"):
        compile(F.ctc_loss, args, audit=False)(*args)


@slow
@pytest.mark.parametrize("lengths", [(STEPS, COUNTS), ((6, 4, 2, 6), (3, 2, 0, 3))])
def test_ctc_loss_through_the_backend(lengths):
    def loss(x):
        return F.ctc_loss(x.log_softmax(2), TARGETS, *lengths)

    x = randn(6, 4, 5, requires_grad=True)
    results = [through_backend(loss, x)[0], loss(x)]
    assert_same(*([y, torch.autograd.grad(y, x)] for y in results))
