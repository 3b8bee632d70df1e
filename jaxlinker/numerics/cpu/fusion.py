"""Keeping XLA from fusing work into a kernel in which it would be repeated, or leave vectors."""

from itertools import pairwise

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics.cpu.device import LONG, is_long


def once(x: Array) -> Array:
    """Return x. If it is long, it and its gradient are stored, and not computed for each reader."""
    return lax.optimization_barrier(x) if is_long(x) else x


@jax.custom_jvp
def pinned(x: Array) -> Array:
    """Return x, a float array that is computed once even inside a caller's ``jax.jit``."""
    if jax.__version_info__ < (0, 12):
        # Older versions drop barriers before they fuse, but do not repeat a division.
        return x / jnp.where(jnp.isnan(x), x, 1)
    return lax.optimization_barrier(x)


pinned.defjvp(lambda x, change: (pinned(x[0]), change[0]))


@jax.custom_jvp
def _kept(x: Array) -> Array:
    return x


_kept.defjvp(lambda x, change: (pinned(x[0]), change[0]))


def kept(x: Array) -> Array:
    """Return x, pinned only under a gradient, which would otherwise keep its source as well."""
    return _kept(x) if is_long(x) and jnp.isrealobj(x) else x


@jax.custom_jvp
def _gradients_apart(parts: list[Array]) -> list[Array]:
    return parts


_gradients_apart.defjvp(lambda parts, changes: (parts[0], lax.optimization_barrier(changes[0])))


def split(x: Array, cuts: list[int]) -> list[Array]:
    """Return the pieces of a vector between `cuts`, which rise from zero to its length.

    A kernel that joins gradients branches at each element, so a long piece's is computed before.
    """
    outer = sorted({i for a, b in pairwise(cuts) if b - a >= LONG for i in (a, b)} | {0, len(x)})
    if len(outer) <= 2 or not is_long(x):
        return jnp.split(x, cuts[1:-1])
    parts = zip(pairwise(outer), _gradients_apart(jnp.split(x, outer[1:-1])))
    return [
        y for (a, b), part in parts for y in jnp.split(part, [i - a for i in cuts if a < i < b])
    ]
