"""Discrete Fourier transforms."""

from typing import Any

import torch

from jaxlinker.ops import Tensor
from jaxlinker.ops.fourier import Fourier
from jaxlinker.torch.translate.registry import translates

aten = torch.ops.aten


def _transform(kind: str, dims: list[int], normalization: int) -> Fourier:
    """ATen numbers the divisors 1, sqrt(n) and n. NumPy names the direction that divides by n."""
    norms = ["backward", "ortho", "forward"]
    return Fourier(kind, tuple(dims), (norms[::-1] if kind[0] == "i" else norms)[normalization])


@translates(aten._fft_c2c)
def complex_to_complex(x: Tensor, dims: list[int], normalization: int, forward: bool) -> Tensor:
    return _transform("fft" if forward else "ifft", dims, normalization)(x)


@translates(aten._fft_r2c)
def real_to_complex(x: Tensor, dims: list[int], normalization: int, onesided: bool) -> Tensor:
    return _transform("rfft" if onesided else "fft", dims, normalization)(x)


@translates(aten._fft_c2r)
def complex_to_real(x: Tensor, dims: list[int], normalization: int, length: Any) -> Tensor:
    return _transform("irfft", dims, normalization)(x, length)
