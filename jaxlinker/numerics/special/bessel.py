"""Bessel functions of the first and second kinds."""

import math
from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics.special.calculus import widened, with_partials
from jaxlinker.numerics.special.debye import debye_sums
from jaxlinker.numerics.special.elementary import is_whole, parity, sincospi
from jaxlinker.numerics.special.gamma_family import gamma
from jaxlinker.numerics.special.loops import Arrays, cases, converge, polynomial

_SERIES_END = 4
_LONGEST_RECURRENCE = 1e6


def _series_step(k: Array, state: Arrays, parameters: Arrays) -> tuple[Arrays, list]:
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


def continue_leftwards(value: Array, v: Array, x: Array) -> Array:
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
    waves = x > size
    r = jnp.sqrt(abs(x - size)) * jnp.sqrt(x + size)
    sign = jnp.where(waves, -1, 1)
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
    return cases((waves, oscillating), (v > 0, falling), otherwise=reflected)


def _jv_dx(value: Array, v: Array, x: Array) -> Array:
    below, above = jv(neighbours(v, x), x)
    return (below - above) / 2


@widened
@with_partials(None, _jv_dx, variants=True)
def jv(v: Array, x: Array, *, varied: frozenset[int]) -> Array:
    """The Bessel function of the first kind, of real order."""
    order, size = fold_order(v, varied), abs(x)
    margin = 9 * jnp.cbrt(size) + 2
    falls_from, waves_until = jnp.maximum(size + margin, 20), size - margin
    direct = (abs(order) >= falls_from) | (abs(order) <= waves_until)
    by_series = ~direct & (size < _SERIES_END)
    series = power_series(order, size, -1, by_series)

    # Elsewhere recur downwards, the stable way, from the next order at which Debye's form holds.
    top = jnp.where((order < 0) & (waves_until > 1), -waves_until, falls_from)
    steps = jnp.where(direct | by_series, 0, jnp.ceil(top - order))
    feasible = steps <= _LONGEST_RECURRENCE
    steps = jnp.where(feasible, steps, 0)

    def down(carry: Arrays) -> Arrays:
        k, here, above = carry
        below = 2 * (order + k) / size * here - above
        return k - 1, jnp.where(k <= steps, below, here), jnp.where(k <= steps, here, above)

    start = _debye(jnp.stack([order + steps, order + steps + 1]), size)
    recurred = lax.while_loop(lambda c: c[0] > 0, down, (steps.max(initial=0), *start))[1]
    value = cases(
        (jnp.isnan(v + size) | jnp.isinf(x) | (v == -jnp.inf) | ~feasible, jnp.nan),
        (x == 0, at_origin(order)),
        (v == jnp.inf, 0),
        (by_series, series),
        otherwise=recurred,
    )
    return continue_leftwards(value * jnp.where(order == v, 1, parity(v)), v, x)


@cache
def _taylor(n: int) -> tuple[list[float], list[float]]:
    """The power series in J_n and in Y_n (DLMF 10.2.2 and 10.8.1), in x^2 / 4."""

    def psi(k: int) -> float:
        return math.fsum([-np.euler_gamma, *(1 / j for j in range(1, k + 1))])

    terms = {k: (-1) ** k / (math.factorial(k) * math.factorial(k + n)) for k in range(17, -1, -1)}
    return list(terms.values()), [term * (psi(k) + psi(k + n)) for k, term in terms.items()]


@cache
def _hankel(n: int) -> tuple[list[float], list[float]]:
    """Hankel's P and Q beyond the series' range, as polynomials in 8 / x - 1.

    They interpolate Hankel's integral, which the trapezoidal rule gives to rounding error.
    """
    s = np.arange(-56, 57) / 8
    weights = np.exp(-s * s) * s ** (2 * n)
    nodes = np.polynomial.chebyshev.chebpts1(19)
    values = (1 + 1j * np.outer(nodes + 1, s * s) / (4 * _SERIES_END)) ** (n - 0.5) - 1
    fit = np.polynomial.polynomial.polyfit(nodes, values @ weights / weights.sum(), len(nodes) - 1)
    fit[0] += 1
    return fit.real[::-1].tolist(), fit.imag[::-1].tolist()


def _whole_order(n: int, x: Array) -> tuple[Array, Array]:
    """J_n and Y_n for n = 0 or 1, and x >= 0."""
    first, second = ((x / 2) ** n * polynomial(terms, x * x / 4) for terms in _taylor(n))
    second = (2 * jnp.log(x / 2) * first - second - (2 / x if n else 0)) / math.pi

    p, q = (polynomial(terms, 2 * _SERIES_END / x - 1) for terms in _hankel(n))
    sine, cosine = jnp.sin(x), jnp.cos(x)
    real, imaginary = (sine - cosine, -sine - cosine) if n else (sine + cosine, sine - cosine)
    amplitude = lax.rsqrt(x) / math.sqrt(math.pi)
    near = x < _SERIES_END
    return (
        jnp.where(near, first, amplitude * (p * real - q * imaginary)),
        cases((x == 0, -jnp.inf), (near, second), otherwise=amplitude * (p * imaginary + q * real)),
    )


@widened
@with_partials(lambda y, x: -j1(x))
def j0(x: Array) -> Array:
    """jv(0, x)."""
    return _whole_order(0, abs(x))[0]


@widened
@with_partials(None)
def j1(x: Array) -> Array:
    """jv(1, x)."""
    sign = jnp.where(x < 0, -1, 1)
    return sign * _whole_order(1, sign * x)[0]


@widened
@with_partials(lambda y, x: -y1(x))
def y0(x: Array) -> Array:
    """The Bessel function of the second kind, of order 0."""
    return _whole_order(0, x)[1]


@widened
@with_partials(lambda y, x: y0(x) - y / x)
def y1(x: Array) -> Array:
    """The Bessel function of the second kind, of order 1."""
    return _whole_order(1, x)[1]
