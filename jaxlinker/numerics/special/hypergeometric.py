"""Gauss's hypergeometric function on the real line.

The usual transformations to 1 - z and 1 / z break down when parameters differ by a whole number,
and lose accuracy nearby. Here its differential equation is integrated instead, in strides that are
each one Taylor series. That has no such cases, and is smooth in the parameters.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics import varying
from jaxlinker.numerics.special.calculus import widened, with_partials
from jaxlinker.numerics.special.elementary import is_pole, is_whole, parity
from jaxlinker.numerics.special.gamma_family import gammaln, gammasgn
from jaxlinker.numerics.special.loops import Arrays, Stepped, cases, converge

# A sum is refused if its terms are this many times larger than its result.
_MOST_CANCELLATION = 100
_MOST_STRIDES = 5000
_HIGHEST_DEGREE = 100_000
_LOG_2 = math.log(2)


class _Point(NamedTuple):
    """The solution at w = 1 - u, divided by 2^power."""

    w: Array
    u: Array
    value: Array
    slope: Array  # u F', which stays in range as u -> 0
    power: Array
    # Logarithms: of how far rounding errors have outgrown the solution, and of their lowest level.
    growth: Array
    lowest: Array


# The number of strides so far, which elements go on, the next stride's length, and the solution.
_Progress = tuple[int, Array, Array, _Point]


def _taylor_step(k: Array, state: Arrays, parameters: Arrays) -> Stepped:
    """Add the term in h^(k + 1) to the series about w, where u = 1 - w."""
    (value, rise, abs_sum, before, term), (a, b, c, w, u, h) = state, parameters
    n = a + b + 1
    drift = (u - w) * (k - 1) + jnp.where(w < u, c - n * w, c - n + n * u)
    onward = ((a + (k - 1)) * (b + (k - 1)) * h * before / k - drift * term) * (h / u / w)
    following = jnp.where(w == 0, term * ((a + k) * (b + k) * h / (c + k)), onward) / (k + 1)
    value, rise = value + following, rise + (k + 1) * following
    # Terms can dip and grow again until c + k turns positive.
    unfinished = jnp.where((w == 0) & (c + k < 0) & (following != 0), jnp.inf, 0)
    changes = [(k * term + unfinished, rise), (k * following, rise), (term, value)]
    return (value, rise, abs_sum + abs(following), term, following), changes


def _integrate_ode(a: Array, b: Array, c: Array, end: Array, gap: Array, active: Array) -> _Point:
    """F at 0 < end < 1, where gap = 1 - end."""

    def stride(carry: _Progress) -> _Progress:
        count, active, h, here = carry
        # The strides have no derivative in the arguments, except the last, which stops at `end`.
        remaining = jnp.where(end < gap, end - here.w, here.u - gap)
        last = remaining <= h
        length = jnp.where(last, remaining, h)
        first = here.slope * (length / here.u)
        start = (here.value + first, first, abs(here.value) + abs(first), here.value, first)
        parameters = (a, b, c, here.w, here.u, length)
        value, rise, abs_sum, *_ = converge(_taylor_step, start, parameters, active)
        size = lax.stop_gradient(abs(value) + abs(rise))
        accepted = active & (abs_sum <= _MOST_CANCELLATION * size) & (size < jnp.inf)

        w, u = here.w + length, here.u - length
        exponent = jnp.floor(jnp.log2(size))
        scale, power = 2.0**-exponent, here.power + exponent
        # Rounding errors grow as the Wronskian over the square of this solution.
        level = (c - a - b) * jnp.log(u) + (1 - c) * jnp.log(w) - 2 * _LOG_2 * power
        growth, lowest = jnp.maximum(here.growth, level - here.lowest), jnp.fmin(here.lowest, level)
        there = _Point(w, u, value * scale, rise * scale * (u / length), power, growth, lowest)
        here = jax.tree.map(lambda new, old: jnp.where(accepted, new, old), there, here)

        # Strides have few binary digits, so that w and u stay exact.
        shorter = 2.0 ** jnp.floor(jnp.log2(lax.stop_gradient(length) * 0.7))
        longer = jnp.where(abs_sum < 8 * size, 2 * h, h)
        radius = lax.stop_gradient(jnp.minimum(w, u))  # The distance to the nearest singularity.
        h = jnp.where(accepted, jnp.minimum(longer, radius / 2), shorter)
        return count + 1, active & ~(accepted & last), h, here

    zero = jnp.zeros_like(end)
    origin = _Point(zero, zero + 1, zero + 1, a * b / c, zero, zero, zero + jnp.inf)
    _, unfinished, _, point = varying.while_loop(
        lambda carry: carry[1].any() & (carry[0] < _MOST_STRIDES),
        stride,
        (0, active, zero + 0.75, origin),
    )
    return point._replace(value=point.value * jnp.where(unfinished, jnp.nan, 1))


def _gauss_sum(a: Array, b: Array, c: Array) -> tuple[Array, Array]:
    """The sign and the logarithm of F(a, b; c; 1), continued to c <= a + b."""
    arguments = jnp.stack([c, c - a - b, c - a, c - b])
    logs = gammaln(arguments)
    return gammasgn(arguments).prod(0), (logs[0] - logs[2]) + (logs[1] - logs[3])


def _in_unit_interval(
    a: Array, b: Array, c: Array, end: Array, gap: Array, log_factor: Array, active: Array
) -> Array:
    """exp(log_factor) F at 0 < end < 1, where gap = 1 - end.

    Where another solution outgrows F on the way from 0, the two solutions that are regular at 1
    are also followed (DLMF 15.8.4), and the result with the smaller estimated error is kept.
    """
    excess = c - a - b
    signs, logs = _gauss_sum(jnp.stack([a, c - a]), jnp.stack([b, c - b]), jnp.stack([c, c]))
    problems = (
        jnp.stack([a, a, c - a]),
        jnp.stack([b, b, c - b]),
        jnp.stack([c, 1 - excess, 1 + excess]),
        jnp.stack([end, gap, gap]),
        jnp.stack([gap, end, end]),
    )
    connects = jnp.isfinite(logs).all(0)

    def solve(active: Array, problem: tuple[Array, Arrays]) -> tuple[Array, _Point]:
        is_first, (a, b, c, end, gap) = problem
        point = _integrate_ode(a, b, c, end, gap, active)
        return active & (~is_first | (connects & (point.growth > 6))), point

    tried, points = varying.scan(solve, active, (jnp.arange(3) == 0, problems))
    weights = jnp.stack([jnp.zeros_like(a), logs[0], logs[1] + excess * jnp.log(gap)])
    weights += points.power * _LOG_2 + log_factor
    top = lax.stop_gradient(weights[1:].max(0))
    parts = signs * points.value[1:] * jnp.exp(weights[1:] - top)
    loss = jnp.log((abs(parts) * jnp.exp(points.growth[1:])).sum(0) / abs(parts.sum(0)))
    connected = tried & (loss + 3 < points.growth[0])
    half = jnp.exp(jnp.where(connected, top, weights[0]) / 2)
    return jnp.where(connected, parts.sum(0), points.value[0]) * half * half


def _polynomial(n: Array, b: Array, c: Array, z: Array) -> Array:
    """F(-n, b; c; z): a sum in z, in 1 - z or in both, or a recurrence in n if all three cancel."""
    one = jnp.ones_like(z)

    def step(carry: Arrays) -> Arrays:
        k, *state = carry
        totals, abs_sums, terms, recurred, difference = state
        ratios = jnp.stack([-(b + k) * z, (b + k) * (1 - z), (c - b + k) * z])
        terms = terms * (ratios * ((n - k) / ((c + k) * (k + 1))))
        factors = jnp.stack([one, (c - b + (n - 1 - k)) / (c + k), 1 - z])
        totals, abs_sums = totals * factors + terms, abs_sums * abs(factors) + abs(terms)
        difference = (k * (1 - z) * difference - b * z * recurred) / (c + k)
        moved = (totals, abs_sums, terms, recurred + difference, difference)
        return k + 1, *(jnp.where(k < n, *pair) for pair in zip(moved, state))

    ones, degree = jnp.stack([one] * 3), n.max(initial=0)
    start: Arrays = (jnp.zeros((), z.dtype), ones, ones, ones, one, jnp.zeros_like(z))
    _, totals, abs_sums, _, recurred, _ = varying.while_loop(lambda c: c[0] < degree, step, start)
    total, abs_sum = totals[0], abs_sums[0]
    for k in (1, 2):
        better = abs_sums[k] < abs_sum
        total, abs_sum = (
            jnp.where(better, totals[k], total),
            jnp.where(better, abs_sums[k], abs_sum),
        )
    # The recurrence can be unstable, which shows when it leaves the sum's own error bound.
    strays = abs(recurred - total) > 2 * jnp.finfo(z.dtype).eps * abs_sum
    return jnp.where((abs_sum <= _MOST_CANCELLATION * abs(total)) | strays, total, recurred)


def _degree(upper: Array, c: Array) -> Array:
    """The degree at which `upper` ends the series before any pole from c, or else infinity."""
    ends = is_pole(upper) & (upper >= -_HIGHEST_DEGREE) & ~(is_pole(c) & (c > upper))
    return jnp.where(ends, -jnp.round(upper), jnp.inf)


def _hyp2f1_dz(value: Array, a: Array, b: Array, c: Array, z: Array) -> Array:
    constant = (a * b == 0) & (z >= 1)
    return a * b / c * hyp2f1(a + 1, b + 1, c + 1, jnp.where(constant, 0, z))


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
        jnp.full_like(z, jnp.inf) if moved_by & varied else _degree(upper, c)
        for upper, moved_by in uppers
    )
    plain_degree, euler_degree = jnp.minimum(of_a, of_b), jnp.minimum(of_ca, of_cb)
    plain = plain_degree < jnp.inf
    euler = ~plain & (euler_degree < jnp.inf) & ~is_pole(c)
    degree = jnp.where(plain, plain_degree, jnp.where(euler, euler_degree, 0))
    other = jnp.where(plain, jnp.where(of_a <= of_b, b, a), c - jnp.where(of_ca <= of_cb, b, a))
    finite_sum = _polynomial(degree, other, c, z)

    # Pfaff's transformation takes z < 0 into (0, 1), and Euler's stays there. Of the two forms on
    # each side, take the one whose terms change sign least.
    left = z < 0
    p, q = a, jnp.where(left, c - b, b)
    swap = jnp.minimum(c - p, 0) + jnp.minimum(c - q, 0) > jnp.minimum(p, 0) + jnp.minimum(q, 0)
    exponent = jnp.where(left, -jnp.where(swap, b, a), jnp.where(swap, excess, 0))
    p, q = jnp.where(swap, c - a, p), jnp.where(swap, jnp.where(left, b, c - b), q)
    end, gap = jnp.where(left, z / (z - 1), z), jnp.where(left, 1 / (1 - z), 1 - z)
    regular = jnp.isfinite(excess) & ~is_pole(c) & (end > 0) & (gap > 0)
    log_factor = exponent * jnp.log1p(-z)
    general = _in_unit_interval(p, q, c, end, gap, log_factor, regular & ~plain & ~euler)

    sign, log_at_one = _gauss_sum(a, b, c)
    falls = is_whole(excess) & (excess < 0) & ~is_pole(a) & ~is_pole(b)
    # With c a pole that equals a or b the series is 0 / 0; SciPy's conventions are kept.
    ambiguous = is_pole(c) & ((a == c) | (b == c)) & (plain_degree >= -c)
    value = cases(
        (z == 0, 1),
        (ambiguous & ~((z >= -1) & (z < 1)), jnp.inf),
        (ambiguous & (b != c), (1 - z) ** -b),
        (plain, finite_sum),
        (jnp.isnan(excess + z), jnp.nan),
        (euler & ((z < 1) | falls), (1 - z) ** excess * finite_sum),
        (regular, general),
        ((z == 1) & (excess > 0) & ~is_pole(c), sign * jnp.exp(log_at_one)),
        ((z == 1) & (excess <= -1) & ~is_pole(c), gammasgn(jnp.stack([a, b, c])).prod(0) * jnp.inf),
        ((z > 1) & falls, parity(excess) * jnp.inf),
        ((z >= 1) | is_pole(c), jnp.inf),
        otherwise=jnp.full_like(z, jnp.nan),
    )
    # An infinite value has no derivative, rather than the zero derivative of a constant.
    return value * jnp.where(jnp.isfinite(value), 1, jnp.nan) if varied else value
