"""Discrete Fourier transforms."""

from dataclasses import dataclass

from jaxlinker.ops.base import Op


@dataclass(frozen=True)
class Fourier(Op):
    """The transform over `axes`, scaled as NumPy's `norm` says.

    `kind` is "fft", "ifft", "rfft" or "irfft". The last two keep half of the spectrum along the
    last of the axes, and "irfft" has the length of the signal along it as a second input.
    """

    kind: str
    axes: tuple[int, ...]
    norm: str = "backward"
