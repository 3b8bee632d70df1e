"""Polynomials, series and quadrature over whole arrays."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxlinker.numerics import varying

Arrays = tuple[Array, ...]
# What a step of `converge` returns: the next state, and pairs of a change and the size to compare
# it with. The step takes the count, the state and the parameters.
Stepped = tuple[Arrays, list[tuple[Array, Array]]]
Step = Callable[[Array, Arrays, Arrays], Stepped]

_MAX_STEPS = 100_000


def polynomial(coefficients: Iterable[Any], x: Array) -> Array:
    """Horner's rule, the highest power first."""
    total, *rest = coefficients
    for coefficient in rest:
        total = total * x + coefficient
    return total


def cases(*branches: tuple[ArrayLike, ArrayLike], otherwise: Array) -> Array:
    """The value of the first branch whose condition holds."""
    for condition, value in reversed(branches):
        otherwise = jnp.where(condition, value, otherwise)
    return otherwise


def converge(step: Step, state: Sequence[ArrayLike], parameters: Arrays, active: Array) -> Arrays:
    """Repeat `step` on each active element until its changes are lost in rounding.

    In forward mode the derivatives must converge too, since a series can end at a whole-number
    parameter while its derivative goes on. So `step` may not close over traced values. An element
    that never converges comes back as NaN.
    """
    shape = jnp.broadcast_shapes(*map(jnp.shape, (*state, *parameters, active)))
    start = tuple(jnp.full(shape, value, parameters[0].dtype) for value in state)
    return _converge(step, start, parameters, jnp.broadcast_to(active, shape))


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _converge(step: Step, state: Arrays, parameters: Arrays, active: Array) -> Arrays:
    dtype = state[0].dtype
    eps = jnp.finfo(dtype).eps

    def body(carry: tuple[Array, Arrays, Array]) -> tuple[Array, Arrays, Array]:
        count, state, active = carry
        moved, changes = step(count, state, parameters)
        unsettled = jnp.zeros_like(active)
        for change, size in changes:
            unsettled |= abs(change) > eps / 2 * abs(size)
        state = tuple(jnp.where(active, new, old) for new, old in zip(moved, state))
        return count + 1, state, active & unsettled

    _, state, active = varying.while_loop(
        lambda carry: carry[2].any() & (carry[0] < _MAX_STEPS),
        body,
        (jnp.ones((), dtype), state, active),
    )
    return tuple(value * jnp.where(active, jnp.nan, 1) for value in state)


@_converge.defjvp
def _converge_jvp(
    step: Step, primals: tuple[Arrays, Arrays, Array], tangents: tuple[Arrays, Arrays, Array]
) -> tuple[Arrays, Arrays]:
    state, parameters, active = primals
    n, m = len(state), len(parameters)
    floor = float(jnp.finfo(state[0].dtype).eps) ** 0.5

    def with_tangents(count: Array, state: Arrays, parameters: Arrays) -> Stepped:
        (moved, changes), (slopes, slope_changes) = jax.jvp(
            partial(step, count), (state[:n], parameters[:m]), (state[n:], parameters[m:])
        )
        slope_changes = [
            (change, abs(slope) + floor * abs(size))
            for (change, slope), (_, size) in zip(slope_changes, changes)
        ]
        return (*moved, *slopes), [*changes, *slope_changes]

    result = _converge(with_tangents, (*state, *tangents[0]), (*parameters, *tangents[1]), active)
    return result[:n], result[n:]


def integrate(integrand: Callable[[Array], Array], points: int, needed: Array) -> Array:
    """The Gauss-Legendre integral over [0, 1]; skipped if no element is `needed`."""
    like = jax.eval_shape(integrand, 0.5)
    nodes, weights = np.polynomial.legendre.leggauss(points)
    rule = jnp.asarray([(nodes + 1) / 2, weights / 2], like.dtype)
    return varying.fori_loop(
        0,
        jnp.where(needed.any(), points, 0),
        lambda i, total: total + rule[1, i] * integrand(rule[0, i]),
        jnp.zeros(like.shape, like.dtype),
    )
