"""Models of each family of layers, with their gradients, lower for CUDA."""

import jax
import pytest
import torch
from torch import nn

import jaxlinker.torch
from tests.cuda import as_on_a_gpu, assert_lowers
from tests.torch_.agree import Fn, score

MODELS = {
    "images": lambda: nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Upsample(5, mode="bilinear")
    ),
    "transformer": lambda: Fn(lambda f, x: f(x[0]), nn.TransformerEncoderLayer(8, 2, 16)),
    "recurrent": lambda: Fn(lambda f, x: f(x[0]), nn.LSTM(8, 3)),
    "qr": lambda: Fn(lambda x: torch.linalg.qr(x[0, 0, :5])),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model(name):
    x = torch.randn(2, 2, 8, 8)
    with as_on_a_gpu():
        f = jaxlinker.torch.compile(MODELS[name](), (x,))
        gradient = jax.grad(lambda x: score(f.jax_fn(x), jax.numpy.cos))
        assert_lowers(gradient, x.numpy(), full_precision=name == "qr")
