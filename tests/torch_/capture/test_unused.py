"""A call whose result is unused raises what it does in eager PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from jaxlinker.torch import compile
from tests.torch_.agree import assert_same


def wasteful(x, read, written, label, divisor):
    x[read].sum()
    x.clone()[written] = 0
    F.cross_entropy(x, label)
    label // divisor
    return x.sin()


@pytest.mark.parametrize(
    "way", ["export", pytest.param("inference", marks=pytest.mark.slow), "training"]
)
def test_bad_values_raise(way):
    x = torch.randn(1, 3, requires_grad=way == "training")
    good = [torch.tensor([n]) for n in (0, 0, 0, 1)]
    if way == "export":
        f = compile(wasteful, (x, *good))
    else:
        f = torch.compile(wasteful, backend="jaxlinker")
    assert_same(f(x, *good), x.sin())
    for position, value in enumerate([5, 5, 5, 0]):
        bad = [*good[:position], torch.tensor([value]), *good[position + 1 :]]
        with pytest.raises(Exception) as expected:
            wasteful(x, *bad)
        with pytest.raises(expected.type):
            f(x, *bad)
