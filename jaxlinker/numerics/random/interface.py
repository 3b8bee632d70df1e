"""The calling convention that the samplers share."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxlinker.numerics.random.bits import Shape, computed_once, widest

Sampler = Callable[..., Array]


def batch_shape(shapes: Sequence[Shape], size: Sequence[int] | None) -> Shape:
    """The shape of a batch of draws: `size`, to which `shapes` must broadcast, or else theirs."""
    if size is None:
        return jnp.broadcast_shapes(*shapes)
    size = tuple(int(n) if isinstance(n, np.generic | np.ndarray) else n for n in size)
    if any(length < 0 for length in size):
        raise ValueError(f"The size of a draw cannot be negative, got {size}.")
    for shape in shapes:
        pairs = zip(reversed(shape), reversed(size))
        if len(shape) > len(size) or any(have not in (1, want) for have, want in pairs):
            raise ValueError(f"A parameter of batch shape {shape} does not broadcast to {size}.")
    return size


def sampler(
    result: type = float, *, core_ndims: Sequence[int] = (), parameters: type = float
) -> Callable[[Sampler], Sampler]:
    """Turn `draw(key, *params, shape)` into `sample(key, *params, shape=None, dtype=None)`.

    `draw` gets raw key data, parameters of the widest dtype of their kind and the batch shape.
    `core_ndims` counts the trailing axes of each parameter that are not batch axes.
    """

    def decorate(draw: Sampler) -> Sampler:
        # A jit of its own, so that a graph with many similar draws traces the sampler once.
        compiled = jax.jit(draw, static_argnames="shape")

        @functools.wraps(draw)
        def sample(
            key: Array,
            *params: ArrayLike,
            shape: Sequence[int] | None = None,
            dtype: DTypeLike | None = None,
        ) -> Array:
            arrays = [jnp.asarray(param, widest(parameters)) for param in params]
            # XLA would sum and sort constant parameters at compile time, in its slow interpreter.
            arrays = [computed_once(array) if array.size > 1 else array for array in arrays]
            if result is int:
                arrays = jax.lax.stop_gradient(arrays)
            cores = core_ndims or [0] * len(arrays)
            shapes = [array.shape[: array.ndim - core] for array, core in zip(arrays, cores)]
            if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key):
                key = jax.random.key_data(key)
            draws = compiled(key, *arrays, shape=batch_shape(shapes, shape))
            return draws.astype(widest(result) if dtype is None else dtype)

        return sample

    return decorate
