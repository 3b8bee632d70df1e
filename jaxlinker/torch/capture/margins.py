"""``multilabel_margin_loss``, which PyTorch's tracing replaces by a wrong decomposition.

That counts each entry from the first -1 of a row of targets on as one more label 0.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from jaxlinker.torch import upstream
from jaxlinker.torch.capture.graphs import Edits

_MEAN, _SUM = 1, 2


def multilabel_margin_loss(input: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    x, labels = torch.atleast_2d(input), torch.atleast_2d(target)
    if x.ndim > 2 or x.shape != labels.shape or not x.shape[1] or labels.dtype is not torch.int64:
        raise RuntimeError(
            "expected a non-empty vector or matrix and int64 targets of its shape, got the shape "
            f"{tuple(input.shape)} and {target.dtype} of shape {tuple(target.shape)}"
        )
    width = x.shape[1]
    upstream.assert_in_graph(((labels >= -1) & (labels < width)).all(), "a target is out of range")
    is_listed = (labels < 0).cumsum(1) == 0
    counts = torch.zeros_like(x).scatter_add(1, labels.clamp(0, width - 1), is_listed.to(x.dtype))
    # The axes are the row, a label of it, and a class that is none of its labels.
    is_pair = (counts[:, :, None] > 0) & (counts[:, None] == 0)
    margins = torch.where(is_pair, 1 - x[:, :, None] + x[:, None], 0)
    losses = (torch.where(margins > 0, margins, 0) * counts[:, :, None]).sum((1, 2)) / width
    if reduction == _MEAN:
        return losses.mean()
    return losses.sum() if reduction == _SUM or input.ndim < 2 else losses


def replace_margin_losses(edits: Edits) -> None:
    """Make a graph of Dynamo call the function above. Its decompositions would come too late."""
    for module in edits.modules:
        for node in module.graph.nodes:
            if node.target in upstream.MULTILABEL_MARGIN_LOSSES:
                edits.changing(node).target = multilabel_margin_loss
            elif node.target is F.multilabel_margin_loss:
                edits.changing(node).target = _by_name


def _by_name(input: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
    return multilabel_margin_loss(input, target, upstream.reduction_number(*args, **kwargs))
