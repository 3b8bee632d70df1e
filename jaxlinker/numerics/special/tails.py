"""What the incomplete gamma and beta functions share.

Both work out the logarithm of whichever tail is easier at the given point, and derive the other
from it. Their inverses solve for that logarithm, so that no probability is too small for them.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics import subnormal, varying
from jaxlinker.numerics.special.elementary import log1mexp, log1p_deficit
from jaxlinker.numerics.special.loops import Arrays, Stepped

# From this shape on, quadrature replaces series whose length grows with the shape.
LARGE_SHAPE = 64
QUADRATURE_POINTS = 32


def probability(log_tail: Array, is_wanted: Array) -> Array:
    """The tail whose logarithm is given where `is_wanted`, and the opposite one elsewhere."""
    tail = subnormal.exp(log_tail)
    # Some versions of JAX differentiate expm1 as its value plus one, which loses a small tail.
    return jnp.where(is_wanted, tail, jnp.where(tail < 0.5, 1 - tail, -jnp.expm1(log_tail)))


def log_probability(log_tail: Array, is_wanted: Array) -> Array:
    return jnp.where(is_wanted, log_tail, log1mexp(log_tail))


def deviance(shape: Array, mean: Array, excess: Array) -> Array:
    """mean - shape - shape log(mean / shape), given excess = mean - shape."""
    ratio = mean / shape
    in_range = (ratio > 0) & (ratio < jnp.inf)
    log_ratio = jnp.where(in_range, subnormal.log(ratio), subnormal.log(mean) - jnp.log(shape))
    near = shape * log1p_deficit(excess / shape, log_ratio)
    return jnp.where(ratio < 2, near, excess - shape * log_ratio)


def fraction_step(state: Arrays, numerator: Array, denominator: Array) -> Stepped:
    """Take in one more level of a continued fraction by Steed's method, as a step of `converge`.

    The fraction 1 / (b + ...) starts from the state (1 / b, 1 / b, 1 / b).
    """
    total, change, ratio = state
    following = 1 / (denominator + numerator * ratio)
    change = -change * (numerator * ratio * following)
    return (total + change, change, following), [(change, total)]


def cutoff(slope: Array, curvature: Array) -> Array:
    """The u at which exp(-slope u - curvature u^2 / 2) is far below the rounding error."""
    drop = 56
    return 2 * drop / (slope + jnp.hypot(slope, jnp.sqrt(2 * drop * curvature)))


def newton(residual: Callable[[Array], tuple[Array, Array]], start: Array, active: Array) -> Array:
    """Newton's method. `residual(u)` returns the error in a log probability, and the next u."""
    eps = jnp.finfo(start.dtype).eps

    def body(carry: Arrays) -> Arrays:
        count, u, active = carry
        error, moved = residual(u)
        # Convergence is quadratic, so the step that follows a small error is the last.
        unsettled = (abs(error) > eps**0.5 / 4) & (abs(moved - u) > 2 * eps * (1 + abs(u)))
        return count + 1, jnp.where(active, moved, u), active & unsettled

    carry: Arrays = (jnp.array(0), start, active)
    return varying.while_loop(lambda carry: carry[2].any() & (carry[0] < 100), body, carry)[1]
