"""``.data``, and other writes that autograd does not see."""

import copy

import jax
import pytest
import torch
from torch import nn, randn

from jaxlinker.torch import compile
from tests.torch_.agree import Fn, agree, agree_with_gradients, assert_same

slow = pytest.mark.slow


def test_data_of_an_activation_changes_its_value_and_not_its_gradient():
    def fn(layer, x):
        assigned, written, indexed, hidden, augmented = (layer(x) * n for n in (1, 2, 3, 4, 5))
        before = assigned + 1
        assigned.data = assigned.sign()
        written.data.clamp_(-0.5, 0.5)
        indexed.data[0] = 7
        augmented.data *= 2
        with torch.no_grad():
            hidden.round_()
        scaled = layer(x) / layer.weight.data.abs().max()
        return before, assigned, assigned * x, written * x, indexed, hidden * x, augmented, scaled

    agree_with_gradients(Fn(fn, nn.Linear(3, 3)), randn(2, 3))


@slow
def test_an_assignment_leaves_earlier_views_alone_and_may_change_the_type():
    def fn(x):
        y, z = x * 2, x.detach() * 3
        view = y[0]
        y.data = y.data + 1
        z.data = z[0].half()
        return view + 0, y, z.float()

    agree_with_gradients(fn, randn(2, 3))


@slow
def test_a_write_after_an_assignment_reaches_the_assigned_tensor():
    def fn(x):
        y, z = x * 2, x * 3
        y.data = z
        z.data.add_(1)
        seen = y + 0
        y.data[0] = 9
        return seen, y, z

    agree_with_gradients(fn, randn(3))


def max_norm(layer, x):
    layer.weight.data = torch.renorm(layer.weight.data, 2, 0, 0.25)
    return layer(x)


def decay(layer, x):
    layer.weight.data.mul_(0.5)
    layer.bias.data[0] += 1
    return layer(x)


def statistics(norm, x):
    norm.running_mean.data = 0.9 * norm.running_mean.data + 0.1 * x.mean(0)
    return (x - norm.running_mean) * norm.weight


def tied():
    module = nn.Sequential(nn.Embedding(9, 3, max_norm=0.7), nn.Linear(3, 9))
    module[1].weight = module[0].weight
    return Fn(lambda inner, x: inner(x.argmax(1)) * x.sum(), module)


LASTING = [
    lambda: Fn(max_norm, nn.Linear(3, 2)),
    pytest.param(lambda: Fn(decay, nn.Linear(3, 2)), marks=slow),
    pytest.param(lambda: Fn(statistics, nn.BatchNorm1d(3)), marks=slow),
    tied,
]


def tensors(module):
    return dict([*module.named_parameters(), *module.named_buffers()])


@pytest.mark.parametrize("make", LASTING)
def test_a_changed_weight_lasts_and_keeps_its_gradient(make):
    module, x = make(), randn(4, 3)
    f = agree_with_gradients(module, x)
    assert_same(f(x), module(x))
    assert_same(f.state, tensors(module))


@pytest.mark.parametrize("make", LASTING)
def test_a_changed_weight_under_the_backend(make):
    torch.compiler.reset()
    module, x = make(), randn(4, 3)
    twin = copy.deepcopy(module)
    compiled = torch.compile(twin, backend="jaxlinker")
    for _ in range(2):
        found, expected = compiled(x), module(x)
        (found.cos().sum() + expected.cos().sum()).backward()
        assert_same([found, tensors(twin)], [expected, tensors(module)])
        assert_same(*([p.grad for p in m.parameters()] for m in (twin, module)))


def after_use(layer, x):
    y = layer(x)
    layer.weight.data.mul_(0.5)
    return y


def rounded(layer, x):
    y = layer(x).relu_()
    y.data.round_()
    return y


def assigned_after_use(layer, x):
    y = x * layer.bias
    layer.bias.data = layer.bias.data + 1
    return y


@pytest.mark.parametrize(
    "fn", [after_use, *(pytest.param(fn, marks=slow) for fn in (rounded, assigned_after_use))]
)
def test_a_gradient_that_would_read_a_changed_tensor_is_refused(fn):
    x = randn(2, 3)
    f = agree(Fn(fn, nn.Linear(3, 3)), x)
    with pytest.raises(NotImplementedError, match="after autograd has saved it"):
        jax.grad(lambda x: f.jax_fn(x).sum())(x.numpy())


@slow
def test_a_codebook_that_no_gradient_reads_may_change():
    def quantise(book, x):
        codes = book((x @ book.weight.T).argmax(1))
        book.weight.data.mul_(0.5)
        return x + (codes - x).detach(), codes

    agree_with_gradients(Fn(quantise, nn.Embedding(4, 3)), randn(2, 3))


def test_a_weight_cannot_change_its_shape():
    def grow(layer, x):
        layer.bias.data = x
        return x

    with pytest.raises(NotImplementedError, match="changes the shape or dtype"):
        compile(Fn(grow, nn.Linear(2, 2)), (randn(3),))
