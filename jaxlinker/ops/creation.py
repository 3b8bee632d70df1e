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
    """Return a matrix with ones on a diagonal. It builds a `jl.ops.Eye`.

    Args:
        n: The number of rows, which is a [size](sizes.md).
        m: The number of columns, by default `n`.
        k: The diagonal: 0 is the main one, and 1 lies above it. It may be traced.
        dtype: The dtype. By default it is 64-bit in a direct call, and follows the caller of
            `jax_fn`.

    Examples:
        >>> print(jl.function([], jl.eye(1, 3, k=1))())
        [[0. 1. 0.]]
    """
    return Eye(_optional(dtype))(n, n if m is None else m, k)


def arange(
    start: TensorLike,
    stop: TensorLike | None = None,
    step: TensorLike = 1,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """Return evenly spaced values.

    Args:
        start: The first value, or the end if it is the only argument.
        stop: The end, which is left out.
        step: The spacing.
        dtype: The dtype. By default it is 64-bit in a direct call, and follows the caller of
            `jax_fn`.

    Examples:
        >>> print(jl.function([], jl.arange(1, 6, 2))())
        [1 3 5]
    """
    bounds = (0, start) if stop is None else (start, stop)
    return Arange(_optional(dtype))(*bounds, step)


def full(shape: TensorLike, fill_value: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return an array filled with one value.

    Args:
        shape: Its lengths.
        fill_value: The value.
        dtype: The dtype, by default that of the value.

    Examples:
        >>> print(jl.function([], jl.full(2, 7))())
        [7 7]
    """
    return Full(_optional(dtype))(fill_value, *as_lengths(shape))


def zeros(shape: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return an array of zeros.

    Args:
        shape: Its lengths.
        dtype: The dtype. By default it is 64-bit in a direct call, and follows the caller of
            `jax_fn`.

    Examples:
        >>> print(jl.function([], jl.zeros(2))())
        [0. 0.]
    """
    return full(shape, 0.0, dtype)


def ones(shape: TensorLike, dtype: DTypeLike | None = None) -> Tensor:
    """Return an array of ones.

    Args:
        shape: Its lengths.
        dtype: The dtype. By default it is 64-bit in a direct call, and follows the caller of
            `jax_fn`.

    Examples:
        >>> print(jl.function([], jl.ones(2))())
        [1. 1.]
    """
    return full(shape, 1.0, dtype)
