"""Keeping XLA from fusing work into kernels where it would be repeated, or not vectorised."""

from collections.abc import Callable
from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics.cpu.device import LONG, is_long


def unfused(x: Array) -> Array:
    """Return `x`. If it is long, XLA stores it and its gradient, and does not fuse them."""
    return lax.optimization_barrier(x) if is_long(x) else x


@jax.custom_jvp
def pinned(x: Array) -> Array:
    """Return the float array `x`, which XLA stores whatever its size and the compiler options."""
    if jax.__version_info__ < (0, 12):
        # Older versions drop barriers before they fuse, but do not repeat a division.
        return x / jnp.where(jnp.isnan(x), x, 1)
    return lax.optimization_barrier(x)


pinned.defjvp(lambda x, change: (pinned(x[0]), change[0]))


@jax.custom_jvp
def _pinned_in_jvp(x: Array) -> Array:
    return x


_pinned_in_jvp.defjvp(lambda x, change: (pinned(x[0]), change[0]))


def as_residual(x: Array) -> Array:
    """Return `x`. A gradient stores it, and so need not also keep what it was computed from."""
    return _pinned_in_jvp(x) if is_long(x) and jnp.isrealobj(x) else x


@jax.custom_jvp
def _barrier_on_tangents(parts: list[Array]) -> list[Array]:
    return parts


_barrier_on_tangents.defjvp(lambda parts, changes: (parts[0], lax.optimization_barrier(changes[0])))


def split(x: Array, cuts: list[int]) -> list[Array]:
    """``jnp.split`` of a vector at `cuts`, which rise from zero to its length.

    The gradient is a concatenation, whose kernel branches at each element. A barrier keeps the work
    on long pieces out of that kernel.
    """
    outer = sorted({i for a, b in pairwise(cuts) if b - a >= LONG for i in (a, b)} | {0, len(x)})
    if len(outer) <= 2 or not is_long(x):
        return jnp.split(x, cuts[1:-1])
    pieces = []
    for (a, b), part in zip(pairwise(outer), _barrier_on_tangents(jnp.split(x, outer[1:-1]))):
        pieces += jnp.split(part, [i - a for i in cuts if a < i < b])
    return pieces


def rarely(condition: Array, special: Callable[[], Array], usual: Array) -> Array:
    """``where(condition, special(), usual)``. A long array skips `special` if nothing needs it."""

    def mixed() -> Array:
        return jnp.where(condition, special(), usual)

    if not is_long(usual):
        return mixed()
    return lax.cond(condition.any(), mixed, lambda: usual)
