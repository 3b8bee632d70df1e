"""Operators that make tensors from sizes and numbers. Empty tensors hold zeros."""

import math
from typing import Any

import torch

from jaxlinker import ops
from jaxlinker.ops import Tensor
from jaxlinker.ops.creation import Full
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.translate.translations.operands import fitted, kernel

aten = torch.ops.aten


@translates(aten.full.default)
def full(shape: list[Any], value: Any, *, out: Any) -> Tensor:
    return Full(out.dtype)(fitted(value, out.dtype), *shape)


@translates(aten.full_like, aten.fill)
def full_like(x: Tensor, value: Any, *, out: Any) -> Tensor:
    return full(types.sizes(x), value, out=out)


@translates(aten.scalar_tensor)
def scalar_tensor(value: Any, *, out: Any) -> Tensor:
    # A single narrow float may overflow, which ``torch.where(mask, x, -1e9)`` relies on.
    return types.cast(fitted(value, types.widened(out.dtype)), out.dtype)


@translates(aten.empty.memory_format, aten.empty_strided, aten.empty_permuted, aten.zeros.default)
@translates(aten._efficientzerotensor.default)
def zeros(shape: list[Any], *strides: Any, out: Any) -> Tensor:
    return full(shape, 0, out=out)


@translates(aten.empty_like, aten.zeros_like, aten.zero)
def zeros_like(x: Tensor, *, out: Any) -> Tensor:
    return full_like(x, 0, out=out)


@translates(aten.new_empty, aten.new_empty_strided, aten.new_zeros)
def new_zeros(x: Tensor, shape: list[Any], *strides: Any, out: Any) -> Tensor:
    return zeros(shape, out=out)


@translates(aten.eye)
def eye(n: Any, m: Any = None, *, out: Any) -> Tensor:
    return ops.eye(n, m, dtype=out.dtype)


def _is_whole(x: Any) -> bool:
    return types.kind(types.dtype(x)) in "bi"


@translates(aten.arange)
def arange(*bounds: Any, out: Any) -> Tensor:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(map(_is_whole, (start, stop, step))):
        return ops.arange(start, stop, step, dtype="int64")
    count = out.shape[0]
    if count is None:
        count = ops.ceil((stop - start) / step).astype("int64")
    if types.kind(out.dtype) == "i":
        start, step = fitted(start, "int64"), fitted(step, "int64")
    # Python's numbers are doubles, as in eager, unless the caller has turned 64 bits off.
    return start + step * ops.arange(count)


@translates(aten.range)
def closed_range(start: Any, stop: Any, step: Any = 1, *, out: Any) -> Tensor:
    return start + step * ops.arange(out.shape[0])


@translates(aten.linspace)
def linspace(start: Any, stop: Any, steps: int, *, out: Any) -> Tensor:
    dtype = types.widened(out.dtype)
    start, stop = (types.cast(types.cast(end, out.dtype), dtype) for end in (start, stop))
    if types.kind(dtype) == "i":
        start, stop, dtype = start.astype("float64"), stop.astype("float64"), "float64"
    if steps == 1:
        return start.reshape(1)
    step, order = kernel("divide", stop - start, steps - 1), ops.arange(steps)
    # Each half is counted from its own end, so that both ends are exact.
    from_start = start + step * order.astype(dtype)
    return ops.where(
        order < steps // 2, from_start, stop - step * (steps - 1 - order).astype(dtype)
    )


def _triangle(rows: Any, columns: Any, diagonal: Any, lower: bool) -> Tensor:
    offsets = ops.arange(columns) - ops.arange(rows)[:, None]
    return offsets <= diagonal if lower else offsets >= diagonal


def _register_triangle(name: str, lower: bool) -> None:
    @translates(getattr(aten, name))
    def keep(x: Tensor, diagonal: Any) -> Tensor:
        return ops.where(_triangle(types.size(x, -2), types.size(x, -1), diagonal, lower), x, False)

    @translates(getattr(aten, f"{name}_indices"))
    def indices(rows: int, columns: int, diagonal: int) -> Tensor:
        return ops.argwhere(_triangle(rows, columns, diagonal, lower)).T


_register_triangle("tril", lower=True)
_register_triangle("triu", lower=False)


def _window(length: int, periodic: bool, shape: Any, dtype: str) -> Tensor:
    """Return ``shape(t)`` for `length` positions `t` from -1 to 1."""
    if length <= 1:
        return ops.ones(length, dtype)
    return shape(
        ops.arange(length).astype(types.widened(dtype)) * (2 / (length - 1 + periodic)) - 1
    )


@translates(aten.hamming_window)
def hamming_window(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, *, out: Any
) -> Tensor:
    return _window(length, periodic, lambda t: alpha + beta * ops.cos(math.pi * t), out.dtype)


@translates(aten.hann_window)
def hann_window(length: int, periodic: bool = True, *, out: Any) -> Tensor:
    return hamming_window(length, periodic, 0.5, 0.5, out=out)


@translates(aten.blackman_window)
def blackman_window(length: int, periodic: bool = True, *, out: Any) -> Tensor:
    def shape(t: Tensor) -> Tensor:
        return 0.42 + 0.5 * ops.cos(math.pi * t) + 0.08 * ops.cos(2 * math.pi * t)

    return _window(length, periodic, shape, out.dtype)


@translates(aten.bartlett_window)
def bartlett_window(length: int, periodic: bool = True, *, out: Any) -> Tensor:
    return _window(length, periodic, lambda t: 1 - abs(t), out.dtype)


@translates(aten.kaiser_window)
def kaiser_window(length: int, periodic: bool = True, beta: float = 12.0, *, out: Any) -> Tensor:
    def shape(t: Tensor) -> Tensor:
        peak = kernel("i0", types.cast(beta, types.widened(out.dtype)))
        return kernel("i0", beta * ops.sqrt(abs(1 - t * t))) / peak

    return _window(length, periodic, shape, out.dtype)
