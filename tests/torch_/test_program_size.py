"""A module's program has as many operations for a long batch or sequence as for a shorter one."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jaxlinker.torch
from tests.program_size import assert_size_does_not_grow
from tests.torch_.agree import Fn


def depthwise(x):
    """One kernel for each row."""
    return F.conv1d(x[None], x[:, None, :2], groups=len(x))


# Each takes a matrix of n rows and four columns.
CASES = {
    "depthwise": lambda: Fn(depthwise),
    "groups": lambda: Fn(lambda x: F.conv1d(x[None], x.view(-1, 2, 4), groups=len(x) // 2)),
    "long_kernel": lambda: Fn(lambda x: F.conv1d(x.T, x.T[:, None, : len(x) // 2], groups=4)),
    "long_pool": lambda: Fn(lambda x: F.max_pool1d(x.T, len(x) // 2, 1)),
    "adaptive_pool": lambda: Fn(lambda x: F.adaptive_avg_pool1d(x.T, len(x) // 2 - 1)),
    "resize": lambda: Fn(
        lambda x: F.interpolate(x[None, None], (3, 3), mode="bilinear", antialias=True)
    ),
    "unfold": lambda: Fn(lambda x: x.unfold(0, len(x) // 2, 1)),
    "patches": lambda: Fn(lambda x: F.unfold(x[None, None], (len(x) // 2, 2))),
    "fold": lambda: Fn(lambda x: F.fold(x, (len(x) + 3, 1), (len(x), 1))),
    "lstm": lambda: Fn(lambda lstm, x: lstm(x)[0], nn.LSTM(4, 3)),
    "attention": lambda: Fn(lambda x: F.scaled_dot_product_attention(*[x.view(-1, 2, 2)] * 3)),
    "running": lambda: Fn(lambda x: x.logcumsumexp(0) + x.cummax(0)[0] + x.cumprod(0)),
    "distances": lambda: Fn(lambda x: torch.cdist(x, x, p=1)),
    "inverse": lambda: Fn(lambda x: torch.linalg.inv(x.view(-1, 2, 2))),
    "repeat": lambda: Fn(lambda x: x.repeat(1, len(x)).roll(3, 0)),
}


@pytest.mark.halved
@pytest.mark.parametrize("name", CASES)
def test_size_does_not_grow(name):
    def call(n):
        x = torch.rand(n, 4)
        jaxlinker.torch.compile(CASES[name](), (x,))(x)

    assert_size_does_not_grow(call)
