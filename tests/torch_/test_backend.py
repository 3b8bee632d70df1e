"""``torch.compile(backend="jaxlinker")``, found through the entry point."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.torch_.agree import Fn, assert_same, score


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
