"""``torch.scatter``: writing along one axis."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

_FOR_BOOLEANS = {"add": "max", "multiply": "min"}


def scatter(x: Array, index: Array, values: Array, axis: int, combine: str) -> Array:
    """Combine each value with the element of `x` whose position along `axis` is its index."""
    key = list(jnp.indices(index.shape, sparse=True))
    key[axis] = index
    values = jnp.broadcast_to(values, index.shape)
    if x.dtype == bool:
        combine = _FOR_BOOLEANS.get(combine, combine)
    if combine == "multiply":
        return x * _products(x.shape, tuple(key), values)
    return getattr(x.at[tuple(key)], combine)(values, mode="drop")


@partial(jax.custom_jvp, nondiff_argnums=[0])
def _products(shape: tuple[int, ...], key: tuple[Array, ...], values: Array) -> Array:
    """Multiply the values that share an index. JAX has no derivative for repeated indices."""
    return jnp.ones(shape, values.dtype).at[key].multiply(values, mode="drop")


@_products.defjvp
def _products_jvp(
    shape: tuple[int, ...], primals: tuple[tuple[Array, ...], Array], tangents: tuple[object, Array]
) -> tuple[Array, Array]:
    key, values = primals
    zero = values == 0
    safe = jnp.where(zero, 1, values)
    other_zeros = jnp.zeros(shape, "int32").at[key].add(zero.astype("int32"))[key] - zero
    others = jnp.where(other_zeros > 0, 0, _products(shape, key, safe)[key] / safe)
    tangent = jnp.zeros(shape, values.dtype).at[key].add(others * tangents[1], mode="drop")
    return _products(shape, key, values), tangent
