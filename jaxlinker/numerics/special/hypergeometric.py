"""Gauss's hypergeometric function on the real line.

The usual transformations to 1 - z and 1 / z break down when parameters differ by a whole number,
and lose accuracy nearby. Here the function is instead carried along its differential equation, from
one Taylor series to the next, which has no such cases and is smooth in the parameters.
"""

import math

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics.special.calculus import widened, with_partials
from jaxlinker.numerics.special.elementary import is_pole, is_whole, parity
from jaxlinker.numerics.special.gamma_family import gammaln, gammasgn
from jaxlinker.numerics.special.loops import Arrays, cases, converge

# A sum is refused if its terms are this many times larger than its result.
_MOST_CANCELLATION = 100
_MOST_STRIDES = 5000
_HIGHEST_DEGREE = 100_000


def _taylor_step(k: Array, state: Arrays, parameters: Arrays) -> tuple[Arrays, list]:
    """Add the term in h^(k + 1) to the series about w, where u = 1 - w."""
    (value, slope, mass, before, term), (a, b, c, w, u, h) = state, parameters
    drift = (u - w) * (k - 1) + jnp.where(
        w < u, c - (a + b + 1) * w, c - a - b - 1 + (a + b + 1) * u
    )
    onward = ((a + (k - 1)) * (b + (k - 1)) * h * before / k - drift * term) * (h / u / w)
    following = jnp.where(w == 0, term * ((a + k) * (b + k) * h / (c + k)), onward) / (k + 1)
    value, slope = value + following, slope + (k + 1) * following
    # Terms can dip and grow again until c + k turns positive.
    unfinished = jnp.where((w == 0) & (c + k < 0) & (following != 0), jnp.inf, 0)
    changes = [(k * term + unfinished, slope), (term, value), (k * following, slope)]
    return (value, slope, mass + abs(following), term, following), changes


def _along_equation(a: Array, b: Array, c: Array, end: Array, gap: Array, active: Array) -> Arrays:
    """F at 0 < end < 1, with gap = 1 - end, as a number and a power of two that multiplies it."""

    def stride(carry: Arrays) -> Arrays:
        count, active, w, u, h, value, slope, power = carry
        # The path is a fixed one, except that its last stride follows the end point.
        remaining = jnp.where(end < gap, end - w, u - gap)
        last = remaining <= h
        length = jnp.where(last, remaining, h)
        first = slope * (length / u)
        start = (value + first, first, abs(value) + abs(first), value, first)
        new, rise, mass, *_ = converge(_taylor_step, start, (a, b, c, w, u, length), active)
        size = lax.stop_gradient(abs(new) + abs(rise))
        accepted = active & (mass <= _MOST_CANCELLATION * size) & (size < jnp.inf)

        exponent = jnp.frexp(size)[1]
        scale = jnp.ldexp(jnp.ones_like(size), -exponent)
        # `slope` is u F', which stays in range as u -> 0.
        moved = (
            w + h,
            u - h,
            new * scale,
            rise * scale * ((u - length) / length),
            power + exponent,
        )
        w, u, value, slope, power = (
            jnp.where(accepted, *pair) for pair in zip(moved, (w, u, value, slope, power))
        )
        shorter = h * jnp.ldexp(jnp.ones_like(h), jnp.frexp(lax.stop_gradient(length) / h)[1] - 2)
        longer = jnp.where(mass < 8 * size, 2 * h, h)
        h = jnp.where(accepted, jnp.minimum(longer, jnp.minimum(w, u) / 2), shorter)
        return count + 1, active & ~(accepted & last), w, u, h, value, slope, power

    zero = jnp.zeros_like(end)
    start = (0, active, zero, zero + 1, zero + 0.75, zero + 1, a * b / c, zero)
    _, unfinished, *_, value, _, power = lax.while_loop(
        lambda carry: carry[1].any() & (carry[0] < _MOST_STRIDES), stride, start
    )
    return jnp.where(unfinished, jnp.nan, value), power


def _polynomial(n: Array, b: Array, c: Array, z: Array) -> Array:
    """F(-n, b; c; z): the plain sum, or Gauss's recurrence in n where the sum cancels."""

    def step(carry: Arrays) -> Arrays:
        k, *state = carry
        total, mass, term, recurred, difference = state
        term = term * ((k - n) * (b + k) * z / ((c + k) * (k + 1)))
        difference = (k * (1 - z) * difference - b * z * recurred) / (c + k)
        moved = (total + term, mass + abs(term), term, recurred + difference, difference)
        return k + 1, *(jnp.where(k < n, *pair) for pair in zip(moved, state))

    one, degree = jnp.ones_like(z), n.max(initial=0)
    start = (jnp.zeros((), z.dtype), one, one, one, one, 0 * one)
    _, total, mass, _, recurred, _ = lax.while_loop(lambda carry: carry[0] < degree, step, start)
    return jnp.where(mass > _MOST_CANCELLATION * abs(total), recurred, total)


def _at_one(a: Array, b: Array, c: Array) -> Array:
    """Gauss's sum, for c > a + b."""
    arguments = jnp.stack([c, c - a - b, c - a, c - b])
    logs = gammaln(arguments)
    return gammasgn(arguments).prod(0) * jnp.exp((logs[0] - logs[2]) + (logs[1] - logs[3]))


def _degree(parameter: Array, c: Array) -> Array:
    """Where this upper parameter ends the series, before any pole from c; else infinity."""
    ends = is_pole(parameter) & (parameter >= -_HIGHEST_DEGREE) & ~(is_pole(c) & (c > parameter))
    return jnp.where(ends, -jnp.round(parameter), jnp.inf)


def _hyp2f1_dz(value: Array, a: Array, b: Array, c: Array, z: Array) -> Array:
    constant = a * b == 0
    return a * b / c * hyp2f1(a + 1, b + 1, c + 1, jnp.where(constant & (z >= 1), 0, z))


@widened
@with_partials(None, None, None, _hyp2f1_dz, variants=True)
def hyp2f1(a: Array, b: Array, c: Array, z: Array, *, varied: frozenset[int]) -> Array:
    """Gauss's hypergeometric function. As in SciPy, it is infinite where it is not real."""
    a, b, c, z = jnp.broadcast_arrays(a, b, c, z)
    excess = c - a - b

    # F is a polynomial, or by Euler's transformation one times (1 - z)^excess, if one of these
    # four is 0, -1, -2, ... That is of no use for a derivative that moves it.
    uppers = [(a, {0}), (b, {1}), (c - a, {0, 2}), (c - b, {1, 2})]
    of_a, of_b, of_ca, of_cb = (
        jnp.full_like(z, jnp.inf) if moves & varied else _degree(upper, c)
        for upper, moves in uppers
    )
    plain = jnp.minimum(of_a, of_b) < jnp.inf
    euler = ~plain & (jnp.minimum(of_ca, of_cb) < jnp.inf) & ~is_pole(c)
    degree = cases(
        (plain, jnp.minimum(of_a, of_b)), (euler, jnp.minimum(of_ca, of_cb)), otherwise=0 * z
    )
    other = jnp.where(plain, jnp.where(of_a <= of_b, b, a), jnp.where(of_ca <= of_cb, c - b, c - a))
    finite_sum = _polynomial(lax.stop_gradient(jnp.where(plain | euler, degree, 0)), other, c, z)

    # Pfaff's transformation takes z < 0 into (0, 1), and Euler's stays there. Of the two forms on
    # each side, take the one whose terms change sign least.
    left = z < 0
    p, q = a, jnp.where(left, c - b, b)
    swap = jnp.minimum(c - p, 0) + jnp.minimum(c - q, 0) > jnp.minimum(p, 0) + jnp.minimum(q, 0)
    exponent = jnp.where(left, -jnp.where(swap, b, a), jnp.where(swap, excess, 0))
    p, q = jnp.where(swap, c - a, p), jnp.where(swap, jnp.where(left, b, c - b), q)
    end, gap = jnp.where(left, z / (z - 1), z), jnp.where(left, 1 / (1 - z), 1 - z)
    regular = jnp.isfinite(excess) & ~is_pole(c) & (end > 0) & (gap > 0)
    value, power = _along_equation(p, q, c, end, gap, regular & ~plain & ~euler)
    half = jnp.exp((power * math.log(2) + exponent * jnp.log1p(-z)) / 2)

    falls = is_whole(excess) & (excess < 0)
    return cases(
        (z == 0, 1),
        (jnp.isnan(excess + z) & ~plain, jnp.nan),
        (plain & ~((a == c) & is_pole(c)), finite_sum),
        (is_pole(c) & (a == c) & (z >= -1) & (z < 1), (1 - z) ** -b),
        (euler & ((z < 1) | falls), (1 - z) ** excess * finite_sum),
        (regular, value * half * half),
        ((z == 1) & (excess > 0) & ~is_pole(c), _at_one(a, b, c)),
        ((z > 1) & falls, parity(excess) * jnp.inf),
        ((z >= 1) | is_pole(c), jnp.inf),
        otherwise=jnp.full_like(z, jnp.nan),
    )
