"""Resizing images, one axis at a time.

The positions to read and their weights are worked out on the host, in the dtype in which PyTorch
does that, so that both round to the same side.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlinker.numerics.nn.dense import working_dtype

Distances = TypeVar("Distances", Array, np.ndarray)


def cubic(distance: Distances, slope: float = -0.75) -> Distances:
    """Return Keys' cubic kernel, which has `slope` at distance one, for distances up to two."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = ((slope * distance - 5 * slope) * distance + 8 * slope) * distance - 4 * slope
    return near * (distance <= 1) + far * (distance > 1)


# The radius and the filter of each method with ``antialias=True``.
_ANTIALIASED: dict[str, tuple[int, Callable[[np.ndarray], np.ndarray]]] = {
    "linear_aa": (1, lambda distance: 1 - distance),
    "cubic_aa": (2, lambda distance: cubic(distance, -0.5)),
    "lanczos_aa": (3, lambda distance: np.sinc(distance) * np.sinc(distance / 3)),
}


def resize(
    x: Array,
    lengths: Sequence[int],
    *,
    method: str,
    scales: Sequence[float | None],
    align_corners: bool,
) -> Array:
    """``torch.nn.functional.interpolate``."""
    in_bytes = x.dtype == np.uint8 and not method.startswith("nearest")
    real: type[np.floating] = np.float64 if x.dtype == np.float64 or in_bytes else np.float32
    result = x
    for axis, new, scale in reversed(list(zip(range(-len(lengths), 0), lengths, scales))):
        old = x.shape[axis]
        # PyTorch's kernel for small images ignores the scale where the lengths are this simple.
        is_small_image = len(lengths) == 2 and sum(lengths) <= 128
        if method == "nearest" and is_small_image and new in (old, 2 * old):
            scale = None
        if align_corners:
            step = real(old - 1) / real(new - 1) if new > 1 else real(0)
        else:
            step = real(1 / scale) if scale else real(old) / real(new)
        numbers = np.arange(new, dtype=real)
        if method.startswith("nearest"):
            source = step * (numbers + real(0.5 * (method == "nearest_exact")))
            result = jnp.take(result, np.minimum(source.astype(int), old - 1), axis)
        elif new != old or (method == "cubic" and not in_bytes):
            taps = _antialiased_taps if method in _ANTIALIASED else _interpolating_taps
            positions, weights = taps(method, numbers, step, old, align_corners)
            weigh = _weigh_bytes if in_bytes else _weigh
            result = weigh(result, positions.clip(0, old - 1), weights.astype(real), axis)
    return result.astype(x.dtype)


def _weigh(x: Array, positions: np.ndarray, weights: np.ndarray, axis: int) -> Array:
    read = jnp.take(x.astype(working_dtype(x)), positions, axis)
    return (read * weights.reshape(weights.shape + (1,) * (-axis - 1))).sum(axis, dtype=read.dtype)


def _weigh_bytes(x: Array, positions: np.ndarray, weights: np.ndarray, axis: int) -> Array:
    """Interpolate uint8 in PyTorch's fixed point, in which the largest weight fits an int16."""
    # At a border, the weights of one pixel are added up before they are rounded.
    repeats = np.diff(positions, append=-1) == 0
    for tap in range(1, positions.shape[1]):
        weights[:, tap] += weights[:, tap - 1] * repeats[:, tap - 1]
    bits = next((n for n in range(22) if weights.max() * 2 ** (n + 1) + 0.5 >= 2**15), 22)
    whole = np.where(repeats, 0, weights * 2**bits + np.copysign(0.5, weights)).astype("int32")
    total = _weigh(x.astype("int32"), positions, whole, axis)
    return jnp.clip((total + 2**bits // 2) >> bits, 0, 255).astype("uint8")


def _interpolating_taps(
    method: str, numbers: np.ndarray, step: np.floating, length: int, align_corners: bool
) -> tuple[np.ndarray, np.ndarray]:
    source = step * numbers if align_corners else step * (numbers + 0.5) - 0.5
    source = (np.maximum(source, 0) if method == "linear" else source)[:, None]
    left = np.minimum(np.floor(source), length - 1)
    offsets = np.arange(2) if method == "linear" else np.arange(-1, 3)
    distance = np.abs(np.clip(source - left, 0, 1) - offsets)
    return left.astype(int) + offsets, 1 - distance if method == "linear" else cubic(distance)


def _antialiased_taps(
    method: str, numbers: np.ndarray, step: Any, length: int, align_corners: bool
) -> tuple[np.ndarray, np.ndarray]:
    radius, kernel = _ANTIALIASED[method]
    stretch = max(step, 1)
    centres = step * (numbers[:, None] + 0.5)
    starts = np.maximum((centres - radius * stretch + 0.5).astype(int), 0)
    ends = np.minimum((centres + radius * stretch + 0.5).astype(int), length)
    positions = starts + np.arange(2 * math.ceil(radius * stretch) + 1)
    distance = np.abs(positions - centres + 0.5) / stretch
    weights = np.where((positions < ends) & (distance < radius), kernel(distance), 0)
    totals = weights.sum(1, keepdims=True)
    return np.minimum(positions, ends - 1), weights / np.where(totals == 0, 1, totals)
