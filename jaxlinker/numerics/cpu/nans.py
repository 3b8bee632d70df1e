"""Before JAX 0.12.1, the library to which XLA hands long maxima and minima skips NaNs."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array


def keeping_nans(value: Array, x: Array, any_of: Callable[[Array], Array]) -> Array:
    """Put NaN in `value`, a reduction of `x`, wherever ``any_of(isnan(x))`` finds one."""
    if jax.__version_info__ >= (0, 12, 1) or not jnp.issubdtype(x.dtype, jnp.floating):
        return value
    return jnp.where(any_of(jnp.isnan(x)), jnp.nan, value)
