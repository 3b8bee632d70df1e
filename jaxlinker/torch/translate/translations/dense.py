"""Matrix products, also those of mixtures of experts; softmax, attention and normalisation."""

import math
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.gradients import stop_gradient
from jaxlinker.ops.nn import Attention, GroupedLinear, Linear, Normalize, Softmax
from jaxlinker.torch.translate.effects import fresh_key
from jaxlinker.torch.translate.fx import allows_tf32
from jaxlinker.torch.translate.operands import present, require_one_dtype, torch_fn, wide
from jaxlinker.torch.translate.registry import Integer, Numeric, Sizes, Types, aten, translates
from jaxlinker.torch.translate.types import axis, cast, dtype, ndim, size, sizes, widened


@translates(aten.mm.default, aten.bmm.default, aten.matmul.default, aten.mv, aten.dot)
def matmul(a: Tensor, b: Tensor, *, node: Node) -> Tensor:
    require_one_dtype(a, b)
    return Linear(tf32=allows_tf32(node))(a, b)


@translates(aten.mm.dtype, aten.bmm.dtype, aten._int_mm)
def wide_matmul(a: Tensor, b: Tensor, *_: str, out: TensorType) -> Tensor:
    return Linear()(cast(a, out.dtype), cast(b, out.dtype))


@translates(aten.linear.default)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, node: Node) -> Tensor:
    require_one_dtype(x, weight, bias)
    return Linear(True, allows_tf32(node))(x, weight, *present(bias))


@translates(aten.bilinear)
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None, *, node: Node) -> Tensor:
    require_one_dtype(x, y, weight, bias)
    outputs, left, right = sizes(weight)
    product = Linear(True, allows_tf32(node))(y, weight.reshape(outputs * left, right))
    result = (product.reshape(*sizes(y)[:-1], outputs, left) * x[..., None, :]).sum(-1)
    return result if bias is None else result + bias


def _is_constant(number: Numeric, value: int) -> bool:
    return not isinstance(number, Tensor) and number == value


def _scaled_sum(start: Tensor, product: Tensor, beta: Numeric, alpha: Numeric) -> Tensor:
    name = widened(dtype(start))
    total = cast(alpha, name) * product
    # With a beta of zero, NaN in the first term is ignored.
    return total if _is_constant(beta, 0) else total + cast(beta, name) * start


@translates(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def addmm(
    start: Tensor, a: Tensor, b: Tensor, *, beta: Numeric, alpha: Numeric, node: Node
) -> Tensor:
    require_one_dtype(start, a, b)
    product = Linear(tf32=allows_tf32(node))
    if _is_constant(beta, 1) and _is_constant(alpha, 1):
        return product(a, b, start)
    return _scaled_sum(start, product(a, b), beta, alpha)


@translates(aten.addbmm)
def addbmm(
    start: Tensor, a: Tensor, b: Tensor, *, beta: Numeric, alpha: Numeric, node: Node
) -> Tensor:
    require_one_dtype(start, a, b)
    depth = size(a, 0) * size(a, 2)
    left = ops.transpose(a, [1, 0, 2]).reshape(size(a, 1), depth)
    product = Linear(tf32=allows_tf32(node))(left, b.reshape(depth, size(b, 2)))
    return _scaled_sum(start, product, beta, alpha)


def _by_experts(x: Tensor, stack: Tensor, ends: Tensor, node: Node, flip: bool = False) -> Tensor:
    """Multiply each group of rows by its matrix in `stack`, or with `flip` by its transpose.

    If the stack is a transposed view, read it in its stored order. XLA would otherwise copy all
    of it, the experts that no row has chosen too.
    """
    source = next(x for x in node.all_input_nodes if x.meta["val"].ndim == 3)
    stride = source.meta["val"].stride(1)
    is_view = isinstance(stride, int) and stride == 1
    stored = ops.transpose(stack, [0, 2, 1]) if is_view else stack
    return GroupedLinear(is_view != flip, allows_tf32(node))(x, stored, ends)


@translates(aten._grouped_mm)
def grouped_mm(
    a: Tensor, b: Tensor, ends: Tensor, bias: object, dtype: object, *, node: Node
) -> Tensor:
    require_one_dtype(a, b)
    if bias is not None:
        raise RuntimeError("PyTorch's grouped product takes no bias")
    if ndim(a) == ndim(b) == 3:
        return Linear(tf32=allows_tf32(node))(a, b)
    if ndim(a) == ndim(b):
        return GroupedLinear(tf32=allows_tf32(node))(a.T, b, ends)
    if ndim(b) == 3:
        return _by_experts(a, b, ends, node)
    return _by_experts(b.T, a, ends, node, flip=True).T


@translates("transformers.grouped_mm_fallback.default")
def transformers_grouped_mm(x: Tensor, stack: Tensor, ends: Tensor, *, node: Node) -> Tensor:
    """What Hugging Face's models call where PyTorch's grouped product is not available."""
    return grouped_mm(x, stack, ends, None, None, node=node)


@translates("transformers.grouped_mm_fallback_backward.default")
def transformers_backward(
    x: Tensor, stack: Tensor, ends: Tensor, dy: Tensor, *, node: Node
) -> list[Tensor]:
    of_stack = GroupedLinear(tf32=allows_tf32(node))(x, dy, ends)
    return [_by_experts(dy, stack, ends, node, flip=True), of_stack]


@translates(aten._softmax)
def softmax(
    x: Tensor, dim: int, _: object, log: bool = False, safe: bool = False, *, out: TensorType
) -> Tensor:
    return Softmax(dim, log, safe)(cast(x, out.dtype))


translates(aten._log_softmax)(partial(softmax, log=True))
translates(aten._safe_softmax)(partial(softmax, safe=True))


@translates(aten.scaled_dot_product_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: float | Tensor | None,
    enable_gqa: bool,
    node: Node,
) -> Tensor:
    require_one_dtype(query, key, value)
    if isinstance(scale, Tensor):
        query, scale = query * cast(scale, dtype(query)), 1.0
    op = Attention(mask is not None, causal, scale, dropout, allows_tf32(node))
    return op(query, key, value, *present(mask, fresh_key() if dropout else None))


@translates(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: float | Tensor | None,
    node: Node,
) -> list[Tensor]:
    """The second result is the scores' logsumexp, where the decomposition returns the weights."""
    inputs = query, key, value, attn_mask
    result = attention(*inputs, dropout, causal, scale=scale, enable_gqa=True, node=node)
    heads = ops.arange(size(query, 1)) * size(key, 1) // size(query, 1)
    scores = wide(query) @ ops.transpose(wide(key)[:, heads], [0, 1, 3, 2])
    scores *= cast(size(query, 3) ** -0.5 if scale is None else scale, widened(dtype(query)))
    if causal:
        is_past = ops.arange(size(key, 2)) <= ops.arange(size(query, 2))[:, None]
        scores = ops.where(is_past, scores, -math.inf)
    totals = ops.logsumexp(scores if attn_mask is None else scores + wide(attn_mask), -1)
    return [result, stop_gradient(ops.where(totals == -math.inf, 0, totals))]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    """Scale and shift `x`, whose last `trailing` axes the weight and the bias lack."""
    key = (..., *[None] * trailing)
    x = x if weight is None else x * (weight[key] if trailing else weight)
    return x if bias is None else x + (bias[key] if trailing else bias)


@translates(aten.native_layer_norm)
def layer_norm(
    x: Tensor, shape: Sizes, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> list[Tensor]:
    standard, mean, variance = Normalize(tuple(range(-len(shape), 0)), epsilon)(x)
    return [_affine(standard, weight, bias), mean, torch_fn("rsqrt", variance + epsilon)]


@translates(aten._fused_rms_norm)
def rms_norm(x: Tensor, shape: Sizes, weight: Tensor | None, epsilon: float | None) -> list[Tensor]:
    if dtype(x).startswith("complex"):
        return NotImplemented
    epsilon = torch.finfo(getattr(torch, widened(dtype(x)))).eps if epsilon is None else epsilon
    standard, _, variance = Normalize(tuple(range(-len(shape), 0)), epsilon, centred=False)(x)
    return [_affine(standard, weight, None), torch_fn("rsqrt", variance + epsilon)]


@translates(aten._weight_norm_interface_backward)
def weight_norm_backward(dw: Tensor, v: Tensor, g: Tensor, norms: Tensor, dim: int) -> list[Tensor]:
    others = [i for i in range(ndim(v)) if i != axis(v, dim)]
    lengths = [1 if i in others else n for i, n in enumerate(sizes(v))]
    direction = wide(v) / wide(norms).reshape(lengths)
    along = (wide(dw) * direction).sum(others, keepdims=True)
    gain = wide(g).reshape(lengths) / wide(norms).reshape(lengths)
    return [gain * (wide(dw) - along * direction), along.reshape(sizes(g))]


@translates(aten.native_group_norm)
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    n: Integer,
    channels: Integer,
    area: Integer,
    groups: int,
    epsilon: float,
) -> list[Tensor]:
    grouped = x.reshape(n, groups, channels // groups * area)
    standard, mean, variance = Normalize((2,), epsilon)(grouped)
    result = _affine(standard.reshape(sizes(x)), weight, bias, ndim(x) - 2)
    return [result, mean[..., 0], torch_fn("rsqrt", variance[..., 0] + epsilon)]


@translates(aten._native_batch_norm_legit_functional)
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    epsilon: float,
    *,
    out: Types,
) -> list[Tensor]:
    """Outputs: the result, the mean and the inverse deviation, and the running statistics."""
    name = widened(dtype(x))
    trailing = ndim(x) - 2
    if not training:
        # Combine the terms of each channel first, so an element costs one product and one sum.
        centre = stop_gradient(mean)
        inverse = torch_fn("rsqrt", stop_gradient(cast(variance, name)) + epsilon)
        scale = _affine(inverse, weight, None)
        result = _affine(x, scale, _affine(-centre, scale, bias), trailing)
        saved = [y[: declared.shape[0]] for y, declared in zip((centre, inverse), out[1:])]
        return [result, *saved, mean, variance]
    scale = cast(1, name) if weight is None else weight[..., *[None] * trailing]
    shift = cast(0, name) if bias is None else bias[..., *[None] * trailing]
    result, centre, spread = Normalize((0, *range(2, ndim(x))), epsilon)(x, scale, shift)
    centre, spread = centre.ravel(), spread.ravel()
    outputs = [result, centre, torch_fn("rsqrt", spread + epsilon)]
    if mean is None:
        return outputs
    count = cast(size(x, 0) * math.prod(sizes(x)[2:]), name)
    unbiased = spread * (count / (count - 1))
    new_mean = (1 - momentum) * mean + momentum * centre
    new_variance = (1 - momentum) * variance + momentum * unbiased
    return [*outputs, stop_gradient(new_mean), stop_gradient(new_variance)]


@translates(aten._native_batch_norm_legit.default, aten.native_batch_norm.default)
def batch_norm_without_update(*args: Any, out: Types) -> list[Tensor]:
    return batch_norm(*args, out=out)[:3]


@translates(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(*args: Any, out: Types) -> list[Tensor]:
    return batch_norm_without_update(*args[:3], None, None, *args[3:], out=out)


@translates(aten._native_batch_norm_legit_no_training)
def frozen_batch_norm(*args: Any, out: Types) -> list[Tensor]:
    return batch_norm_without_update(*args[:5], False, *args[5:], out=out)
