"""The losses that PyTorch does not decompose, or not with eager's checks and gradients."""

from jaxlinker import ops
from jaxlinker.ops import Tensor
from jaxlinker.ops.nn import CtcLoss
from jaxlinker.torch.capture import marks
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


@translates(marks.ctc_losses)
def ctc_losses(
    x: Tensor, targets: Tensor, steps: Tensor, counts: Tensor, blank: int, zero_infinity: bool
) -> Tensor:
    assert_that((steps >= 0) & (counts >= 0), "input_lengths and target_lengths must be at least 0")
    assert_that(steps <= types.size(x, 0), "input_lengths must be at most len(log_probs)")
    width = types.size(targets, -1)
    is_valid = (targets >= 0) & (targets < types.size(x, 2))
    if types.ndim(targets) == 1:
        assert_that(counts.sum() == width, "target_lengths must add up to len(targets)")
    else:
        assert_that(counts <= width, "target_lengths must be at most the width of targets")
        is_valid = is_valid | (ops.arange(width) >= counts[:, None])
    assert_that(is_valid, "a label in targets is not among the classes of log_probs")
    return CtcLoss(blank, zero_infinity)(x, targets, steps, counts)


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
