"""Ops that work along axes: reductions, running totals and sorting."""

from collections.abc import Callable
from dataclasses import dataclass

from jaxlinker.ops.base import Op, Tensor, TensorLike, named
from jaxlinker.ops.shape import Axes, as_axes

__all__ = [
    "all", "any", "argmax", "argmin", "argsort", "cumprod", "cumsum", "logsumexp", "max", "mean",
    "min", "prod", "sort", "std", "sum", "var",
]  # fmt: skip

_REDUCTION = """The symbolic form of NumPy's or SciPy's `{name}`.

Args:
    x: The array to reduce.
    axis: The axes to reduce, or None for all.
    keepdims: Whether those stay, with length one.

Examples:
    >>> jl.{name}(jl.tensor("x", "float32", (None, 3)), axis=0).static_shape
    (3,)
"""
_ALONG_AXIS = """The symbolic form of NumPy's `{name}`.

Args:
    x: The array.
    axis: The axis to work along. None flattens the array first.

Examples:
    >>> jl.{name}(jl.tensor("x", "float32", (2, 3)), axis=None).static_shape
    (6,)
"""


@dataclass(frozen=True)
class Reduce(Op):
    """The reduction `name` over `axis`, or over all axes for None."""

    name: str
    axis: tuple[int, ...] | None = None
    keepdims: bool = False


@dataclass(frozen=True)
class AlongAxis(Op):
    """The NumPy function `name` that works along `axis` and keeps its length, as ``sort`` does."""

    name: str
    axis: int | None


def _reduction(name: str) -> Callable[..., Tensor]:
    def reduce(x: TensorLike, axis: Axes | None = None, *, keepdims: bool = False) -> Tensor:
        return Reduce(name, None if axis is None else as_axes(axis), keepdims)(x)

    return named(reduce, name, _REDUCTION.format(name=name))


def _along_axis(name: str, default: int | None) -> Callable[..., Tensor]:
    def along(x: TensorLike, axis: int | None = default) -> Tensor:
        return AlongAxis(name, axis)(x)

    return named(along, name, _ALONG_AXIS.format(name=name))


sum, prod, mean, var, std, logsumexp = map(_reduction, "sum prod mean var std logsumexp".split())
max, min, argmax, argmin, any, all = map(_reduction, "max min argmax argmin any all".split())
cumsum, cumprod = _along_axis("cumsum", None), _along_axis("cumprod", None)
sort, argsort = _along_axis("sort", -1), _along_axis("argsort", -1)
