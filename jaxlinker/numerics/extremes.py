"""Maxima and minima along axes, which are NaN wherever a NaN is among their terms."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics.cpu.nans import keeping_nans


def extreme(
    name: str, x: Array, axes: Sequence[int], *, initial: float | None = None, shares: bool = True
) -> Array:
    """The "max" or "min" of `x`. Ties split the gradient if `shares`, or else each gets all."""
    axes = tuple(axes)

    def plain(x: Array) -> Array:
        value = getattr(jnp, name)(x, axes, initial=initial)
        return keeping_nans(value, x, lambda flags: flags.any(axes))

    def jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        (x,), (dx,) = primals, tangents
        value = differentiable(x)
        tied = (x == jnp.expand_dims(value, axes)).astype(x.dtype)
        change = (dx * tied).sum(axes)
        return value, change / tied.sum(axes) if shares else change

    differentiable = jax.custom_jvp(plain)
    differentiable.defjvp(jvp)
    return differentiable(x) if jnp.issubdtype(x.dtype, jnp.floating) else plain(x)
