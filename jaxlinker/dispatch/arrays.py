"""The lowering of `ArrayFunction`: NumPy's values, dtypes and errors, from JAX's functions."""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from jaxlinker.dispatch import numpy_fft, numpy_linalg
from jaxlinker.lowering import subscripts
from jaxlinker.lowering.registry import Lowering, from_position, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import as_new_shape, as_shape, cast
from jaxlinker.numerics.linalg.stacks import band_offsets, promote
from jaxlinker.numerics.nn import dense
from jaxlinker.ops.arrays import ArrayFunction


def _softmax(log: bool, x: Array, axis: tuple[int, ...] | None) -> Array:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    shifted, terms, total = dense.exponentials(promote(x)[0], axes, safe=False)
    return shifted - jnp.log(total) if log else terms / total


def _take(x: Array, indices: Array, axis: int | None) -> Array:
    if indices.dtype.kind not in "biu":
        raise TypeError(f"indices must be integers, got {indices.dtype}")
    x, axis = (x.ravel(), axis or 0) if axis is None or not x.ndim else (x, axis)
    whole = [subscripts.WHOLE] * normalize_axis_index(axis, x.ndim)
    return subscripts.take(x, [*whole, cast(indices, "int64")])


def _take_along_axis(x: Array, indices: Array, axis: int | None) -> Array:
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    if indices.dtype.kind not in "iu":
        raise IndexError(f"indices must be integers, got {indices.dtype}")
    if indices.ndim != x.ndim:
        raise ValueError(f"indices have {indices.ndim} axes, and the array has {x.ndim}")
    key = list(jnp.ix_(*map(jnp.arange, x.shape)))
    key[axis] = indices
    return subscripts.take(x, key)


def _pad(x: Array, widths: np.ndarray, values: Array, mode: str) -> Array:
    flat = as_new_shape([np.broadcast_to(widths, (x.ndim, 2)).ravel()])
    sides = list(zip(flat[::2], flat[1::2]))
    if mode != "constant":
        return jnp.pad(x, sides, mode) if sides else x
    if x.dtype.kind in "iu" and values.dtype.kind == "f":
        require(jnp.isfinite(values), ValueError, "cannot pad integers with NaN or infinity")
    fill = cast(values, x.dtype)
    if not fill.ndim:
        return jax.lax.pad(x, fill, [(*pair, 0) for pair in sides])
    for axis, (pair, ends) in enumerate(zip(sides, jnp.broadcast_to(fill, (x.ndim, 2)))):
        shapes = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in pair]
        x = jnp.concatenate([jnp.full(shapes[0], ends[0]), x, jnp.full(shapes[1], ends[1])], axis)
    return x


def _triangle(keeps: Callable[[Array, Array], Array], x: Array, k: Array) -> Array:
    if not x.ndim or k.ndim or k.dtype.kind not in "iu":
        raise TypeError(
            "a triangle needs an array with axes, and an integer scalar as its diagonal"
        )
    x = jnp.broadcast_to(x, x.shape * 2) if x.ndim == 1 else x
    return jnp.where(keeps(band_offsets(x), cast(k, "int64")), x, jnp.zeros((), x.dtype))


def _diagonal(x: Array, offset: np.ndarray, axis1: int = 0, axis2: int = 1) -> Array:
    (k,) = as_shape([offset])
    if x.ndim < 2:
        raise ValueError(f"a diagonal needs two axes, got shape {x.shape}")
    x = jnp.moveaxis(x, normalize_axis_tuple((axis1, axis2), x.ndim), (-2, -1))
    row, column = (0, k) if k >= 0 else (-k, 0)
    count = jax.core.min_dim(x.shape[-2] - row, x.shape[-1] - column)
    steps = jnp.arange(jax.core.max_dim(count, 0))
    return x[..., row + steps, column + steps]


def _diag(x: Array, offset: np.ndarray) -> Array:
    if x.ndim == 2:
        return _diagonal(x, offset)
    if x.ndim != 1:
        raise ValueError(f"diag takes a vector or a matrix, got shape {x.shape}")
    (k,), zero = as_shape([offset]), jnp.zeros((), x.dtype)
    square = jnp.where(jnp.eye(x.shape[0], dtype=bool), x, zero)
    sides = [(0, k, 0), (k, 0, 0)] if k >= 0 else [(-k, 0, 0), (0, -k, 0)]
    return jax.lax.pad(square, zero, sides)


_FUNCTIONS: dict[str, Callable[..., Array | Sequence[Array]]] = {
    "softmax": partial(_softmax, False),
    "log_softmax": partial(_softmax, True),
    "take": _take,
    "take_along_axis": _take_along_axis,
    "pad": _pad,
    "tril": partial(_triangle, jnp.less_equal),
    "triu": partial(_triangle, jnp.greater_equal),
    "diag": _diag,
    "diagonal": _diagonal,
    "zeros_like": jnp.zeros_like,
    **numpy_linalg.FUNCTIONS,
    **numpy_fft.FUNCTIONS,
}
# The positions of the inputs that decide a shape.
_STATIC = {
    **dict.fromkeys(["pad", "diag", "diagonal"], range(1, 2)),
    **dict.fromkeys(numpy_fft.FUNCTIONS, from_position(1)),
}


@jax_funcify.register(ArrayFunction)
def lower_array_function(op: ArrayFunction) -> Lowering:
    function = partial(_FUNCTIONS[op.name], **dict(op.options))
    return Lowering(function, static=_STATIC.get(op.name, ()))
