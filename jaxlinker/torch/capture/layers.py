"""PyTorch's own layers and losses that read a tensor's values in Python, which export refuses."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.modes import Args, Func, Kwargs, Mode

_READS = Tensor.__bool__, Tensor.__float__, Tensor.item
_MEAN, _SUM = 1, 2


class LayersMode(Mode):
    """Answers those reads, and puts into the graph what they were for."""

    def __init__(self) -> None:
        super().__init__()
        self._batches: Tensor | None = None  # The count that a batch norm has just asked for.

    @contextmanager
    def active(self) -> Iterator[None]:
        with self, upstream.replacing_forward(nn.AdaptiveLogSoftmaxWithLoss, _adaptive_softmax):
            yield

    def call(self, function: Func, args: Args, kwargs: Kwargs) -> object:
        if function in _READS and isinstance(args[0], Tensor):
            if (answer := self._read(args[0], _caller())) is not None:
                return answer
        elif function is F.gaussian_nll_loss or function is F.ctc_loss:
            with self:
                return upstream.undispatched(function)(*args, **kwargs)
        elif function is torch.ctc_loss:
            return _ctc_loss(*args, **kwargs)  # type: ignore[arg-type]
        elif function is F.batch_norm and self._batches is not None:
            batches, self._batches = self._batches, None
            return _cumulative_batch_norm(batches, *args, **kwargs)
        return function(*args, **kwargs)

    def _read(self, x: Tensor, code: CodeType) -> bool | float | None:
        if code is upstream.CAUSAL_HINT:  # The layers get the mask itself too.
            return False
        if code is F.gaussian_nll_loss.__code__:
            marks.valid(~x, "var has negative entry/entries")
            return False
        is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
        is_synchronized = code is nn.SyncBatchNorm.forward.__code__
        if code is nn.BatchNorm1d.forward.__code__ or (is_synchronized and is_alone):
            self._batches = x
            return 1.0
        return None


def _caller() -> CodeType:
    """Return the code that made the call which the modes are handling."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("jaxlinker."):
        frame = frame.f_back
    return frame.f_code


def _cumulative_batch_norm(batches: Tensor, x: Any, *rest: Any, **kwargs: Any) -> Tensor:
    """With a momentum of 1, copies of the running statistics become those of this batch."""
    latest: list[Any] = [None if old is None else old.clone() for old in rest[:2]]
    result = F.batch_norm(x, *latest, *rest[2:], **kwargs)
    for old, new in zip(rest, latest):
        if new is not None:
            old.copy_((old * ((batches - 1).to(old.dtype) / batches) + new / batches).detach())
    return result


def _adaptive_softmax(
    self: nn.AdaptiveLogSoftmaxWithLoss, input_: Tensor, target_: Tensor
) -> tuple[Tensor, Tensor]:
    """The layer picks the rows of each cluster by their targets. This computes all for all."""
    if target_.ndim > 1 or input_.shape[:-1] != target_.shape:
        raise RuntimeError(
            f"expected a row of the input for each target, got the shapes {tuple(input_.shape)} "
            f"and {tuple(target_.shape)}"
        )
    is_class = (target_ >= 0) & (target_ < self.n_classes)
    upstream.assert_in_graph(
        is_class.all(), f"Target values should be in [0, {self.n_classes - 1}]"
    )
    x = input_ if target_.ndim else input_[None]
    head, split = self.head(x).log_softmax(1), self.shortlist_size
    tails = [tail(x).log_softmax(1) + head[:, split + i, None] for i, tail in enumerate(self.tail)]
    chosen = target_.reshape(-1, 1).clamp(0, self.n_classes - 1)
    output = torch.cat([head[:, :split], *tails], 1).gather(1, chosen).reshape(target_.shape)
    return upstream.AdaptiveOutput(output, -output.mean())


def _lengths(given: Tensor | Sequence[int], name: str, x: Tensor) -> Tensor:
    lengths = given if isinstance(given, Tensor) else torch.tensor(given)
    if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype is torch.bool:
        raise (RuntimeError if lengths is given else TypeError)(f"{name} must be integral")
    if lengths.numel() != x.shape[1]:
        raise RuntimeError(f"{name} must be of size batch_size")
    return lengths.reshape(-1).to(x.device, torch.int64)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor:
    x = log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs
    if x.ndim != 3 or x.numel() == 0 or targets.ndim not in (1, 2):
        raise RuntimeError(
            "ctc_loss takes log_probs of 2 or 3 dimensions, not empty, and targets of 1 or 2, but "
            f"got the shapes {tuple(log_probs.shape)} and {tuple(targets.shape)}"
        )
    if x.is_floating_point() and x.itemsize < 4 and torch.is_autocast_enabled(x.device.type):
        x = x.float()
    if x.dtype not in (torch.float32, torch.float64):
        raise NotImplementedError(f"ctc_loss is not implemented for {x.dtype}")
    if not 0 <= blank < x.shape[2]:
        raise RuntimeError("blank must be in label range")
    if targets.ndim == 2 and targets.shape[0] != x.shape[1]:
        raise RuntimeError("padded targets must have a row for each sequence of the batch")
    steps = _lengths(input_lengths, "input_lengths", x)
    counts = _lengths(target_lengths, "target_lengths", x)
    labels = targets.to(x.device, torch.int64)
    losses = marks.ctc_losses(x, labels, steps, counts, blank, zero_infinity)
    if reduction == _MEAN:
        return (losses / counts.clamp(min=1)).mean()
    return losses.sum() if reduction == _SUM or log_probs.ndim == 2 else losses
