"""The gamma function, its logarithm, and the derivatives of that.

JAX's own gammaln and digamma are slower on the CPU, and in recent versions they are custom calls,
which keep XLA from fusing them and from compiling the loop around them into one kernel.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics import subnormal, varying
from jaxlinker.numerics.cpu.fusion import rarely
from jaxlinker.numerics.special.calculus import elementwise, forward, widened, with_partials
from jaxlinker.numerics.special.elementary import is_pole, is_whole, parity, sincospi, sinpi_reduced
from jaxlinker.numerics.special.loops import cases, polynomial

LOG_ROOT_2PI = 0.9189385332046728

# The next three are Chebyshev interpolants, written in powers of their variable.
# fmt: off
# gammaln(2 + t) / t, for |t| <= 1/2
_NEAR_TWO = (
    2.7475390051909663e-07, -5.811277768921246e-07, 9.242852225162277e-07, -1.9743106888421067e-06,
    4.3828545383846665e-06, -9.45628851510172e-06, 2.050601970174762e-05, -4.4923727564247656e-05,
    9.945761692157133e-05, -0.00022315497746292723, 0.0005096695196526673, -0.0011927539009983087,
    0.002890510330865901, -0.007385551028935545, 0.02058080842778338, -0.06735230105319563,
    0.3224670334241132, 0.42278433509846713,
)
# x times the error of Stirling's formula, in 1 / x^2, for x >= 5/2
_STIRLING = (
    -7.799039484906417, 9.831640759734448, -5.775768193222592, 2.1363625445446437,
    -0.5761891073390012, 0.12798862176272194, -0.02692131299823508, 0.006309103536112234,
    -0.0019147451477015194, 0.0008416995179118486, -0.0005952375135520769, 0.000793650790142904,
    -0.0027777777777693072, 0.08333333333333333,
)
# (digamma(x) - log((x + 1) / (root + 1))) x / (x - root), in (x - 3/2) / (x + 3/2), for x >= 0
_DIGAMMA = (
    -9.74633110456949e-12, -1.2283652717095328e-11, 3.92408999832157e-11, 1.6739920286508658e-10,
    -1.466273338838844e-11, 6.637542888314881e-10, -5.096792238235735e-09, 1.499640317646292e-08,
    -1.0185955896422214e-07, 4.886648286241732e-07, -2.24501674275303e-06, 1.2042577924626213e-05,
    -5.819186974742631e-05, 0.0002777560116353787, -0.0014157173595234175, 0.00677178988259132,
    -0.02796011669430974, 0.10126687290789513, 0.8219320155290604,
)
# The Bernoulli numbers B_2, B_4, ..., B_20
_BERNOULLI = (
    1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510, 43867 / 798,
    -174611 / 330,
)
# fmt: on
_DIGAMMA_ROOT = 1.4616321449683622
_SHIFT = 10


def _gammaln_near_two(t: Array) -> Array:
    return t * polynomial(_NEAR_TWO, t)


def _stirling_series(x: Array) -> Array:
    inverse = 1 / x
    return inverse * polynomial(_STIRLING, inverse * inverse)


def _stirling(x: Array, log_x: Array) -> Array:
    return (x - 0.5) * (log_x - 1) + (LOG_ROOT_2PI - 0.5)


def _gammaln_positive(x: Array) -> Array:
    whole = jnp.round(x)
    # One logarithm serves Stirling's formula and the steps from x up to about 2.
    log = subnormal.log(jnp.where(x <= 0.5, x * (1 + x), x))
    small = _gammaln_near_two(x - whole) - jnp.where(whole == 2, 0, log)
    return jnp.where(x >= 2.5, _stirling(x, log) + _stirling_series(x), small)


@elementwise
@with_partials(lambda y, x: digamma(x))
def gammaln(x: Array) -> Array:
    """log |gamma(x)|."""
    size = abs(x)
    positive = _gammaln_positive(size)

    def reflected() -> Array:
        sine = abs(sinpi_reduced(size - jnp.round(size))) / math.pi
        return -subnormal.log(sine * size) - positive

    return jnp.where(jnp.isinf(x), x, rarely(x < -1e-18, reflected, positive))


def _digamma(x: Array) -> Array:
    y = jnp.where(x < 0, 1 - x, x)
    distance = y - _DIGAMMA_ROOT
    rest = polynomial(_DIGAMMA, 1 - 3 / (y + 1.5))
    positive = jnp.log1p(distance / (_DIGAMMA_ROOT + 1)) + distance / y * rest

    def reflected() -> Array:
        fraction = x - jnp.round(x)
        return positive - math.pi * (sinpi_reduced(0.5 - abs(fraction)) / sinpi_reduced(fraction))

    return rarely(x < 0, reflected, positive)


@elementwise
@with_partials(lambda y, x: trigamma(x))
def digamma(x: Array) -> Array:
    """The derivative of gammaln."""
    return cases((x == jnp.inf, x), ((x < 0) & is_whole(x), jnp.nan), otherwise=_digamma(x))


@elementwise
@with_partials(lambda y, x: polygamma(2, x))
def trigamma(x: Array) -> Array:
    """The second derivative of gammaln."""
    slope = forward(_digamma, 0, x)
    return cases(
        (is_pole(x), jnp.inf), (abs(x) < 1e-9, (1 / x) ** 2), (x > 1e17, 1 / x), otherwise=slope
    )


@widened
@with_partials(lambda y, x: y * digamma(x))
def gamma(x: Array) -> Array:
    """The gamma function; exact at the whole numbers up to 23."""
    size = abs(x)
    whole = jnp.round(size)
    product = varying.fori_loop(
        1, 23, lambda k, p: jnp.where(k < whole - 1, p * (size - k), p), jnp.ones_like(x)
    )
    below = cases((whole == 0, size * (1 + size)), (whole == 1, size), otherwise=jnp.ones_like(x))
    small = jnp.exp(_gammaln_near_two(size - whole)) * product / below
    # The power is split in two, as it overflows before the result does.
    capped = jnp.minimum(size, 180 if x.dtype == jnp.float64 else 38)
    root = capped ** (capped / 2 - 0.25)
    rest = root * jnp.exp(-capped) * jnp.exp(LOG_ROOT_2PI + _stirling_series(capped))
    positive = jnp.where(whole < 25, small, root * rest)
    return cases(
        (size < 1e-18, 1 / x),
        (is_pole(x), jnp.nan),
        (x < 0, math.pi / sincospi(x)[0] / (size * positive)),
        otherwise=positive,
    )


def gammasgn(x: Array) -> Array:
    """The sign of gamma(x), away from its poles."""
    return jnp.where(x > 0, 1, parity(jnp.floor(x)))


def gammaln1p(a: Array) -> Array:
    """gammaln(1 + a) for 0 <= a <= 3/2, to full relative accuracy near 0."""
    return jnp.where(a < 0.5, _gammaln_near_two(a) - jnp.log1p(a), _gammaln_near_two(a - 1))


def stirling_error(x: Array) -> Array:
    """gammaln(x) - ((x - 1/2) log x - x + log sqrt(2 pi)), for x > 0."""
    small = _gammaln_positive(x) - _stirling(x, jnp.log(x))
    return jnp.where(x >= 2.5, _stirling_series(x), small)


def log_rising(x: Array, a: Array) -> Array:
    """gammaln(x + a) - gammaln(x) for x > 0 and 0 <= a <= 1, to full accuracy as a -> 0."""
    excess = a / x
    for k in (1, 2):
        excess += a / (x + k) * (1 + excess)
    x = x + 3
    # Horner's rule for the divided difference of Stirling's series between the two points.
    u, v = 1 / x, 1 / (x + a)
    value, divided = jnp.zeros_like(u), jnp.zeros_like(v)
    for coefficient in _STIRLING:
        value, divided = value * (u * u) + coefficient, divided * (v * v) + value
    series = -a * u * v * (value + v * (u + v) * divided)
    return (x - 0.5) * jnp.log1p(a / x) + a * (jnp.log(x + a) - 1) + series - jnp.log1p(excess)


def _hurwitz(s: Array, q: Array) -> Array:
    """The Euler-Maclaurin sum for s > 1 and q > 0."""
    zero = jnp.zeros_like(s * q)
    head = varying.fori_loop(0, _SHIFT, lambda k, total: total + (q + k) ** -s, zero)
    end = q + _SHIFT
    tail = zero
    for k in range(len(_BERNOULLI), 0, -1):
        ratio = (s + (2 * k - 1)) / end * ((s + 2 * k) / end)
        tail = _BERNOULLI[k - 1] / math.factorial(2 * k) + ratio * tail
    power = end ** (1 - s)
    return head + jnp.where(power == 0, 0, power * (1 / (s - 1) + (0.5 + s / end * tail) / end))


@widened
@with_partials(None, lambda y, s, q: -s * zeta(s + 1, q))
def zeta(s: Array, q: Array) -> Array:
    """The Hurwitz zeta function: the sum of (k + q)^-s over k >= 0."""
    s, q = jnp.broadcast_arrays(s, q)
    # The terms with k + q < 0 are, up to sign, the difference of two more such sums.
    first = jnp.where(q < 0, q - jnp.floor(q), q)
    right, left, beyond = _hurwitz(s, jnp.stack([first, jnp.ceil(q) - q, 1 - q]))
    sign = parity(s)
    return cases(
        (s == 1, jnp.inf),
        (s < 1, jnp.nan),
        (is_pole(q), jnp.inf),
        ((q < 0) & ~is_whole(s), jnp.nan),
        (q < 0, (right + sign * left) - sign * beyond),
        otherwise=right,
    )


@widened
@with_partials(lambda y, n, x: jnp.zeros_like(y), lambda y, n, x: polygamma(n + 1, x))
def polygamma(n: Array, x: Array) -> Array:
    """The n-th derivative of digamma, for a whole number n >= 0."""
    higher = jnp.where(is_whole(n), -parity(n) * gamma(n + 1) * zeta(n + 1, x), jnp.nan)
    return jnp.where(n == 0, digamma(x), higher)
