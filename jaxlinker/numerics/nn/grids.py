"""``grid_sample``: interpolating images at given points."""

import math
import operator
from functools import reduce

import jax
import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics.nn.dense import working_dtype
from jaxlinker.numerics.nn.resize import cubic


def sample(x: Array, grid: Array, *, method: str, padding: str, align_corners: bool) -> Array:
    """``torch.nn.functional.grid_sample``. A point's coordinates start with the last axis."""
    lengths, places = x.shape[2:], grid.shape[1:-1]
    # The points get one axis, since sums over arrays of seven or eight can crash JAX 0.10.
    points = grid.astype(working_dtype(grid)).reshape(grid.shape[0], math.prod(places), len(places))
    index, weights, inside = [], [], []
    for axis, length in enumerate(lengths):
        # Each axis of the image gets an axis of taps, after that of the points.
        coordinate = points[..., -1 - axis, None]
        taps = _taps(coordinate, length, method, padding, align_corners)
        others = [-1 - other for other in range(len(lengths)) if other != axis]
        position, weight = (jnp.expand_dims(y, others) for y in taps)
        index.append(jnp.clip(position.astype("int32"), 0, length - 1))
        weights.append(weight)
        inside.append((position >= 0) & (position < length))
    values = jax.vmap(lambda image, *index: image[:, *index])(x, *index)
    terms = jnp.where(reduce(operator.and_, inside)[:, None], values, 0)
    total = (terms * reduce(operator.mul, weights)[:, None]).sum(tuple(range(-len(lengths), 0)))
    return total.astype(x.dtype).reshape(*x.shape[:2], *places)


def _taps(
    coordinate: Array, length: int, method: str, padding: str, align_corners: bool
) -> tuple[Array, Array]:
    """Return the positions that points read along one axis, and their weights, in the last axis."""
    if align_corners:
        position = (coordinate + 1) * ((length - 1) / 2)
    else:
        position = (coordinate + 1) * (length / 2) - 0.5
    if method != "cubic":
        position = _padded(position, length, padding, align_corners)
    if method == "nearest":
        return jnp.round(position), jnp.ones_like(position)
    offsets = jnp.arange(-1, 3) if method == "cubic" else jnp.arange(2)
    near = jnp.floor(position) + offsets.astype(position.dtype)
    distance = jnp.where(offsets > 0, near - position, position - near)
    if method == "cubic":
        return _padded(near, length, padding, align_corners), cubic(distance)
    return near, 1 - distance


def _padded(position: Array, length: int, padding: str, align_corners: bool) -> Array:
    if padding == "zeros":
        return position
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding == "reflection" and span:
        folded = jnp.abs(position - low) % (2 * span)
        position = jnp.where(folded > span, 2 * span - folded, folded) + low
    # Not jnp.clip, whose derivative on the border is one half. A NaN goes to zero.
    return jnp.where(position > 0, jnp.where(position < length - 1, position, length - 1), 0)
