"""Convolutions of images whose channels come first, and their gradients as further convolutions."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics.cpu import correlation
from jaxlinker.numerics.cpu.correlation import Geometry
from jaxlinker.numerics.cpu.device import on_cpu, tunable
from jaxlinker.numerics.cpu.fusion import as_residual, pinned
from jaxlinker.numerics.nn.bilinear import Shapes, bilinear
from jaxlinker.numerics.nn.dense import working_dtype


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
    # A GPU accumulates in float32 by itself.
    dtype = working_dtype(x) if on_cpu() else x.dtype
    # XLA's CPU kernels want the channels last. Between layers the transposes cancel.
    image = jnp.moveaxis(x, 1, -1).astype(dtype)
    kernel = jnp.moveaxis(weight, (1, 0), (-2, -1)).astype(dtype)
    sides, ones = tuple((n, n) for n in padding), (1,) * len(stride)
    geometry = Geometry(stride, sides, ones, dilation, groups, tf32)
    if output_padding is not None:
        reaches = geometry.reaches(kernel.shape)
        sides = tuple((r - p, r - p + more) for r, p, more in zip(reaches, padding, output_padding))
        kernel = _adjoint(kernel, groups)
        geometry = geometry._replace(stride=ones, padding=sides, lhs_dilation=stride)
    plain = partial(correlation.plain, image, kernel, geometry)
    if tunable(image, kernel) and (output := jax.eval_shape(plain)).size:
        shapes = image.shape, kernel.shape, output.shape
        geometry = geometry.fitted(shapes)
        result = _convolution.bind(image, kernel, wanted=2, shapes=shapes, geometry=geometry)
        # A depthwise one is a sum of shifted images, which XLA would repeat for each reader.
        result = as_residual(result) if groups > 1 else result
    else:
        result = plain()
    return jnp.moveaxis(result + bias[0] if bias else result, -1, 1).astype(x.dtype)


def _adjoint(kernel: Array, groups: int) -> Array:
    """Return the kernel of the transposed convolution."""
    *taps, inputs, outputs = kernel.shape
    grouped = kernel.reshape(*taps, inputs, groups, outputs // groups).swapaxes(-1, -3)
    return jnp.flip(grouped.reshape(*taps, outputs // groups, groups * inputs), range(len(taps)))


def _forward(image: Array, kernel: Array, shapes: Shapes, geometry: Geometry) -> Array:
    return correlation.correlate(image, kernel, geometry)


def _image_gradient(kernel: Array, result: Array, shapes: Shapes, geometry: Geometry) -> Array:
    axes = zip(geometry.reaches(kernel.shape), geometry.padding)
    sides = tuple((reach - low, reach - high) for reach, (low, high) in axes)
    back = geometry._replace(
        stride=geometry.lhs_dilation, padding=sides, lhs_dilation=geometry.stride
    )
    found = correlation.correlate(result, _adjoint(kernel, geometry.groups), back)
    return pinned(found) if geometry.groups > 1 and jnp.isrealobj(found) else found


def _kernel_gradient(image: Array, result: Array, shapes: Shapes, geometry: Geometry) -> Array:
    return correlation.kernel_gradient(image, result, shapes[1], geometry)


_convolution = bilinear("convolution", (_image_gradient, _kernel_gradient, _forward), stacks=(0, 2))
