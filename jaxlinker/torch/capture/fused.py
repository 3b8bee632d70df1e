"""Decompositions of the fused kernels for which PyTorch has none."""

from collections.abc import Callable, Sequence
from string import ascii_letters

import torch
from torch import Tensor
from torch.nn import functional as F

aten = torch.ops.aten
_PADDING_MASK = 1


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The fast path of `nn.MultiheadAttention`. Any nonzero entry of its mask hides a key."""
    q, k, v = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = (q * (width // heads) ** -0.5) @ k.mT
    if mask is not None:
        hidden = mask[:, None, None] if mask_type == _PADDING_MASK and mask.ndim == 2 else mask
        scores = scores.masked_fill(hidden != 0, -torch.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, query.new_empty(0)
    return result, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    norm_weight_1: Tensor,
    norm_bias_1: Tensor,
    norm_weight_2: Tensor,
    norm_bias_2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""

    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        wide = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(wide) if use_gelu else F.relu(wide), down_weight, down_bias)

    def residual(block: Callable[[Tensor], Tensor], x: Tensor, *affine: Tensor) -> Tensor:
        def norm(x: Tensor) -> Tensor:
            return F.layer_norm(x, (width,), affine[0], affine[1], epsilon)

        return x + block(norm(x)) if norm_first else norm(x + block(x))

    x = residual(attend, x, norm_weight_1, norm_bias_1)
    return residual(feed_forward, x, norm_weight_2, norm_bias_2)


def _trilinear(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    not_in_a: Sequence[int],
    not_in_b: Sequence[int],
    not_in_c: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int = 1,
) -> Tensor:
    """The product of three tensors, summed over some axes: `nn.Bilinear` and its gradients."""
    rank = a.ndim + len(not_in_a)

    def without(axes: Sequence[int]) -> str:
        return "".join(ascii_letters[i] for i in range(rank) if i not in {n % rank for n in axes})

    operands = ",".join(map(without, (not_in_a, not_in_b, not_in_c)))
    return torch.einsum(f"{operands}->{without(summed)}", a, b, c)


def _sample_weights_gradient(
    gradient: Tensor,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    offset2bag: Tensor,
    mode: int,
    padding_idx: int = -1,
) -> Tensor:
    """The gradient for the `per_sample_weights` of `nn.EmbeddingBag`. `offset2bag` may be empty."""
    positions = torch.arange(indices.shape[0], dtype=offsets.dtype, device=offsets.device)
    bags = torch.searchsorted(offsets[: gradient.shape[0]], positions, right=True) - 1
    return (gradient[bags] * table[indices]).sum(1).masked_fill(indices == padding_idx, 0)


DECOMPOSITIONS: dict[object, Callable[..., object]] = {
    aten._embedding_bag_per_sample_weights_backward.default: _sample_weights_gradient,
    aten._native_multi_head_attention.default: _attention,
    aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    aten._trilinear.default: _trilinear,
}
