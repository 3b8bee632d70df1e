"""Operators that make tensors from sizes and numbers. Empty tensors hold zeros."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.creation import Full
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.operands import checked_cast, torch_fn
from jaxlinker.torch.translate.registry import Integer, Numeric, Real, Sizes, aten, translates


@translates(aten.full.default)
def full(shape: Sizes, value: Numeric, *, out: TensorType) -> Tensor:
    return Full(out.dtype)(checked_cast(value, out.dtype), *shape)


@translates(aten.full_like, aten.fill)
def full_like(x: Tensor, value: Numeric, *, out: TensorType) -> Tensor:
    return full(types.sizes(x), value, out=out)


@translates(aten.scalar_tensor)
def scalar_tensor(value: Numeric, *, out: TensorType) -> Tensor:
    # Eager lets a half-precision scalar overflow, which ``torch.where(mask, x, -1e9)`` relies on.
    return types.cast(checked_cast(value, types.widened(out.dtype)), out.dtype)


@translates(aten.empty.memory_format, aten.empty_strided, aten.empty_permuted, aten.zeros.default)
@translates(aten._efficientzerotensor.default)
def zeros(shape: Sizes, *strides: object, out: TensorType) -> Tensor:
    return full(shape, 0, out=out)


translates(aten.empty_like, aten.zeros_like, aten.zero)(partial(full_like, value=0))


@translates(aten.new_empty, aten.new_empty_strided, aten.new_zeros)
def new_zeros(x: Tensor, shape: Sizes, *strides: object, out: TensorType) -> Tensor:
    return zeros(shape, out=out)


@translates(aten.eye)
def eye(n: Integer, m: Integer | None = None, *, out: TensorType) -> Tensor:
    return ops.eye(n, m, dtype=out.dtype)


@translates(aten.arange)
def arange(*bounds: Real, out: TensorType) -> Tensor:
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(types.kind(types.dtype(x)) in "bi" for x in (start, stop, step)):
        return ops.arange(start, stop, step, dtype="int64")
    count: Integer | None = out.shape[0]
    if count is None:
        count = ops.ceil((stop - start) / step).astype("int64")
    if types.kind(out.dtype) == "i":
        start, step = checked_cast(start, "int64"), checked_cast(step, "int64")
    # Python's numbers are doubles, as in eager, unless the caller has turned 64 bits off.
    return start + step * ops.arange(count)


@translates(aten.range)
def closed_range(start: Real, stop: Real, step: Real = 1, *, out: Any) -> Tensor:
    return start + step * ops.arange(out.shape[0])


@translates(aten.linspace)
def linspace(start: Numeric, stop: Numeric, steps: int, *, out: TensorType) -> Tensor:
    dtype = types.widened(out.dtype)
    start, stop = (types.cast(types.cast(end, out.dtype), dtype) for end in (start, stop))
    if types.kind(dtype) == "i":
        start, stop, dtype = start.astype("float64"), stop.astype("float64"), "float64"
    if steps == 1:
        return start.reshape(1)
    step, order = torch_fn("divide", stop - start, steps - 1), ops.arange(steps)
    # Each half is counted from its own end, so that both ends are exact.
    from_start = start + step * order.astype(dtype)
    from_stop = stop - step * (steps - 1 - order).astype(dtype)
    return ops.where(order < steps // 2, from_start, from_stop)


def _triangle(rows: Integer, columns: Integer, diagonal: Integer, lower: bool) -> Tensor:
    offsets = ops.arange(columns) - ops.arange(rows)[:, None]
    return offsets <= diagonal if lower else offsets >= diagonal


def _register_triangle(name: str, lower: bool) -> None:
    @translates(getattr(aten, name))
    def keep(x: Tensor, diagonal: Integer) -> Tensor:
        return ops.where(_triangle(types.size(x, -2), types.size(x, -1), diagonal, lower), x, False)

    @translates(getattr(aten, f"{name}_indices"))
    def indices(rows: int, columns: int, diagonal: int) -> Tensor:
        return ops.argwhere(_triangle(rows, columns, diagonal, lower)).T


_register_triangle("tril", lower=True)
_register_triangle("triu", lower=False)


def _window(length: int, periodic: bool, shape: Callable[[Tensor], Tensor], dtype: str) -> Tensor:
    """Return ``shape(t)`` for `length` positions `t` from -1 to 1."""
    if length <= 1:
        return ops.ones(length, dtype)
    step = 2 / (length - 1 + periodic)
    return shape(ops.arange(length).astype(types.widened(dtype)) * step - 1)


@translates(aten.hamming_window)
def hamming_window(
    length: int, periodic: bool = True, alpha: float = 0.54, beta: float = 0.46, *, out: TensorType
) -> Tensor:
    return _window(length, periodic, lambda t: alpha + beta * ops.cos(math.pi * t), out.dtype)


translates(aten.hann_window)(partial(hamming_window, alpha=0.5, beta=0.5))


@translates(aten.blackman_window)
def blackman_window(length: int, periodic: bool = True, *, out: TensorType) -> Tensor:
    def shape(t: Tensor) -> Tensor:
        return 0.42 + 0.5 * ops.cos(math.pi * t) + 0.08 * ops.cos(2 * math.pi * t)

    return _window(length, periodic, shape, out.dtype)


@translates(aten.bartlett_window)
def bartlett_window(length: int, periodic: bool = True, *, out: TensorType) -> Tensor:
    return _window(length, periodic, lambda t: 1 - abs(t), out.dtype)


@translates(aten.kaiser_window)
def kaiser_window(
    length: int, periodic: bool = True, beta: float = 12.0, *, out: TensorType
) -> Tensor:
    def shape(t: Tensor) -> Tensor:
        peak = torch_fn("i0", types.cast(beta, types.widened(out.dtype)))
        return torch_fn("i0", beta * ops.sqrt(abs(1 - t * t))) / peak

    return _window(length, periodic, shape, out.dtype)
