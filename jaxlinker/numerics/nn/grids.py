"""Reading images between their pixels."""

import itertools
import math

import jax
import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics.nn.dense import working_dtype
from jaxlinker.numerics.nn.resize import cubic


def sample(x: Array, grid: Array, *, method: str, padding: str, align_corners: bool) -> Array:
    """``torch.nn.functional.grid_sample``. A point's coordinates start with the last axis."""
    points, lengths = grid.astype(working_dtype(grid)), x.shape[2:]
    along_axes = [
        _taps(points[..., -1 - axis], length, method, padding, align_corners)
        for axis, length in enumerate(lengths)
    ]
    read = jax.vmap(lambda image, *index: image[:, *index])
    total = jnp.zeros((*x.shape[:2], *grid.shape[1:-1]), points.dtype)
    for corner in itertools.product(*along_axes):
        positions, weights = zip(*corner)
        inside = math.prod((p >= 0) & (p < n) for p, n in zip(positions, lengths)) > 0
        values = read(
            x, *(jnp.clip(p.astype("int32"), 0, n - 1) for p, n in zip(positions, lengths))
        )
        total += jnp.where(inside[:, None], values, 0) * math.prod(weights)[:, None]
    return total.astype(x.dtype)


def _taps(
    coordinate: Array, length: int, method: str, padding: str, align_corners: bool
) -> list[tuple[Array, Array]]:
    """Return the positions that points read along one axis, with their weights."""
    if align_corners:
        position = (coordinate + 1) * ((length - 1) / 2)
    else:
        position = (coordinate + 1) * (length / 2) - 0.5
    if method == "cubic":
        near = [jnp.floor(position) + offset for offset in range(-1, 3)]
        distances = [position - p if i < 2 else p - position for i, p in enumerate(near)]
        padded = [_padded(p, length, padding, align_corners) for p in near]
        return list(zip(padded, map(cubic, distances)))
    position = _padded(position, length, padding, align_corners)
    if method == "nearest":
        return [(jnp.round(position), jnp.ones_like(position))]
    left = jnp.floor(position)
    return [(left, left + 1 - position), (left + 1, position - left)]


def _padded(position: Array, length: int, padding: str, align_corners: bool) -> Array:
    if padding == "zeros":
        return position
    low, span = (0, length - 1) if align_corners else (-0.5, length)
    if padding == "reflection" and span:
        folded = jnp.abs(position - low) % (2 * span)
        position = jnp.where(folded > span, 2 * span - folded, folded) + low
    # Not jnp.clip, whose derivative on the border is one half. A NaN goes to zero.
    return jnp.where(position > 0, jnp.where(position < length - 1, position, length - 1), 0)
