"""Matrix products."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike


def matmul(a: ArrayLike, b: ArrayLike) -> Array:
    """``numpy.matmul`` for every dtype, in the dtype's full precision on every platform."""
    return jnp.matmul(a, b, precision="highest")
