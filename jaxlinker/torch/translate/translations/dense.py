"""Matrix products, softmax, attention and normalisation."""

import math
from typing import Any

import torch

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.gradients import stop_gradient
from jaxlinker.ops.nn import Attention, Linear, Normalize, Softmax
from jaxlinker.torch.translate.effects import fresh_key
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.translate.translations.operands import kernel, wide
from jaxlinker.torch.translate.types import axis, cast, dtype, ndim, size, sizes, widened

aten = torch.ops.aten


def allows_tf32(node: Any, settings: Any = torch.backends.cuda.matmul) -> bool:
    """Whether PyTorch would multiply a node's first argument in TensorFloat-32."""
    example = node.args[0].meta["val"]
    return example.is_cuda and example.dtype == torch.float32 and settings.fp32_precision == "tf32"


def require_one_dtype(*tensors: Any) -> None:
    """Refuse what PyTorch's kernels refuse, and export does not always."""
    names = list(dict.fromkeys(dtype(x) for x in tensors if x is not None))
    if len(names) > 1:
        raise RuntimeError(f"expected operands of one dtype, got {' and '.join(names)}")


@translates(aten.mm.default, aten.bmm.default, aten.matmul.default, aten.mv, aten.dot)
def matmul(a: Tensor, b: Tensor, *, node: Any) -> Tensor:
    require_one_dtype(a, b)
    return Linear(tf32=allows_tf32(node))(a, b)


@translates(aten.mm.dtype, aten.bmm.dtype, aten._int_mm)
def wide_matmul(a: Tensor, b: Tensor, *_: str, out: TensorType) -> Tensor:
    return Linear()(cast(a, out.dtype), cast(b, out.dtype))


@translates(aten.linear.default)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, node: Any) -> Tensor:
    require_one_dtype(x, weight, bias)
    return Linear(True, allows_tf32(node))(x, weight, *[] if bias is None else [bias])


@translates(aten.bilinear)
def bilinear(x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None, *, node: Any) -> Tensor:
    require_one_dtype(x, y, weight, bias)
    outputs, left, right = sizes(weight)
    product = Linear(True, allows_tf32(node))(y, weight.reshape(outputs * left, right))
    result = (product.reshape(*sizes(y)[:-1], outputs, left) * x[..., None, :]).sum(-1)
    return result if bias is None else result + bias


def _is(number: Any, value: int) -> bool:
    return not isinstance(number, Tensor) and number == value


def _scaled_sum(start: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    name = widened(dtype(start))
    total = cast(alpha, name) * product
    # With a beta of zero, NaN in the first term is ignored.
    return total if _is(beta, 0) else total + cast(beta, name) * start


@translates(aten.addmm.default, aten.baddbmm.default, aten.addmv)
def addmm(start: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any, node: Any) -> Tensor:
    require_one_dtype(start, a, b)
    product = Linear(tf32=allows_tf32(node))
    if _is(beta, 1) and _is(alpha, 1):
        return product(a, b, start)
    return _scaled_sum(start, product(a, b), beta, alpha)


@translates(aten.addbmm)
def addbmm(start: Tensor, a: Tensor, b: Tensor, *, beta: Any, alpha: Any, node: Any) -> Tensor:
    require_one_dtype(start, a, b)
    depth = size(a, 0) * size(a, 2)
    left = ops.transpose(a, [1, 0, 2]).reshape(size(a, 1), depth)
    product = Linear(tf32=allows_tf32(node))(left, b.reshape(depth, size(b, 2)))
    return _scaled_sum(start, product, beta, alpha)


def _softmax(**options: bool) -> Any:
    def softmax(x: Tensor, dim: int, widening: Any, *, out: TensorType) -> Tensor:
        return Softmax(dim, **options)(cast(x, out.dtype))

    return softmax


translates(aten._softmax)(_softmax())
translates(aten._log_softmax)(_softmax(log=True))
translates(aten._safe_softmax)(_softmax(safe=True))


@translates(aten.scaled_dot_product_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    *,
    scale: Any,
    enable_gqa: bool,
    node: Any,
) -> Tensor:
    require_one_dtype(query, key, value)
    if isinstance(scale, Tensor):
        query, scale = query * cast(scale, dtype(query)), 1.0
    op = Attention(mask is not None, causal, scale, dropout, allows_tf32(node))
    rest = [x for x in (mask, fresh_key() if dropout else None) if x is not None]
    return op(query, key, value, *rest)


@translates(aten._scaled_dot_product_flash_attention_for_cpu)
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: Any,
    node: Any,
) -> list[Tensor]:
    """PyTorch's decomposition returns the weights where the kernel gives their normalisers."""
    options = {"scale": scale, "enable_gqa": True, "node": node}
    result = attention(query, key, value, attn_mask, dropout, causal, **options)
    heads = ops.arange(size(query, 1)) * size(key, 1) // size(query, 1)
    scores = wide(query) @ ops.transpose(wide(key)[:, heads], [0, 1, 3, 2])
    scores *= cast(size(query, 3) ** -0.5 if scale is None else scale, widened(dtype(query)))
    if causal:
        is_past = ops.arange(size(key, 2)) <= ops.arange(size(query, 2))[:, None]
        scores = ops.where(is_past, scores, -math.inf)
    totals = ops.logsumexp(scores if attn_mask is None else scores + wide(attn_mask), -1)
    return [result, stop_gradient(ops.where(totals == -math.inf, 0, totals))]


def _affine(x: Tensor, weight: Any, bias: Any, trailing: int = 0) -> Tensor:
    """Scale and shift `x`, whose last `trailing` axes the weight and the bias lack."""
    key = (..., *[None] * trailing)
    x = x if weight is None else x * (weight[key] if trailing else weight)
    return x if bias is None else x + (bias[key] if trailing else bias)


def _last_axes(shape: list[Any]) -> tuple[int, ...]:
    return tuple(range(-len(shape), 0))


@translates(aten.native_layer_norm)
def layer_norm(x: Tensor, shape: list[Any], weight: Any, bias: Any, epsilon: float) -> list[Tensor]:
    standard, mean, variance = Normalize(_last_axes(shape), epsilon)(x)
    return [_affine(standard, weight, bias), mean, kernel("rsqrt", variance + epsilon)]


@translates(aten._fused_rms_norm)
def rms_norm(x: Tensor, shape: list[Any], weight: Any, epsilon: float | None) -> Any:
    if dtype(x).startswith("complex"):
        return NotImplemented
    epsilon = torch.finfo(getattr(torch, widened(dtype(x)))).eps if epsilon is None else epsilon
    standard, _, variance = Normalize(_last_axes(shape), epsilon, centred=False)(x)
    return [_affine(standard, weight, None), kernel("rsqrt", variance + epsilon)]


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
    x: Tensor, weight: Any, bias: Any, n: Any, channels: Any, area: Any, groups: int, epsilon: float
) -> list[Tensor]:
    grouped = x.reshape(n, groups, channels // groups * area)
    standard, mean, variance = Normalize((2,), epsilon)(grouped)
    result = _affine(standard.reshape(sizes(x)), weight, bias, ndim(x) - 2)
    return [result, mean[..., 0], kernel("rsqrt", variance[..., 0] + epsilon)]


@translates(aten._native_batch_norm_legit_functional)
def batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    epsilon: float,
    *,
    out: tuple[TensorType, ...],
) -> list[Any]:
    """Outputs: the result, the mean and the inverse deviation, and the running statistics."""
    name, trailing = widened(dtype(x)), ndim(x) - 2
    if not training:
        # All per channel: each element then takes one multiplication and one addition.
        centre, inverse = (
            stop_gradient(mean),
            kernel("rsqrt", stop_gradient(cast(variance, name)) + epsilon),
        )
        scale = _affine(inverse, weight, None)
        result = _affine(x, scale, _affine(-centre, scale, bias), trailing)
        saved = [y[: declared.shape[0]] for y, declared in zip((centre, inverse), out[1:])]
        return [result, *saved, mean, variance]
    given = [(weight, 1), (bias, 0)]
    affine = [cast(n, name) if y is None else y[..., *[None] * trailing] for y, n in given]
    result, centre, spread = Normalize((0, *range(2, ndim(x))), epsilon)(x, *affine)
    centre, spread = centre.ravel(), spread.ravel()
    outputs = [result, centre, kernel("rsqrt", spread + epsilon)]
    if mean is None:
        return outputs
    count = cast(size(x, 0) * math.prod(sizes(x)[2:]), name)
    observed = centre, spread * (count / (count - 1))
    running = [
        (1 - momentum) * old + momentum * new for old, new in zip((mean, variance), observed)
    ]
    return [*outputs, *map(stop_gradient, running)]


@translates(aten._native_batch_norm_legit.default, aten.native_batch_norm.default)
def batch_norm_without_update(*args: Any, out: tuple[TensorType, ...]) -> list[Any]:
    return batch_norm(*args, out=out)[:3]


@translates(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(x: Tensor, weight: Any, bias: Any, *rest: Any, out: Any) -> Any:
    return batch_norm(x, weight, bias, None, None, *rest, out=out)


@translates(aten._native_batch_norm_legit_no_training)
def frozen_batch_norm(*args: Any, out: tuple[TensorType, ...]) -> list[Any]:
    inputs = [*args[:5], False, *args[5:]]
    return batch_norm_without_update(*inputs, out=out)
