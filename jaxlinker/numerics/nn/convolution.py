"""Convolutions of images whose channels come first."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics.nn.dense import precision, working_dtype


def convolve(
    x: Array,
    weight: Array,
    *bias: Array,
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    groups: int,
    output_padding: tuple[int, ...] | None,
    tf32: bool,
) -> Array:
    """``torch.convolution``, which is transposed if it has `output_padding`."""
    sides, spread = [(n, n) for n in padding], (1,) * len(stride)
    if output_padding is not None:
        reaches = [step * (n - 1) for step, n in zip(dilation, weight.shape[2:])]
        sides = [(r - p, r - p + extra) for r, p, extra in zip(reaches, padding, output_padding)]
        weight, stride, spread = _adjoint(weight, groups), spread, stride
    # A GPU accumulates in float32 by itself.
    dtype = working_dtype(x) if jax.default_backend() == "cpu" else x.dtype
    # XLA's CPU kernels want the channels last. Between layers the transposes cancel.
    spatial = "XYZ"[: len(stride)]
    result = lax.conv_general_dilated(
        jnp.moveaxis(x, 1, -1).astype(dtype),
        jnp.moveaxis(weight, (1, 0), (-2, -1)).astype(dtype),
        stride,
        sides,
        spread,
        dilation,
        (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        groups,
        precision=precision(tf32),
    )
    return jnp.moveaxis(result + bias[0] if bias else result, -1, 1).astype(x.dtype)


def _adjoint(weight: Array, groups: int) -> Array:
    """Return the weights with which a plain convolution does what a transposed one would."""
    inputs, outputs, *kernel = weight.shape
    grouped = weight.reshape(groups, inputs // groups, outputs, *kernel).swapaxes(1, 2)
    flat = grouped.reshape(groups * outputs, inputs // groups, *kernel)
    return jnp.flip(flat, range(2, weight.ndim))
