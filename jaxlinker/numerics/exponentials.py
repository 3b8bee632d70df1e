"""Functions that share one exponential with their own derivatives."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.cpu.fusion import unfused
from jaxlinker.numerics.cpu.nans import keeping_nans
from jaxlinker.numerics.cpu.totals import broadcast_for_sum, total
from jaxlinker.numerics.subnormal import quick_exp

_MAX_UNROLLED = 6
_Pair = tuple[Array, Array]
_Four = tuple[Array, Array, Array, Array]


@jax.custom_jvp
def logistics(x: Array) -> _Four:
    """Return softplus(x), softplus(-x), expit(x) and expit(-x)."""
    small = unfused(quick_exp(-abs(x)))
    tail, large = jnp.log1p(small), 1 / (1 + small)
    return (
        jnp.maximum(x, 0) + tail,
        jnp.maximum(-x, 0) + tail,
        jnp.where(x < 0, small, 1) * large,
        jnp.where(x < 0, 1, small) * large,
    )


@logistics.defjvp
def _logistics_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[_Four, _Four]:
    values, (dx,) = logistics(*primals), tangents
    p, q = values[2:]
    return values, (p * dx, -q * dx, p * q * dx, -p * q * dx)


def _reduce(
    pairwise: Callable[[Array, Array], Array],
    whole: Callable[..., Array],
    x: Array,
    axes: tuple[int, ...],
) -> Array:
    """Reduce with ``keepdims``. One short axis is unrolled, so that XLA can fuse the reduction."""
    if len(axes) == 1 and tunable(x) and x.shape[axes[0]] <= _MAX_UNROLLED:
        return reduce(pairwise, jnp.split(x, x.shape[axes[0]], axes[0]))
    return whole(x, axes, keepdims=True)


@partial(jax.custom_jvp, nondiff_argnums=[1])
def logsumexp(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the logarithm of the sum of exp(x) over `axes`, and its gradient.

    Where the greatest term is infinite, the gradient is one for each term that equals it.
    """
    top = _reduce(jnp.maximum, partial(jnp.max, initial=-jnp.inf), x, axes)
    top = keeping_nans(top, x, partial(jnp.any, axis=axes, keepdims=True))
    terms = jnp.exp(x - top)
    whole = _reduce(jnp.add, jnp.sum, terms, axes)
    value = jnp.where(jnp.isinf(top), top, jnp.log(whole) + top)
    return value.squeeze(axes), jnp.where(jnp.isinf(top), x == top, terms * (1 / whole))


@logsumexp.defjvp
def _logsumexp_jvp(
    axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[_Pair, _Pair]:
    (value, weights), (dx,) = logsumexp(*primals, axes), tangents
    change = (weights * dx).sum(axes, keepdims=True)
    return (value, weights), (change.squeeze(axes), weights * (dx - change))


@partial(jax.custom_jvp, nondiff_argnums=[1])
def softmaxes(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the softmax of x over `axes`, and its logarithm."""
    x = unfused(x)
    shifted = x - unfused(_reduce(jnp.maximum, jnp.max, x, axes))
    terms = quick_exp(shifted)
    whole = unfused(_sum(terms, axes))
    return terms / whole, shifted - jnp.log(whole)


@softmaxes.defjvp
def _softmaxes_jvp(
    axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[_Pair, _Pair]:
    (weights, logs), (dx,) = softmaxes(*primals, axes), tangents
    change = dx - broadcast_for_sum(_sum(weights * dx, axes), dx.shape)
    return (weights, logs), (weights * change, change)


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    return jnp.expand_dims(total(x, axes), axes)
