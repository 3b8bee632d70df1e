"""Discrete Fourier transforms of symbolic tensors, as in `numpy.fft`.

A length may be symbolic. `norm` is "backward" (the default), "ortho" or "forward".
"""

from collections.abc import Callable, Sequence

from jaxlinker.ops.arrays import applied
from jaxlinker.ops.base import Tensor, TensorLike, named
from jaxlinker.ops.shape import Axes, as_axes, as_lengths

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "ifft", "ifft2", "ifftn", "ifftshift", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_DOC = """The symbolic form of `numpy.fft.{name}`.

Args:
    a: The array to transform.
    {lengths}: The length of the signal, to which it is cut or padded with zeros.
    {axes}: Where to transform.
    norm: "backward", "ortho" or "forward": which direction divides by the length.

Examples:
    >>> jl.fft.{name}(jl.tensor("x", "float32", (None, 8))).ndim
    2
"""


def _transform(
    kind: str, a: TensorLike, lengths: Sequence[TensorLike], axes: Axes | None, norm: str | None
) -> Tensor:
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f'norm must be "backward", "ortho" or "forward", got {norm!r}')
    return applied(kind, a, *lengths, axes=None if axes is None else as_axes(axes), norm=norm)


def _along_one(kind: str) -> Callable[..., Tensor]:
    def transform(
        a: TensorLike, n: TensorLike | None = None, axis: int = -1, norm: str | None = None
    ) -> Tensor:
        return _transform(kind, a, [] if n is None else [n], axis, norm)

    return named(transform, kind, _DOC.format(name=kind, lengths="n", axes="axis"))


def _along_several(name: str) -> Callable[..., Tensor]:
    default = (-2, -1) if name.endswith("2") else None

    def transform(
        a: TensorLike,
        s: TensorLike | None = None,
        axes: Axes | None = default,
        norm: str | None = None,
    ) -> Tensor:
        return _transform(name[:-1], a, [] if s is None else as_lengths(s), axes, norm)

    return named(transform, name, _DOC.format(name=name, lengths="s", axes="axes"))


fft, ifft, rfft, irfft = map(_along_one, ["fft", "ifft", "rfft", "irfft"])
fft2, ifft2, rfft2, irfft2 = map(_along_several, ["fft2", "ifft2", "rfft2", "irfft2"])
fftn, ifftn, rfftn, irfftn = map(_along_several, ["fftn", "ifftn", "rfftn", "irfftn"])


def fftshift(x: TensorLike, axes: Axes | None = None) -> Tensor:
    """Move the frequency zero to the middle.

    Args:
        x: A spectrum.
        axes: The axes to shift, or None for all.

    Examples:
        >>> print(jl.function([], jl.fft.fftshift([0, 1, -1]))())
        [-1  0  1]
    """
    return applied("fftshift", x, axes=None if axes is None else as_axes(axes))


def ifftshift(x: TensorLike, axes: Axes | None = None) -> Tensor:
    """Undo `fftshift`.

    Args:
        x: A spectrum with the frequency zero in the middle.
        axes: The axes to shift, or None for all.

    Examples:
        >>> print(jl.function([], jl.fft.ifftshift([-1, 0, 1]))())
        [ 0  1 -1]
    """
    return applied("ifftshift", x, axes=None if axes is None else as_axes(axes))


def fftfreq(n: TensorLike, d: TensorLike = 1.0) -> Tensor:
    """Return the frequencies of the elements of `fft`.

    Args:
        n: The length of the signal.
        d: The spacing of its samples.

    Examples:
        >>> print(jl.function([], jl.fft.fftfreq(4, 0.25))())
        [ 0.  1. -2. -1.]
    """
    return applied("fftfreq", d, n)


def rfftfreq(n: TensorLike, d: TensorLike = 1.0) -> Tensor:
    """Return the frequencies of the elements of `rfft`.

    Args:
        n: The length of the signal.
        d: The spacing of its samples.

    Examples:
        >>> print(jl.function([], jl.fft.rfftfreq(4, 0.25))())
        [0. 1. 2.]
    """
    return applied("rfftfreq", d, n)
