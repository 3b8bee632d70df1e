"""The grouped products of mixtures of experts: PyTorch's, and those of Hugging Face."""

from typing import Any

import torch

from jaxlinker import ops
from jaxlinker.ops import Tensor
from jaxlinker.ops.nn import GroupedLinear, Linear
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.translate.translations.dense import allows_tf32, require_one_dtype
from jaxlinker.torch.translate.types import ndim

aten = torch.ops.aten


def _by_matrices(x: Tensor, stack: Tensor, ends: Tensor, node: Any, back: bool = False) -> Tensor:
    """Multiply runs of rows by the matrices of a stack, or if `back` by their transposes.

    A stack that is a transposed view is read as it is stored: XLA would copy it, unchosen experts
    and all.
    """
    source = next(x for x in node.args if x.meta["val"].ndim == 3)
    stride = source.meta["val"].stride(1)
    is_view = isinstance(stride, int) and stride == 1
    stored = ops.transpose(stack, [0, 2, 1]) if is_view else stack
    return GroupedLinear(is_view != back, allows_tf32(node))(x, stored, ends)


@translates(aten._grouped_mm)
def grouped_mm(a: Tensor, b: Tensor, ends: Any, bias: Any, out_dtype: Any, *, node: Any) -> Tensor:
    require_one_dtype(a, b)
    if bias is not None:
        raise RuntimeError("PyTorch's grouped product takes no bias")
    if ndim(a) == ndim(b) == 3:
        return Linear(tf32=allows_tf32(node))(a, b)
    if ndim(a) == ndim(b):
        return GroupedLinear(tf32=allows_tf32(node))(a.T, b, ends)
    if ndim(b) == 3:
        return _by_matrices(a, b, ends, node)
    return _by_matrices(b.T, a, ends, node, back=True).T


@translates("transformers.grouped_mm_fallback.default")
def fallback(x: Tensor, stack: Tensor, ends: Tensor, *, node: Any) -> Tensor:
    return grouped_mm(x, stack, ends, None, None, node=node)


@translates("transformers.grouped_mm_fallback_backward.default")
def fallback_backward(x: Tensor, stack: Tensor, ends: Tensor, dy: Tensor, *, node: Any) -> Any:
    of_stack = GroupedLinear(tf32=allows_tf32(node))(x, dy, ends)
    return [_by_matrices(dy, stack, ends, node, back=True), of_stack]
