"""The losses whose decompositions miss a check or a gradient."""

from typing import Any

import torch

from jaxlinker import ops
from jaxlinker.ops import Tensor
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import assert_that
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.translate.translations.operands import kernel, wide

aten = torch.ops.aten
_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@translates(aten.binary_cross_entropy)
def binary_cross_entropy(p: Tensor, target: Tensor, weight: Any, reduction: int) -> Tensor:
    for name, x in (("input", p), ("target", target)):
        assert_that((x >= 0) & (x <= 1), f"all elements of {name} should be between 0 and 1")
    losses = kernel("binary_cross_entropy", wide(p), wide(target))
    return _reduced(losses if weight is None else losses * wide(weight), reduction)


@translates(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: Any) -> list[Tensor]:
    rank = types.ndim(x)
    target = target.reshape(()) if rank == 1 else target
    target = target.astype("int64")
    counted = target != ignored
    chosen = ops.where(counted, target, 0)
    classes = types.size(x, min(rank - 1, 1))
    assert_that((chosen >= 0) & (chosen < classes), "a target is out of bounds", IndexError)
    grid = [
        ops.arange(types.size(x, dim)).reshape(-1, *[1] * (rank - 1 - max(dim, 1)))
        for dim in range(rank)
        if dim != min(rank - 1, 1)
    ]
    picked = types.cast(x[(*grid[:1], chosen, *grid[1:])], types.widened(types.dtype(x)))
    weights = ops.where(counted, 1.0 if weight is None else wide(weight)[chosen], 0.0)
    weights = weights.astype(types.widened(types.dtype(x)))
    losses, total = ops.where(counted, -picked * weights, 0), weights.sum()
    if reduction == _NONE:
        return [losses, total if rank == 1 else ops.zeros(())]
    return [losses.sum() / total if reduction == _MEAN else losses.sum(), total]
