"""Fourier transforms."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from pytensor.tensor.fft import IRFFTOp, RFFTOp
from pytensor.tensor.fourier import Fourier

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import cast


def _inexact(a: Array) -> Array:
    return cast(a, np.result_type(a.dtype, np.float32) if a.dtype.kind in "fc" else np.float64)


def _lengths(a: Array, requested: Sequence[int]) -> list[tuple[int, int]]:
    """Return each transformed axis with its length, for which -1 means the array's own."""
    if len(requested) > a.ndim:
        raise IndexError(f"cannot transform {len(requested)} axes of an array of shape {a.shape}")
    axes = range(-len(requested), 0)
    return [(axis, _points(a.shape[axis] if n == -1 else n)) for axis, n in zip(axes, requested)]


def _points(n: int) -> int:
    if n < 1:
        raise ValueError(f"Invalid number of FFT data points ({n}) specified.")
    return n


def _rfft(a: Array, shape: np.ndarray) -> Array:
    *others, (_, last) = _lengths(a, shape.tolist())
    spectrum = jnp.fft.rfft(_inexact(a), last)
    for axis, n in others:
        spectrum = jnp.fft.fft(spectrum, n, axis)
    return jnp.stack([spectrum.real, spectrum.imag], -1)


def _irfft(a: Array, shape: np.ndarray) -> Array:
    a = _inexact(a)
    spectrum = lax.complex(a[..., 0], a[..., 1])
    *others, (_, last) = _lengths(spectrum, shape.tolist())
    for axis, n in others:
        spectrum = jnp.fft.ifft(spectrum, n, axis)
    return jnp.fft.irfft(spectrum, last) * math.prod(shape.tolist())


jax_funcify.register(RFFTOp, lambda op: Lowering(_rfft, static=[1]))
jax_funcify.register(IRFFTOp, lambda op: Lowering(_irfft, static=[1]))


@jax_funcify.register(Fourier)
def lower_fourier(op: Fourier) -> Lowering:
    def fourier(a: Array, n: np.ndarray, axis: np.ndarray) -> Array:
        return jnp.fft.fft(_inexact(a), _points(int(n)), range(a.ndim)[int(axis)])

    return Lowering(fourier, static=[1, 2])
