"""A backward pass that export leaves out makes derivatives raise."""

import jax
import pytest
import torch
from torch import nn

from tests.torch_.agree import Fn, agree, agree_with_gradients


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x

    @staticmethod
    def backward(context, gradient):
        return -gradient if gradient.sum() > 0 else gradient


reverse = Reverse.apply


def hooked(layer, x):
    y = layer(x)
    y.register_hook(torch.neg)
    return y


def with_hook(register):
    layer = nn.Linear(2, 2)
    register(layer)(lambda *_: None)
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lambda x: 2 * reverse(x), "Reverse.backward, which cannot be traced"),
        (lambda: Fn(hooked, nn.Linear(2, 2)), "Tensor.register_hook"),
        (lambda: with_hook(lambda m: m.register_full_backward_hook), "hook on the module"),
        (lambda: with_hook(lambda m: m.bias.register_hook), "hook on bias"),
    ],
)
def test_values_agree_and_derivatives_raise(make, message):
    f = agree(make(), torch.ones(2))
    x = torch.ones((1, 2) if "bias" in message else 2)  # A new export copies the parameters.
    with pytest.raises(NotImplementedError, match=message):
        jax.grad(lambda x: f.jax_fn(x).sum())(x.numpy())


def test_a_function_under_no_grad_is_no_obstacle():
    agree_with_gradients(lambda x: x * torch.no_grad()(reverse)(x + 1), torch.ones(2))
