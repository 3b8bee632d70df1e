"""``lax.conv_general_dilated``, in the forms that XLA's CPU backend runs fastest.

Images have their channels last, and kernels their input and output channels. A tap is one spatial
position of a kernel.
"""

from __future__ import annotations

import math
from functools import reduce
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics.nn.bilinear import Shapes
from jaxlinker.numerics.nn.dense import precision
from jaxlinker.numerics.nn.windows import shifted

_MAX_TAPS, _MAX_MULTIPLIER = 64, 8
# Eigen reads a dilated image slowly unless a pixel's channels fill a SIMD vector.
_PACKET = 8


class Geometry(NamedTuple):
    """The parameters of ``lax.conv_general_dilated``. The first four are in its order."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    groups: int
    tf32: bool

    def reaches(self, kernel: tuple[int, ...]) -> list[int]:
        """Return how far a kernel's last tap lies from its first, along each axis."""
        return [step * (n - 1) for step, n in zip(self.rhs_dilation, kernel)]

    def fitted(self, shapes: Shapes) -> Geometry:
        """End the padding where the last window does, which may cut the image."""
        axes = zip(shapes[0][1:], self.reaches(shapes[1]), shapes[2][1:], *self[:3])
        padding = (
            (low, (windows - 1) * stride + reach - (length - 1) * lhs_dilation - low)
            for length, reach, windows, stride, (low, _), lhs_dilation in axes
        )
        return self._replace(padding=tuple(padding))

    def padded(self, image: Array) -> Array:
        widths = [(*padding, step - 1) for padding, step in zip(self.padding, self.lhs_dilation)]
        return lax.pad(image, np.zeros((), image.dtype), [(0, 0, 0), *widths, (0, 0, 0)])

    def tap_inputs(self, image: Array, kernel: tuple[int, ...]) -> list[Array]:
        """Return for each tap of a kernel the pixels of the padded image that it meets."""
        return shifted(self.padded(image), kernel[:-2], self.stride, self.rhs_dilation)


def plain(image: Array, kernel: Array, geometry: Geometry) -> Array:
    """Return the correlation as XLA's own operation."""
    spatial = "XYZ"[: image.ndim - 2]
    layout = f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"
    return lax.conv_general_dilated(
        image, kernel, *geometry[:4], layout, geometry.groups, precision=precision(geometry.tf32)
    )


def correlate(image: Array, kernel: Array, geometry: Geometry) -> Array:
    """Return the same as `plain`, by the fastest form for this kernel's shape."""
    if _is_depthwise(kernel.shape, geometry):
        return _depthwise(_for_each_output(image, kernel.shape), kernel, geometry)
    if geometry.groups == 1 and math.prod(kernel.shape[:-2]) == 1:
        return _one_by_one(image, kernel, geometry)
    return plain(image, kernel, geometry if kernel.shape[-2] < _PACKET else _for_eigen(geometry))


def kernel_gradient(
    image: Array, result: Array, shape: tuple[int, ...], geometry: Geometry
) -> Array:
    """Return the gradient of a kernel, given that of the result. The geometry must be fitted."""
    if _is_depthwise(shape, geometry):
        return _depthwise_kernel_gradient(_for_each_output(image, shape), result, shape, geometry)
    if geometry.groups > 1:
        alone = geometry._replace(groups=1)
        part = (*shape[:-1], shape[-1] // geometry.groups)
        stacks = [
            jnp.moveaxis(x.reshape(*x.shape[:-1], geometry.groups, -1), -2, 0)
            for x in (image, result)
        ]
        found = lax.map(lambda pair: kernel_gradient(pair[0], pair[1], part, alone), stacks)
        return jnp.moveaxis(found, 0, -2).reshape(shape)
    if math.prod(shape[:-2]) == 1:
        (pixels,) = geometry.tap_inputs(image, shape)
        left, right = (lax.collapse(x, 0, -1) for x in (pixels, result))
        return jnp.matmul(left.T, right, precision=precision(geometry.tf32)).reshape(shape)
    # The batch and the channels trade places. Inside a loop XLA would not transpose them itself,
    # and would take a kernel that is 30 times slower.
    swapped = geometry._replace(stride=geometry.rhs_dilation, rhs_dilation=geometry.stride)
    found = plain(image.swapaxes(0, -1), jnp.moveaxis(result, 0, -2), _for_eigen(swapped))
    return jnp.moveaxis(found, 0, -2)


def _one_by_one(image: Array, kernel: Array, geometry: Geometry) -> Array:
    """A 1x1 convolution as a matrix product, before or after striding, whichever is less work."""

    def mixed(x: Array) -> Array:
        return jnp.dot(x, kernel.reshape(kernel.shape[-2:]), precision=precision(geometry.tf32))

    def placed(x: Array) -> Array:
        return geometry.tap_inputs(x, kernel.shape)[0]

    return placed(mixed(image)) if max(geometry.lhs_dilation) > 1 else mixed(placed(image))


def _for_eigen(geometry: Geometry) -> Geometry:
    """Return the same correlation with every distance along the first of two axes doubled.

    XLA leaves dilated images to Eigen, which is two to ten times as fast as YNNPACK. No product is
    added, and unlike a compiler option this holds inside a caller's ``jax.jit``. Other ranks, and
    images that are already dilated, go to Eigen as they are.
    """
    if geometry.lhs_dilation != (1, 1):
        return geometry
    (low, high), across = geometry.padding
    stride, gaps = ((2 * down, along) for down, along in (geometry.stride, geometry.rhs_dilation))
    padding = (2 * low, 2 * high), across
    return geometry._replace(stride=stride, padding=padding, lhs_dilation=(2, 1), rhs_dilation=gaps)


def _is_depthwise(kernel: tuple[int, ...], geometry: Geometry) -> bool:
    """Whether each output reads one channel, with few taps, and few outputs read the same one."""
    *taps, inputs, outputs = kernel
    is_small = math.prod(taps) <= _MAX_TAPS and outputs <= _MAX_MULTIPLIER * geometry.groups
    return geometry.groups > 1 and inputs == 1 and is_small


def _for_each_output(image: Array, kernel: tuple[int, ...]) -> Array:
    return jnp.repeat(image, kernel[-1] // image.shape[-1], -1)


def _depthwise(image: Array, kernel: Array, geometry: Geometry) -> Array:
    """Add up shifted images, which is ten or more times as fast as XLA's grouped convolution."""
    taps = kernel.reshape(-1, *[1] * (image.ndim - 1), kernel.shape[-1])
    terms = map(jnp.multiply, geometry.tap_inputs(image, kernel.shape), taps)
    if max(geometry.lhs_dilation) > 1:  # An infinite weight must not make NaN of the gaps.
        pixels = geometry.tap_inputs(jnp.ones((1, *image.shape[1:-1], 1), bool), kernel.shape)
        terms = map(lambda at, x: jnp.where(at, x, 0), pixels, terms)
    return reduce(jnp.add, terms)


def _depthwise_kernel_gradient(
    image: Array, result: Array, shape: tuple[int, ...], geometry: Geometry
) -> Array:
    """Sum row by row, since a reduction would first store the shifted image of every tap."""
    padded, height = geometry.padded(image), geometry.reaches(shape)[0] + 1
    down = geometry.rhs_dilation[0], *geometry.stride[1:]

    def products(row: Array | int) -> list[Array]:
        band = lax.dynamic_slice_in_dim(padded, row * geometry.stride[0], height, 1)
        own = lax.dynamic_slice_in_dim(result, row, 1, 1)
        return [x * own for x in shifted(band, (1, *shape[1:-2]), down, geometry.rhs_dilation)]

    def add_row(row: Array, sums: list[Array]) -> list[Array]:
        return list(map(jnp.add, sums, products(row)))

    sums = lax.fori_loop(1, result.shape[1], add_row, products(0))
    return jnp.stack([x.sum((0, *range(2, x.ndim - 1))) for x in sums], 1).reshape(shape)
