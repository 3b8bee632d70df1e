"""The losses whose decompositions in PyTorch lack a check or a gradient of eager's."""

from jaxlinker import ops
from jaxlinker.ops import Tensor
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.effects import assert_that
from jaxlinker.torch.translate.operands import torch_fn, wide
from jaxlinker.torch.translate.registry import Integer, aten, translates

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()


@translates(aten.binary_cross_entropy)
def binary_cross_entropy(
    p: Tensor, target: Tensor, weight: Tensor | None, reduction: int
) -> Tensor:
    for name, x in (("input", p), ("target", target)):
        assert_that((x >= 0) & (x <= 1), f"all elements of {name} should be between 0 and 1")
    losses = torch_fn("binary_cross_entropy", wide(p), wide(target))
    return _reduced(losses if weight is None else losses * wide(weight), reduction)


@translates(aten.nll_loss_forward, aten.nll_loss2d_forward)
def nll_loss(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Integer
) -> list[Tensor]:
    rank = types.ndim(x)
    target = target.reshape(()) if rank == 1 else target
    target = target.astype("int64")
    counted = target != ignored
    chosen = ops.where(counted, target, 0)
    class_axis = min(rank - 1, 1)
    n_classes = types.size(x, class_axis)
    assert_that((chosen >= 0) & (chosen < n_classes), "a target is out of bounds", IndexError)
    # An index for each other axis, shaped to broadcast against the targets.
    grid = [
        ops.arange(types.size(x, dim)).reshape(-1, *[1] * (rank - 1 - max(dim, 1)))
        for dim in range(rank)
        if dim != class_axis
    ]
    dtype = types.widened(types.dtype(x))
    picked = types.cast(x[(*grid[:1], chosen, *grid[1:])], dtype)
    weights = ops.where(counted, 1.0 if weight is None else wide(weight)[chosen], 0.0).astype(dtype)
    losses, total = ops.where(counted, -picked * weights, 0), weights.sum()
    if reduction == _NONE:
        return [losses, total if rank == 1 else ops.zeros(())]
    return [losses.sum() / total if reduction == _MEAN else losses.sum(), total]
