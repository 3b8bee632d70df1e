"""The CPU layouts against eager PyTorch, which has none of them."""

import torch
import torch.nn.functional as F
from torch import nn, randn

from tests.torch_.agree import Fn, agree_with_gradients, assert_same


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


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.weight = nn.Linear(512, 1024), nn.Parameter(randn(1024, 3) / 30)

    def forward(self, x):
        return torch.addmm(x[0, 0, :3], self.wide(x).flatten(0, 1), self.weight)


def test_swapped_factors_and_weights_that_are_stored_transposed():
    torch.manual_seed(0)
    module, x = Products(), randn(2, 8, 512)
    f = agree_with_gradients(module, x)
    x[1, 2, 3] = torch.nan
    assert_same(f(x), module(x))
