"""``torch.compile(backend="jaxlinker")``, found through the entry point."""

import copy
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import jaxlinker.torch
from jaxlinker.torch.run.tensors import to_torch
from tests.torch_.agree import Fn, assert_same, recent, score


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def train_both_ways(module, *batches):
    twin = copy.deepcopy(module)
    compiled = torch.compile(twin, backend="jaxlinker")
    for batch in batches:
        results = []
        for run, owner in ((compiled, twin), (module, module)):
            x = batch.clone().requires_grad_()
            y = run(x)
            score(y, torch.cos).backward()
            results.append([y, x.grad, [p.grad for p in owner.parameters()], [*owner.buffers()]])
        assert_same(*results, 2e-4)


def test_forward_backward_and_statistics_as_the_batch_size_changes():
    module = nn.Sequential(
        nn.Conv2d(2, 4, 3, stride=2),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2, 1),
        nn.Flatten(),
        nn.Linear(16, 3),
    )
    train_both_ways(module, randn(2, 2, 7, 7), randn(3, 2, 7, 7))


@pytest.mark.slow
def test_the_backward_operators_of_other_layers():
    def fn(encoder, norm, bag, x):
        ids = torch.tensor([[1, 2], [2, 0]])
        return [
            encoder(x[0]),
            norm(x),
            bag(ids),
            F.avg_pool2d(x, 2, 1, 1),
            F.adaptive_avg_pool2d(x, 3),
            F.adaptive_max_pool2d(x, 3),
            F.interpolate(x, (3, 7), mode="bicubic"),
            F.interpolate(x, scale_factor=2),
            F.grid_sample(x, x[..., :2], align_corners=True),
            F.pad(x, (1, 2, 2, 0), "replicate"),
            x.masked_scatter(x > 0, x * 2),
        ]

    encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0)
    train_both_ways(Fn(fn, encoder, nn.GroupNorm(1, 2), nn.EmbeddingBag(3, 2)), randn(1, 2, 5, 4))


@pytest.mark.slow
def test_images_that_are_padded_and_permuted_as_their_size_changes():
    def fn(depthwise, x):
        y = depthwise(F.pad(depthwise(x), (0, x.shape[3] % 2, 2, -1), value=0.5))
        pixels = y.permute(0, 2, 3, 1).tanh().permute(0, 3, 1, 2)
        return pixels, F.pad(pixels.sin() + y, (1, 0, 0, 2, 1, 3)).exp()

    module = Fn(fn, nn.Conv2d(4, 4, 3, padding=1, groups=4))
    train_both_ways(module, randn(2, 4, 6, 7), randn(2, 4, 6, 9))


def test_mutation_layouts_and_graph_breaks():
    def fn(x, i):
        x[i] = 0
        y = x.t() + 1
        torch._dynamo.graph_break()
        return y.t().view(-1), y, x.clone()

    x, i = randn(3, 2), torch.tensor([2])
    ours, theirs = x.clone(), x.clone()
    compiled = torch.compile(fn, backend="jaxlinker")
    found, expected = compiled(ours, i), fn(theirs, i)
    assert_same((found, ours), (expected, theirs))
    assert found[1].stride() == expected[1].stride()
    found[2].add_(1)
    assert_same(ours, theirs)
    with pytest.raises(IndexError, match="index 3"):
        compiled(ours, i + 1)


def test_draws_follow_pytorchs_seed():
    compiled = torch.compile(lambda x: F.dropout(x), backend="jaxlinker")
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(compiled(torch.ones(64)).tolist())
    assert draws[0] == draws[1] != draws[2]


@recent
def test_checked_linear_algebra():
    def fn(a):
        normal = torch.distributions.MultivariateNormal(a[0], a @ a.T, validate_args=False)
        return torch.linalg.inv(a), torch.linalg.solve(a, a[0]), normal.log_prob(a[1])

    a = torch.tensor([[4.0, 1.0], [2.0, 3.0]])
    train_both_ways(Fn(fn), a)
    with pytest.raises(torch.linalg.LinAlgError):
        torch.compile(fn, backend="jaxlinker")(0 * a)


def test_a_checkpointed_dropout_has_one_mask_in_both_passes_and_does_not_keep_it():
    def block(x):
        return checkpoint(lambda x: F.dropout(x.exp()), x, use_reentrant=False)

    compiled, x, saved = torch.compile(block, backend="jaxlinker"), randn(64).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        y = compiled(x)
    y.sum().backward()
    assert_same(x.grad, y)
    assert 0 < y.count_nonzero() < 64 and not torch.equal(y, compiled(x))
    assert sorted(x.numel() for x in saved) == [2, 64]


def test_a_result_on_a_gpu_reaches_a_pytorch_without_cuda():
    class OnGpu(np.ndarray):
        def devices(self):
            return [SimpleNamespace(platform="gpu")]

        def __dlpack__(self, **_):
            raise AssertionError("Torch not compiled with CUDA enabled")

    array = np.arange(3).astype(jnp.bfloat16).view(OnGpu)
    assert_same(to_torch(array, torch.device("cpu")), torch.arange(3).bfloat16())


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="not \\['fast'\\]"):
        torch.compile(torch.sin, backend="jaxlinker", options={"fast": True})(randn(1))


@recent
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells how memory is mapped")
@pytest.mark.parametrize("other", [None, "view", "c", "r+"])
def test_a_weight_from_a_file_is_aligned_unless_numpy_can_see_it(tmp_path, other):
    np.arange(17, dtype="float32").tofile(path := tmp_path / "weights")
    layer, x = torch.nn.Linear(4, 4), torch.ones(4)
    if other in ("c", "r+"):
        seen = np.memmap(path, "float32", other, offset=4, shape=(4, 4))
        layer.weight = nn.Parameter(torch.from_numpy(seen))
    else:
        storage = torch.UntypedStorage.from_file(str(path), nbytes=68)[4:]
        layer.weight = nn.Parameter(torch.empty(0).set_(storage, 0, (4, 4)))
        seen = layer.weight.detach().numpy() if other else None
    compiled = torch.compile(layer, backend="jaxlinker")
    for step in (1, 2):
        expected = step * torch.arange(1.0, 17).reshape(4, 4)
        torch.testing.assert_close(compiled(x), expected @ x + layer.bias)
        seen = layer.weight.detach().numpy() if seen is None else seen
        seen *= 2
    assert (layer.weight.data_ptr() % 64 == 0) == (other is None)


def test_a_large_weight_that_each_call_copies_is_reported():
    weight = nn.Parameter(torch.zeros(2**20 + 1)[1:])
    with pytest.warns(UserWarning, match="not aligned"):
        assert torch.compile(torch.sum, backend="jaxlinker")(weight) == 0


def test_tensors_can_be_resized_after_a_call():
    layer, x, y = nn.Linear(3, 3).bfloat16(), randn(2, 3).bfloat16(), randn(64)
    torch.compile(layer, backend="jaxlinker")(x).sum().backward()
    f, expected = jaxlinker.torch.compile(lambda y: y, (y,)), y.clone()
    found = [f(y), f.jax_fn(y)]
    for tensor in (x, y, layer.weight):
        tensor.detach().zero_().untyped_storage().resize_(0)
    assert_same(found, [expected] * 2)


def views(x):
    y, half = x * 2, x.shape[1] // 2
    of_arguments = x[:, half:], x[:, None].expand(x.shape[0], 3, x.shape[1]), x.t()[half]
    return *of_arguments, y[:, :half], y[1:, half:], *x.exp().t().split(half)[:2], (x + 1)[half:]


def views_after_a_write(x):
    x.mul_(2)
    return x[:, x.shape[1] // 2 :], x.diagonal()


@pytest.mark.parametrize("fn", [views, views_after_a_write])
@pytest.mark.parametrize("moves", [False, True])
def test_results_that_are_views_with_dynamic_sizes(fn, moves):
    compiled, outcomes = torch.compile(fn, backend="jaxlinker", dynamic=True), []
    for run in (compiled, fn):
        source = torch.linspace(0, 1, 63).reshape(7, 9).requires_grad_(moves)
        whole = source * 1
        results = run(whole[2:, 3:])
        gradient = torch.autograd.grad(score(results, torch.cos), source) if moves else None
        storages = [y.untyped_storage().data_ptr() for y in (whole, *results)]
        outcomes.append([results, whole, gradient, list(map(storages.index, storages))])
    assert_same(*outcomes)


def test_results_that_eager_keeps_apart_share_no_memory():
    def fn(x):
        y = x + 1
        return y, y.clone(), x + 1, x.clone(), x.t().contiguous(), torch.zeros(3, 2), x @ x[None].mT

    compiled, x = torch.compile(fn, backend="jaxlinker"), randn(3, 2, requires_grad=True)
    for _ in range(2):
        found = [y.add_(i) for i, y in enumerate(compiled(x))]
        assert_same(found, [y + i for i, y in enumerate(fn(x))])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="a tuning for the CPU")
def test_images_are_saved_with_their_channels_last_unless_the_caller_gets_them():
    def fn(first, second, x):
        shown = first(x).tanh()
        return shown, second(shown).tanh().sum()

    module = Fn(fn, nn.Conv2d(2, 3, 3), nn.Conv2d(3, 4, 3))
    x, saved = randn(2, 2, 7, 7, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        shown, total = torch.compile(module, backend="jaxlinker")(x)
    assert [y.shape for y in saved].count(shown.shape) == 1
    (hidden,) = (y for y in saved if y.shape == (2, 4, 3, 3))
    assert shown.is_contiguous() and hidden.is_contiguous(memory_format=torch.channels_last)
    assert_same(torch.autograd.grad(total, x), torch.autograd.grad(module(x)[1], x))


@pytest.fixture
def compilations():
    """A list that each of XLA's compilations adds to."""
    events = []

    def listener(name, *_, **__):
        if "backend_compile" in name:
            events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield events
    jax.monitoring.unregister_event_duration_listener(listener)


@torch.no_grad()
def test_a_symbolic_graph_is_compiled_once_for_independent_sizes(compilations):
    def fn(x, memory, n):
        return (x @ memory).softmax(1).sum(0) + torch.arange(n).sum()

    compiled = torch.compile(fn, backend="jaxlinker")
    for call, (rows, columns, n) in enumerate(
        [(5, 6, 7), (11, 13, 17), (19, 37, 23), (43, 29, 47)]
    ):
        compilations.clear()
        arguments = randn(rows, 3), randn(columns, 3).t(), n
        assert_same(compiled(*arguments), fn(*arguments))
        assert call < 2 or not compilations


@torch.no_grad()
def test_sizes_that_decide_the_shape_of_a_later_stage():
    def fn(x):
        return x.nonzero().float().cumsum(0) * x.shape[1]

    compiled = torch.compile(fn, backend="jaxlinker", dynamic=True, fullgraph=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        for shape in [(3, 5), (4, 9)]:
            x = randn(shape).relu()
            assert_same(compiled(x), fn(x))


@pytest.mark.slow
def test_generation_compiles_nothing_from_the_third_shape_on(compilations):
    hf = pytest.importorskip("transformers")
    widths = {"vocab_size": 99, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_heads": 2}
    config = hf.T5Config(num_layers=1, decoder_start_token_id=0, **widths)
    model = hf.T5ForConditionalGeneration(config).eval()
    compiled = copy.copy(model)
    compiled.forward = torch.compile(model.forward, backend="jaxlinker")
    settings = {"max_new_tokens": 5, "output_logits": True, "return_dict_in_generate": True}
    for call, shape in enumerate([(5, 12), (7, 19), (11, 23), (13, 41), (11, 37)]):
        compilations.clear()
        ids = torch.randint(3, 99, shape)
        found, expected = (f.generate(ids, **settings).logits for f in (compiled, model))
        assert_same(found, expected, 1e-4)
        assert call < 2 or not compilations
