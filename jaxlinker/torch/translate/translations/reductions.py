"""Reductions, norms, distances and running totals. Narrow floats accumulate in float32."""

import math
from collections.abc import Callable
from functools import partial

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.counting import XorReduce
from jaxlinker.ops.ordering import RunningLogSumExp
from jaxlinker.ops.reduction import Reduce
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.operands import torch_fn, wide
from jaxlinker.torch.translate.registry import Integer, Real, aten, translates

Dims = int | list[int] | None


def _axes(x: Tensor, dims: Dims) -> tuple[int, ...]:
    """Return the axes to reduce. None and an empty list mean all axes."""
    dims = [dims] if isinstance(dims, int) else dims
    if not dims or not types.ndim(x):
        return tuple(range(types.ndim(x)))
    return tuple(types.axis(x, dim) for dim in dims)


def _accumulate(
    name: str, x: Tensor, dims: Dims = None, keepdim: bool = False, *, out: TensorType
) -> Tensor:
    return Reduce(name, _axes(x, dims), keepdim)(wide(x, out.dtype))


def _extremum(name: str, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return Reduce(name, _axes(x, dims), keepdim)(x)


def _logical(name: str, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return Reduce(name, () if dims == [] else _axes(x, dims), keepdim)(types.cast(x, "bool"))


for _name in ("sum", "prod", "logsumexp"):
    translates(getattr(aten, _name))(partial(_accumulate, _name))
translates(aten.max.default, aten.amax)(partial(_extremum, "max"))
translates(aten.min.default, aten.amin)(partial(_extremum, "min"))
translates(aten.argmax)(partial(_extremum, "argmax"))
translates(aten.argmin)(partial(_extremum, "argmin"))
translates(aten.any, aten._is_any_true)(partial(_logical, "any"))
translates(aten.all, aten._is_all_true)(partial(_logical, "all"))


def _count(x: Tensor, axes: tuple[int, ...]) -> Integer:
    return math.prod(types.size(x, axis) for axis in axes)


def _mean(x: Tensor, axes: tuple[int, ...], keepdim: bool, dtype: str) -> Tensor:
    return torch_fn("divide", ops.sum(wide(x, dtype), axes, keepdims=keepdim), _count(x, axes))


@translates(aten.mean)
def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, *, out: TensorType) -> Tensor:
    return _mean(x, _axes(x, dims), keepdim, types.widened(out.dtype))


@translates(aten.hash_tensor)
def hash_tensor(x: Tensor, dims: Dims, *, keepdim: bool) -> Tensor:
    return XorReduce(_axes(x, dims), keepdim)(x)


@translates(aten.var_mean.correction)
def var_mean(x: Tensor, dims: Dims, *, correction: Real | None, keepdim: bool) -> list[Tensor]:
    axes = _axes(x, dims)
    dtype = types.widened(types.dtype(x))
    centre = _mean(x, axes, True, dtype)
    total = ops.sum(_abs_square(wide(x) - centre, dtype), axes, keepdims=keepdim)
    freedom = ops.maximum(_count(x, axes) - (1 if correction is None else correction), 0)
    variance = total / ops.astype(freedom, types.REAL_DTYPES.get(dtype, dtype))
    return [variance, centre if keepdim else ops.squeeze(centre, axes)]


def _abs_square(x: Tensor, dtype: str) -> Tensor:
    if types.kind(dtype) == "c":
        return ops.square(ops.real(x)) + ops.square(ops.imag(x))
    return ops.square(x)


@translates(aten.std_mean.correction)
def std_mean(x: Tensor, dims: Dims, *, correction: Real | None, keepdim: bool) -> list[Tensor]:
    variance, centre = var_mean(x, dims, correction=correction, keepdim=keepdim)
    return [torch_fn("norm_sqrt", variance), centre]


@translates(aten.var.correction)
def var(x: Tensor, dims: Dims, *, correction: Real | None, keepdim: bool) -> Tensor:
    return var_mean(x, dims, correction=correction, keepdim=keepdim)[0]


@translates(aten.var.dim)
def var_along(x: Tensor, dims: Dims, unbiased: bool, keepdim: bool) -> Tensor:
    return var(x, dims, correction=int(unbiased), keepdim=keepdim)


@translates(aten.std.correction)
def std(x: Tensor, dims: Dims, *, correction: Real | None, keepdim: bool) -> Tensor:
    return std_mean(x, dims, correction=correction, keepdim=keepdim)[0]


def _norm(x: Tensor, dtype: str, p: float, axes: tuple[int, ...], keepdim: bool = False) -> Tensor:
    """Return the `p`-norm of a widened tensor of `dtype`. Its gradient at zero is zero."""
    if p == 2:
        return torch_fn("norm_sqrt", ops.sum(_abs_square(x, dtype), axes, keepdims=keepdim))
    if p == 0:
        return ops.sum(x != 0, axes, keepdims=keepdim)
    magnitudes = torch_fn("magnitude", x)
    if p == 1 or math.isinf(p):
        return Reduce("sum" if p == 1 else "max" if p > 0 else "min", axes, keepdim)(magnitudes)
    total = ops.sum(torch_fn("norm_power", magnitudes, p), axes, keepdims=keepdim)
    return torch_fn("norm_power", total, 1 / p)


@translates(aten.norm, aten.linalg_vector_norm)
def norm(
    x: Tensor, p: float | None, dims: Dims = None, keep: bool = False, *, dtype: str | None = None
) -> Tensor:
    p = 2 if p is None else p
    return _norm(wide(x, dtype), dtype or types.dtype(x), p, _axes(x, dims), keep)


@translates(aten.dist)
def dist(x: Tensor, y: Tensor, p: float) -> Tensor:
    dtype, rank = types.result_type(x, y), max(types.ndim(x), types.ndim(y))
    return _norm(wide(wide(x, dtype) - wide(y, dtype), dtype), dtype, p, tuple(range(rank)))


@translates(aten._euclidean_dist)
def euclidean_dist(x: Tensor, y: Tensor) -> Tensor:
    """Distances by a matrix product, which eager PyTorch prefers for many points."""
    last = types.ndim(y) - 1
    x, y = wide(x), ops.transpose(wide(y), [*range(last - 1), last, last - 1])
    squares = ops.square(x).sum(-1, keepdims=True) + ops.square(y).sum(-2, keepdims=True)
    return torch_fn("norm_sqrt", torch_fn("at_least", squares - 2 * (x @ y), 0))


def _distances(differences: Tensor, like: Tensor, p: float) -> Tensor:
    if p < 0:
        raise RuntimeError(f"distances need p >= 0, got {p}")
    empty = types.declared_type(like).shape[-1] == 0
    return _norm(differences, types.dtype(like), 1 if empty else p, (-1,))


@translates(aten._cdist_forward)
def cdist(x: Tensor, y: Tensor, p: float, compute_mode: int | None) -> Tensor:
    # A dynamic length is at most 25 here: ``torch.cdist`` itself decomposes calls with more rows.
    rows = [types.declared_type(points).shape[-2] for points in (x, y)]
    many = any(n is not None and n > 25 for n in rows)
    if p == 2 and (compute_mode == 1 or (not compute_mode and many)):
        return euclidean_dist(x, y)
    return _distances(wide(x)[..., :, None, :] - wide(y)[..., None, :, :], x, p)


@translates(aten._pdist_forward, aten.pdist)
def pdist(x: Tensor, p: float) -> Tensor:
    order = ops.arange(types.size(x, 0))
    pairs = ops.argwhere(order[:, None] < order)
    return _distances(wide(x)[pairs[:, 0]] - wide(x)[pairs[:, 1]], x, p)


def _cumulative(scan: Callable[..., Tensor], x: Tensor, dim: int, *, out: TensorType) -> Tensor:
    return scan(wide(x, out.dtype), dim) if types.ndim(x) else x


translates(aten.cumsum)(partial(_cumulative, ops.cumsum))
translates(aten.cumprod)(partial(_cumulative, ops.cumprod))
translates(aten.logcumsumexp, aten._logcumsumexp)(
    partial(_cumulative, lambda x, dim: RunningLogSumExp(dim)(x))
)
