"""Convolution of arrays of any rank."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import signal

from jaxlinker.numerics import varying
from jaxlinker.numerics.cpu.device import on_cpu

_Offset = tuple[Array | np.ndarray, ...]


def convolve(x: Array, kernel: Array, *, full: bool, fft: bool = False) -> Array:
    """The "full" or else the "valid" convolution, in the promoted dtype.

    Summed directly, an infinity or a NaN reaches only the entries that it contributes to.
    """
    dtype = jnp.result_type(x, kernel)
    x, kernel = sorted((jnp.asarray(x, dtype), jnp.asarray(kernel, dtype)), key=lambda a: -a.size)
    if kernel.size == 0:
        raise ValueError("cannot convolve an empty array")
    if not full and any(n < k for n, k in zip(x.shape, kernel.shape)):
        raise ValueError(
            "for 'valid' mode, one array must be at least as large as the other in every "
            f"dimension; got shapes {x.shape} and {kernel.shape}"
        )
    inexact = jnp.issubdtype(dtype, jnp.inexact)
    if fft:
        wide = jnp.result_type(dtype, np.float32) if inexact else float
        x, kernel = x.astype(wide), kernel.astype(wide)
        result = signal.fftconvolve(x, kernel, "full" if full else "valid")
        return (result if inexact else result.round()).astype(dtype)
    # The CPU runs a loop of shifted sums faster than XLA's convolution of one channel.
    if inexact and not on_cpu():
        padding = [(k - 1, k - 1) if full else (0, 0) for k in kernel.shape]
        operands = x[None, None], jnp.flip(kernel)[None, None]
        return lax.conv_general_dilated(*operands, [1] * x.ndim, padding, precision="highest")[0, 0]
    return _full(x, kernel) if full else _valid(x, jnp.flip(kernel))


def _offsets(shape: tuple[int, ...]) -> _Offset:
    """Return every index into an array of `shape`, as one vector for each axis."""
    return tuple(np.indices(shape, np.int32).reshape(len(shape), -1))


def _window(x: Array, offset: _Offset, shape: tuple[int, ...]) -> Array:
    return lax.dynamic_slice(x, offset, shape, allow_negative_indices=False)


def _full(x: Array, kernel: Array) -> Array:
    def add(total: Array, tap: tuple[_Offset, Array]) -> tuple[Array, None]:
        offset, weight = tap
        window = _window(total, offset, x.shape) + weight * x
        return lax.dynamic_update_slice(total, window, offset, allow_negative_indices=False), None

    zeros = jnp.zeros([n + k - 1 for n, k in zip(x.shape, kernel.shape)], x.dtype)
    return varying.scan(add, zeros, (_offsets(kernel.shape), kernel.ravel()))[0]


def _valid(x: Array, weights: Array) -> Array:
    shape = tuple(n - k + 1 for n, k in zip(x.shape, weights.shape))

    # Without the checkpoints, reverse mode would store every window.
    @jax.checkpoint
    def term(offset: _Offset, weight: Array) -> Array:
        return weight * _window(x, offset, shape)

    @jax.checkpoint
    def entry(offset: _Offset) -> Array:
        return (_window(x, offset, weights.shape) * weights).sum(dtype=x.dtype)

    if math.prod(shape) < weights.size:
        return lax.map(entry, _offsets(shape)).reshape(shape)
    taps = _offsets(weights.shape), weights.ravel()
    return varying.scan(lambda y, tap: (y + term(*tap), None), jnp.zeros(shape, x.dtype), taps)[0]
