"""Ops that make arrays from sizes. A dtype of None means JAX's default for the kind."""

from dataclasses import dataclass

from numpy.typing import DTypeLike

from jaxlinker.ops.base import Op, Tensor, TensorLike, dtype_name
from jaxlinker.ops.shape import as_lengths

__all__ = ["Eye", "arange", "eye", "full", "ones", "zeros"]


@dataclass(frozen=True)
class Eye(Op):
    """Inputs: the numbers of rows and columns, and the diagonal that holds ones."""

    dtype: str | None = None


@dataclass(frozen=True)
class Arange(Op):
    """Inputs: start, stop and step."""

    dtype: str | None = None


@dataclass(frozen=True)
class Full(Op):
    """Inputs: the value, then the lengths as scalars or vectors."""

    dtype: str | None = None


def _optional(dtype: DTypeLike | None) -> str | None:
    return None if dtype is None else dtype_name(dtype)


def eye(
    n: TensorLike, m: TensorLike | None = None, k: TensorLike = 0, dtype: DTypeLike | None = None
) -> Tensor:
    """Return an `n` by `m` matrix with ones on diagonal `k`. All three may be symbolic."""
    return Eye(_optional(dtype))(n, n if m is None else m, k)


def arange(
    start: TensorLike,
    stop: TensorLike | None = None,
    step: TensorLike = 1,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Return evenly spaced values from `start` up to `stop`, or from zero up to `start`."""
    bounds = (0, start) if stop is None else (start, stop)
    return Arange(_optional(dtype))(*bounds, step)


def full(shape: TensorLike, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return an array filled with one value."""
    return Full(_optional(dtype))(fill_value, *as_lengths(shape))


def zeros(shape: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return an array of zeros."""
    return full(shape, 0.0, dtype)


def ones(shape: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return an array of ones."""
    return full(shape, 1.0, dtype)
