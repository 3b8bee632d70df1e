"""Products in which each group of rows has its own matrix, as in a mixture of experts.

On the CPU ``lax.ragged_dot`` multiplies all rows by every matrix, and masks. Here a loop takes the
rows in tiles, so the work is that of the chosen experts, and the others' weights are never read.
"""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics import varying
from jaxlinker.numerics.nn.bilinear import Shapes, bilinear
from jaxlinker.numerics.nn.dense import product, working_dtype


def grouped(a: Array, b: Array, ends: Array, *, transposed: bool, tf32: bool) -> Array:
    """Return a product for each group of rows of `a`. Rows after the last of `ends` give zeros.

    If `b` is a stack of matrices, perhaps `transposed`, group ``i`` is multiplied by ``b[i]``. If
    it has rows like `a`, the result is the stack of ``a[group].T @ b[group]``.
    """
    shapes: Shapes
    if b.ndim == 2:
        wanted, shapes = 1, (a.shape, (len(ends), a.shape[1], b.shape[1]), b.shape)
    elif transposed:
        wanted, shapes = 0, ((a.shape[0], b.shape[1]), b.shape, a.shape)
        a, b = b, a
    else:
        wanted, shapes = 2, (a.shape, b.shape, (a.shape[0], b.shape[2]))
    if any(n == 0 for shape in shapes for n in shape):
        return jnp.zeros(shapes[wanted], a.dtype)
    return _grouped.bind(*varying.alike((a, b, ends)), wanted=wanted, shapes=shapes, tf32=tf32)


def _tile_height(shapes: Shapes) -> int:
    """Balance the rows that a group's last tile wastes against reading a matrix for each tile."""
    rows, groups = shapes[0][0], shapes[1][0]
    if not isinstance(rows, int):
        return 32
    return min(rows, 8 * math.ceil(math.sqrt(rows / groups)))


def _over_tiles(
    step: Callable[..., Array], start: Array, ends: Array, rows: int, height: int
) -> Array:
    """Fold ``step(result, group, first row, which rows are the group's)`` over the tiles."""
    ends = lax.cummax(jnp.clip(ends, 0, jnp.asarray(rows)).astype("int32"))
    lengths = jnp.diff(ends, prepend=jnp.zeros(1, "int32"))
    counts = (lengths + height - 1) // height
    passed = jnp.cumsum(counts, dtype="int32")

    def tile(number: Array, result: Array) -> Array:
        group = (passed <= number).sum(dtype="int32")
        first = ends[group] - lengths[group] + (number - passed[group] + counts[group]) * height
        inside = first + jnp.arange(height, dtype="int32") < ends[group]
        return step(result, group, first, inside[:, None])

    return varying.fori_loop(jnp.int32(0), passed[-1], tile, start)


def _tiles_of(x: Array, height: int) -> Callable[[Array], Array]:
    return partial(lax.dynamic_slice_in_dim, jnp.pad(x, ((0, height), (0, 0))), slice_size=height)


def _rows(
    x: Array, matrices: Array, ends: Array, *, shapes: Shapes, tf32: bool, transposed: bool = False
) -> Array:
    rows, height = x.shape[0], _tile_height(shapes)
    tile = _tiles_of(x, height)

    def step(result: Array, group: Array, first: Array, inside: Array) -> Array:
        matrix = matrices[group].T if transposed else matrices[group]
        found = jnp.where(inside, product(tile(first), matrix, tf32), 0).astype(x.dtype)
        # Later tiles overwrite the rows that this one writes beyond its group.
        return lax.dynamic_update_slice_in_dim(result, found, first, 0)

    zeros = jnp.zeros((rows + height, matrices.shape[1 if transposed else 2]), x.dtype)
    return _over_tiles(step, zeros, ends, rows, height)[:rows]


def _rows_by_transposes(
    matrices: Array, y: Array, ends: Array, shapes: Shapes, tf32: bool
) -> Array:
    return _rows(y, matrices, ends, shapes=shapes, tf32=tf32, transposed=True)


def _matrices(x: Array, y: Array, ends: Array, *, shapes: Shapes, tf32: bool) -> Array:
    height = _tile_height(shapes)
    tiles = _tiles_of(x, height), _tiles_of(y, height)

    def step(result: Array, group: Array, first: Array, inside: Array) -> Array:
        left, right = (jnp.where(inside, tile(first), 0) for tile in tiles)
        total = result[group] + product(left.T, right, tf32)
        return lax.dynamic_update_index_in_dim(result, total, group, 0)

    zeros = jnp.zeros(shapes[1], working_dtype(x))
    return _over_tiles(step, zeros, ends, x.shape[0], height).astype(x.dtype)


_grouped = bilinear("grouped_product", (_rows_by_transposes, _matrices, _rows))
