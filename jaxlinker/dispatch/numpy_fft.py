"""``numpy.fft`` on JAX arrays. Every input but the first is a length, known at compile time."""

from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index

from jaxlinker.lowering.values import as_shape
from jaxlinker.numerics.linalg.stacks import promote
from jaxlinker.numerics.nn.dense import working_dtype


def _transform(
    kind: str, x: Array, *given: np.ndarray, axes: tuple[int, ...] | None, norm: str | None
) -> Array:
    """Transform one axis after another, as NumPy does. XLA takes at most three at once."""
    (x,), asked = promote(x), as_shape(given)
    x = x.astype(working_dtype(x))
    if axes is None:
        axes = tuple(range(-len(asked) if given else -x.ndim, 0))
    if given and len(asked) != len(axes):
        raise ValueError(f"got {len(asked)} lengths for {len(axes)} axes")
    if kind == "rfft" and x.dtype.kind == "c":
        raise TypeError(f"rfft takes real numbers, got {x.dtype}")
    rest = {"rfft": "fft", "irfft": "ifft"}.get(kind, kind)
    kinds = [*[rest] * (len(axes) - 1), kind]
    steps = list(zip(kinds, axes, asked or [None] * len(axes)))
    for name, axis, n in steps if kind == "irfft" else reversed(steps):
        length = x.shape[normalize_axis_index(axis, x.ndim)]
        n = length if n == -1 else n
        if (count := (2 * (length - 1) if name == "irfft" else length) if n is None else n) < 1:
            raise ValueError(f"Invalid number of FFT data points ({count}) specified.")
        x = getattr(jnp.fft, name)(x, n, axis, norm)
    return x


def _frequencies(is_real: bool, spacing: Array, count: np.ndarray) -> Array:
    (n,) = as_shape([count])
    if n < 1:
        raise ValueError(f"the number of points must be positive, got {n}")
    steps = jnp.arange(n // 2 + 1) if is_real else (jnp.arange(n) + n // 2) % n - n // 2
    return steps.astype(float) / (spacing * n)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    **{kind: partial(_transform, kind) for kind in ("fft", "ifft", "rfft", "irfft")},
    "fftshift": jnp.fft.fftshift,
    "ifftshift": jnp.fft.ifftshift,
    "fftfreq": partial(_frequencies, False),
    "rfftfreq": partial(_frequencies, True),
}
