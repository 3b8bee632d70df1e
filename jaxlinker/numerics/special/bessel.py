"""The Bessel function J of real order, and what it shares with the modified one."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics import varying
from jaxlinker.numerics.special.calculus import widened, with_partials
from jaxlinker.numerics.special.debye import debye_sums
from jaxlinker.numerics.special.elementary import is_whole, parity, sincospi
from jaxlinker.numerics.special.gamma_family import gamma
from jaxlinker.numerics.special.loops import Arrays, Stepped, cases, converge

_SERIES_END = 4
_LONGEST_RECURRENCE = 1e6


def _series_step(k: Array, state: Arrays, parameters: Arrays) -> Stepped:
    (total, term), (v, q) = state, parameters
    # While v + k < 1, scale the sum by it instead of dividing the term: it may be zero.
    early = v + k < 1
    term = term * q / jnp.where(early, k, k * (v + k))
    total = jnp.where(early, total * (v + k), total) + term
    return (total, term), [(jnp.where(early, jnp.inf, term), total)]


def power_series(v: Array, x: Array, sign: int, active: Array) -> Array:
    """The series at the origin of J (`sign` -1) or of I (`sign` 1), for x > 0."""
    total = converge(_series_step, (1, 1), (v, sign * x * x / 4), active)[0]
    early_terms = jnp.maximum(jnp.ceil(-v), 0)
    root = (x / 2) ** (v / 2)
    return root * (total / gamma(v + early_terms + 1)) * root


def fold_order(v: Array, varied: frozenset[int]) -> Array:
    """A negative whole order as a positive one, unless the derivative in the order is wanted."""
    return v if 0 in varied else jnp.where(is_whole(v), abs(v), v)


def extend_to_negative(value: Array, v: Array, x: Array) -> Array:
    """J or I at x, from its value at |x|. Only whole orders are real for x < 0."""
    return value * jnp.where(x < 0, jnp.where(is_whole(v), parity(v), jnp.nan), 1)


def at_origin(v: Array) -> Array:
    """J or I at x = 0."""
    pole = parity(jnp.ceil(v)) * jnp.inf
    return cases((v == 0, 1), ((v > 0) | is_whole(v), 0), otherwise=pole.astype(v.dtype))


def neighbours(v: Array, x: Array) -> Array:
    """The orders v - 1 and v + 1 along a new first axis, so that one call serves both."""
    v = jnp.broadcast_arrays(v, x)[0]
    return jnp.stack([v - 1, v + 1])


def _debye(v: Array, x: Array) -> Array:
    """J for an order of either sign, away from the turning point |v| = x."""
    size = abs(v)
    oscillates = x > size
    r = jnp.sqrt(abs(x - size)) * jnp.sqrt(x + size)
    sign = jnp.where(oscillates, -1, 1)
    even, odd = debye_sums(sign * (v / r) ** 2, r, sign)
    amplitude = lax.rsqrt(r) / math.sqrt(2 * math.pi)

    # The phase is x + shift - pi (v / 2 + 1 / 4); only the small `shift` is rounded.
    shift = v * (jnp.arctan2(v, r) - v / (x + r)) - math.pi / 4
    sine, cosine = sincospi(v / 2)
    turn = jnp.exp(1j * x) * jnp.exp(1j * shift) * lax.complex(cosine, -sine)
    oscillating = 2 * amplitude * (turn.real * even + turn.imag * odd)

    exponent = size * jnp.arcsinh(r / x) - r
    falling = amplitude * (even + odd) * jnp.exp(-exponent)
    rising = 2 * amplitude * (even - odd) * jnp.exp(exponent / 2)
    sine, cosine = sincospi(size)
    reflected = cosine * falling + sine * rising * jnp.exp(exponent / 2)
    return cases((oscillates, oscillating), (v > 0, falling), otherwise=reflected)


def _jv_dx(value: Array, v: Array, x: Array) -> Array:
    below, above = jv(neighbours(v, x), x)
    return (below - above) / 2


@widened
@with_partials(None, _jv_dx, variants=True)
def jv(v: Array, x: Array, *, varied: frozenset[int]) -> Array:
    """The Bessel function of the first kind, of real order."""
    order, size = fold_order(v, varied), abs(x)
    margin = 9 * jnp.cbrt(size) + 2
    decays_from, oscillates_until = jnp.maximum(size + margin, 20), size - margin
    direct = (abs(order) >= decays_from) | (abs(order) <= oscillates_until)
    by_series = ~direct & (size < _SERIES_END)
    series = power_series(order, size, -1, by_series)

    # Elsewhere recur downwards, the stable way, from the next order at which Debye's form holds.
    top = jnp.where((order < 0) & (oscillates_until > 1), -oscillates_until, decays_from)
    steps = jnp.where(direct | by_series, 0, jnp.ceil(top - order))
    feasible = steps <= _LONGEST_RECURRENCE
    steps = jnp.where(feasible, steps, 0)

    def down(carry: Arrays) -> Arrays:
        k, here, above = carry
        below = 2 * (order + k) / size * here - above
        return k - 1, jnp.where(k <= steps, below, here), jnp.where(k <= steps, here, above)

    start = _debye(jnp.stack([order + steps, order + steps + 1]), size)
    recurred = varying.while_loop(lambda c: c[0] > 0, down, (steps.max(initial=0), *start))[1]
    value = cases(
        (jnp.isnan(v + size) | jnp.isinf(x) | (v == -jnp.inf) | ~feasible, jnp.nan),
        (x == 0, at_origin(order)),
        (v == jnp.inf, 0),
        (by_series, series),
        otherwise=recurred,
    )
    return extend_to_negative(value * jnp.where(order == v, 1, parity(v)), v, x)
