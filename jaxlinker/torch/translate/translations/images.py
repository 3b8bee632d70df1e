"""Convolution, pooling, resizing and grid sampling, with their backward operators."""

import math
from typing import Any

from torch.fx import Node
from torch.fx.node import Target

from jaxlinker import ops
from jaxlinker.numerics.nn.windows import Window
from jaxlinker.ops import Tensor, nn
from jaxlinker.ops.gradients import pullback
from jaxlinker.ops.scatter import Scatter
from jaxlinker.torch.translate.fx import allows_tf32
from jaxlinker.torch.translate.operands import present, require_one_dtype
from jaxlinker.torch.translate.registry import Sizes, aten, translates
from jaxlinker.torch.translate.types import cast, dtype, kind, ndim, sizes

# An option such as a stride: one value for all spatial axes, or one for each.
Ints = int | list[int]


def _per_axis(values: Ints, rank: int) -> tuple[int, ...]:
    """Return an option with one entry for each of `rank` axes."""
    entries = values if isinstance(values, list) else [values]
    return tuple(entries * rank if len(entries) == 1 else entries)


def _convolution(weight: Tensor, node: Node, *options: Any) -> nn.Convolution:
    stride, padding, dilation, transposed, output_padding, groups = options
    rank = ndim(weight) - 2
    return nn.Convolution(
        _per_axis(stride, rank),
        _per_axis(padding, rank),
        _per_axis(dilation, rank),
        groups,
        _per_axis(output_padding, rank) if transposed else None,
        allows_tf32(node, "cudnn.conv"),
    )


@translates(aten.convolution, aten._convolution.default)
def convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any, node: Node
) -> Tensor:
    require_one_dtype(x, weight, bias)
    return _convolution(weight, node, *options[:6])(x, weight, *present(bias))


@translates(aten.convolution_backward)
def convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, bias_shape: object, *options: Any, node: Node
) -> list[Tensor]:
    found = pullback(_convolution(weight, node, *options[:6]), [x, weight], gradient)
    return [*found, gradient.sum([0, *range(2, ndim(x))])]


def _windows(rank: int, ceil: bool, kernel: Ints, stride: Ints, *rest: Ints) -> tuple[Window, ...]:
    options = [_per_axis(option, rank) for option in (kernel, stride or kernel, *rest)]
    return tuple(Window._make((*row, ceil)) for row in zip(*options))


def _register_pooling(rank: int) -> None:
    def named(name: str) -> Target:
        return getattr(aten, name.format(f"{rank}d")).default

    @translates(named("avg_pool{}"))
    def average(
        x: Tensor, kernel: Ints, stride: Ints, padding: Ints, ceil: bool, *rest: Any
    ) -> Tensor:
        return nn.AveragePool(_windows(rank, ceil, kernel, stride, padding, 1), *rest)(x)

    @translates(named("avg_pool{}_backward"))
    def average_backward(gradient: Tensor, x: Tensor, *options: Any) -> Tensor:
        return pullback(lambda x: average(x, *options), [x], gradient)[0]

    @translates(named("_adaptive_avg_pool{}"))
    def adaptive_average(x: Tensor, counts: Sizes) -> Tensor:
        return nn.AdaptiveAveragePool()(x, *counts)

    @translates(named("_adaptive_avg_pool{}_backward"))
    def adaptive_average_backward(gradient: Tensor, x: Tensor) -> Tensor:
        counts = sizes(gradient)[-rank:]
        return pullback(lambda x: adaptive_average(x, counts), [x], gradient)[0]

    @translates(named("max_pool{}_with_indices"))
    def maximum(x: Tensor, *options: Any) -> list[Tensor]:
        return nn.MaxPool(_windows(rank, options[-1], *options[:-1]))(x)

    @translates(named("adaptive_max_pool{}"))
    def adaptive_maximum(x: Tensor, counts: Sizes) -> list[Tensor]:
        return nn.AdaptiveMaxPool()(x, *counts)

    @translates(named("fractional_max_pool{}"))
    def fractional_maximum(x: Tensor, size: Ints, lengths: Ints, draws: Tensor) -> list[Tensor]:
        return nn.FractionalMaxPool(_per_axis(size, rank), _per_axis(lengths, rank))(x, draws)

    @translates(
        named("max_pool{}_with_indices_backward"),
        named("adaptive_max_pool{}_backward"),
        named("fractional_max_pool{}_backward"),
    )
    def maximum_backward(gradient: Tensor, x: Tensor, *rest: Any) -> Tensor:
        def flat(y: Tensor) -> Tensor:
            return y.reshape(*sizes(y)[:-rank], math.prod(sizes(y)[-rank:]))

        zeros = ops.zeros(flat(x).shape, dtype(x))
        indices = flat(rest[-1])
        return Scatter(ndim(x) - rank, "add")(zeros, indices, flat(gradient)).reshape(x.shape)


_register_pooling(2)
_register_pooling(3)

_RESIZES = {
    **{f"upsample_nearest{rank}d": "nearest" for rank in (1, 2, 3)},
    **{f"_upsample_nearest_exact{rank}d": "nearest_exact" for rank in (1, 2, 3)},
    "upsample_linear1d": "linear",
    "upsample_bilinear2d": "linear",
    "upsample_trilinear3d": "linear",
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "linear_aa",
    "_upsample_bicubic2d_aa": "cubic_aa",
    "_upsample_lanczos2d_aa": "lanczos_aa",
}


def _register_resize(name: str, method: str) -> None:
    interpolates = not method.startswith("nearest")

    def op(*options: Any) -> nn.Resize:
        """The options are the scales, after `align_corners` for a method that interpolates."""
        if interpolates:
            return nn.Resize(method, options[1:], options[0])
        return nn.Resize(method, options)

    @translates(getattr(aten, name).default)
    def resize(x: Tensor, lengths: Sizes, *options: Any) -> Tensor:
        if interpolates and kind(dtype(x)) != "f" and (dtype(x), len(lengths)) != ("uint8", 2):
            return NotImplemented
        return op(*options)(x, *lengths)

    @translates(getattr(aten, name).vec)
    def resize_by_factors(x: Tensor, lengths: Sizes | None, *options: Any) -> Tensor:
        factors = options[-1] or [None] * (ndim(x) - 2)
        scaled = (n * factor for n, factor in zip(sizes(x)[2:], factors))
        lengths = lengths or [cast(n, "int64") for n in scaled]
        return resize(x, lengths, *options[:-1], *factors)

    @translates(getattr(aten, f"{name}_backward").default)
    def resize_backward(gradient: Tensor, lengths: Sizes, shape: Sizes, *options: Any) -> Tensor:
        zeros = ops.zeros(shape, dtype(gradient))
        return pullback(lambda x: op(*options)(x, *lengths), [zeros], gradient)[0]


for _name, _method in _RESIZES.items():
    if hasattr(aten, _name):  # Lanczos is not in every version.
        _register_resize(_name, _method)


def _sampler(method: int, padding: int, align_corners: bool) -> nn.GridSample:
    methods, paddings = ("linear", "nearest", "cubic"), ("zeros", "border", "reflection")
    return nn.GridSample(methods[method], paddings[padding], align_corners)


@translates(aten.grid_sampler_2d, aten.grid_sampler_3d, aten._grid_sampler_2d_cpu_fallback)
def grid_sample(x: Tensor, grid: Tensor, *options: Any) -> Tensor:
    require_one_dtype(x, grid)
    return _sampler(*options)(x, grid)


@translates(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward)
def grid_sample_backward(gradient: Tensor, x: Tensor, grid: Tensor, *options: Any) -> list[Tensor]:
    return pullback(_sampler(*options[:3]), [x, grid], gradient)


@translates(
    aten.replication_pad1d_backward,
    aten.replication_pad2d_backward,
    aten.replication_pad3d_backward,
)
def replication_pad_backward(gradient: Tensor, x: Tensor, widths: Sizes) -> Tensor:
    rank = len(widths) // 2
    indices = []
    for back, length in enumerate(reversed(sizes(x)[-rank:])):
        before, after = widths[2 * back : 2 * back + 2]
        indices.append(ops.arange(-before, length + after).clip(0, length - 1)[:, *[None] * back])
    key = [*[None] * (ndim(x) - rank), *reversed(indices)]
    return ops.index_put(ops.zeros(sizes(x), dtype(x)), key, gradient, accumulate=True)
