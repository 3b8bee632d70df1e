"""The regularised incomplete beta function and its inverse. Throughout, y stands for 1 - x."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri

from jaxlinker.numerics import subnormal
from jaxlinker.numerics.special import tails
from jaxlinker.numerics.special.calculus import forward, widened, with_partials
from jaxlinker.numerics.special.elementary import log1p_deficit
from jaxlinker.numerics.special.gamma_family import (
    LOG_ROOT_2PI,
    gammaln1p,
    log_rising,
    stirling_error,
)
from jaxlinker.numerics.special.loops import Arrays, Stepped, cases, converge, integrate


def _log_peak(a: Array, b: Array) -> Array:
    """The largest value of the prefactor."""
    n = a + b
    errors = stirling_error(n) - stirling_error(a) - stirling_error(b)
    return 0.5 * (jnp.log(a) + jnp.log(b / n)) - LOG_ROOT_2PI + errors


def _log_prefactor(a: Array, b: Array, x: Array, y: Array) -> Array:
    """The log of the prefactor x^a y^b / beta(a, b), without cancellation of its large terms."""
    n, excess = a + b, b * x - a * y
    return _log_peak(a, b) - tails.deviance(a, n * x, excess) - tails.deviance(b, n * y, -excess)


def _series_step(n: Array, state: Arrays, parameters: Arrays) -> Stepped:
    """The binomial series of the integrand, integrated term by term."""
    (total, term), (a, b, x) = state, parameters
    term = term * ((n - b) * x / n)
    change = term / (a + n)
    return (total + change, term), [(change, total)]


def _fraction_step(n: Array, state: Arrays, parameters: Arrays) -> Stepped:
    """The even part of DLMF 8.17.22, written in a y - b x so that nothing cancels for large a."""
    a, b, x, y = parameters
    below, above = a + (2 * n - 1), a + (2 * n + 1)
    w = n * (b - n) * x
    numerator = (a + (n - 1)) / below * ((a + b + (n - 1)) * x / below) * w
    denominator = n + w / below + (a + n) / above * (a * y - b * x + 1 + n * (1 + y))
    return tails.fraction_step(state, numerator, denominator)


def _quadrature(a: Array, b: Array, x: Array, y: Array, needed: Array) -> Array:
    """The lower tail over the prefactor, integrated in the logit."""
    n, slope = a + b, a * y - b * x
    end = tails.cutoff(slope, n * x * y)
    # The exponent is symmetric in (x, u) and (y, -u); the smaller of x and y cancels least.
    least, direction = jnp.where(x < y, x, y), jnp.where(x < y, -1, 1)

    def integrand(t: Array) -> Array:
        u = direction * end * t
        growth = jnp.expm1(u)
        inner = log1p_deficit(least * growth, jnp.log1p(least * growth))
        return jnp.exp(-slope * end * t - n * (least * log1p_deficit(growth, u) - inner))

    return end * integrate(integrand, tails.QUADRATURE_POINTS, needed)


@jax.jit
def _log_tail(a: Array, b: Array, x: Array, y: Array) -> tuple[Array, Array, Array]:
    """The logarithm of one tail, whether it is the lower one, and that of the prefactor."""
    inside = (a > 0) & (b > 0) & (a + b < jnp.inf) & (x > 0) & (y > 0)
    prefactor = _log_prefactor(a, b, x, y)
    large = (jnp.minimum(a, b) >= tails.LARGE_SHAPE) & (abs(a * y - b * x) < a / (a + b) * b / 2)
    lower = x * (b + 1) < y * (a + 1)
    a, b, x, y = (jnp.where(lower, *pair) for pair in ((a, b), (b, a), (x, y), (y, x)))

    series = converge(_series_step, (0, 1), (a, b, x), inside & (a < 1))[0]
    first = (1 + 1 / a) / (a * y - b * x + 1)
    by_fraction = inside & (a >= 1) & ~large
    fraction = converge(_fraction_step, (first,) * 3, (a, b, x, y), by_fraction)[0]
    ratio = jnp.where(large, _quadrature(a, b, x, y, inside & large), fraction)
    # Each term here is of the order of a, which keeps the other tail accurate as a -> 0.
    small = a * subnormal.log(x) + log_rising(b, a) - gammaln1p(a) + jnp.log1p(a * series)
    return jnp.where(a < 1, small, prefactor + jnp.log(ratio)), lower, prefactor


@with_partials(None, None, None)
def _density(a: Array, b: Array, x: Array) -> Array:
    near, far, gap = jnp.where(x == 0, a, b), jnp.where(x == 0, b, a), jnp.where(x == 0, x, 1 - x)
    at_end = cases(
        (near < 1, jnp.inf),
        (near == 1, far * (1 - (far - 1) * gap)),
        (near == 2, far * (far + 1) * gap),
        otherwise=jnp.zeros_like(x),
    )
    return cases(
        ((a < 0) | (b < 0), jnp.nan),
        (gap == 0, at_end),
        otherwise=jnp.exp(_log_prefactor(a, b, x, 1 - x) - subnormal.log(x * (1 - x))),
    )


@widened
@with_partials(None, None, lambda p, a, b, x: _density(a, b, x))
def betainc(a: Array, b: Array, x: Array) -> Array:
    """The regularised incomplete beta function."""
    log_tail, lower, _ = _log_tail(a, b, x, 1 - x)
    at_zero, at_one = (a == 0) | (b == jnp.inf), (b == 0) | (a == jnp.inf)
    return cases(
        (~((a >= 0) & (b >= 0) & (x >= 0) & (x <= 1)) | (at_zero & at_one), jnp.nan),
        (x == 0, 0),
        ((x == 1) | at_zero, 1),
        (at_one, 0),
        otherwise=tails.probability(log_tail, lower),
    )


def _quantile_slope(index: int, x: Array, a: Array, b: Array) -> Array:
    """The implicit derivative in a shape."""
    at_end = (x == 0) | (x == 1)
    return -forward(betainc, index, a, b, x) / _density(a, b, jnp.where(at_end, a / (a + b), x))


@widened
@with_partials(
    lambda x, a, b, p: _quantile_slope(0, x, a, b),
    lambda x, a, b, p: _quantile_slope(1, x, a, b),
    lambda x, a, b, p: 1 / _density(a, b, x),
)
def betaincinv(a: Array, b: Array, p: Array) -> Array:
    """The inverse of betainc in its last argument."""
    valid = (a > 0) & (b > 0) & (p >= 0) & (p <= 1)
    active = valid & (p > 0) & (p < 1) & (a + b < jnp.inf)
    flip = p > 0.5
    a, b, smaller = jnp.where(flip, b, a), jnp.where(flip, a, b), jnp.where(flip, 1 - p, p)
    target = subnormal.log(smaller)

    # The unknown is the logit u, in which the tail is log-concave and below exp(a u) / (a beta).
    log_beta = -a * jnp.log1p(b / a) - b * jnp.log1p(a / b) - _log_peak(a, b)
    limit = -jnp.log(jnp.finfo(p.dtype).tiny) - 1
    bound = jnp.clip((target + jnp.log(a) + log_beta) / a - 1, -limit, limit)
    normal = jnp.log(a / b) + ndtri(smaller) * jnp.sqrt(1 / a + 1 / b)
    estimate = jnp.where(b > 1, normal, jnp.log(a / -target))
    guess = jnp.maximum(bound, jnp.where(a > 1, estimate, bound))

    def residual(u: Array) -> tuple[Array, Array]:
        x = jnp.where(active, lax.logistic(u), 0)
        log_tail, lower, prefactor = _log_tail(a, b, x, lax.logistic(-u))
        log_tail = tails.log_probability(log_tail, lower)
        error = log_tail - target
        return error, jnp.clip(u - error * jnp.exp(log_tail - prefactor), bound, limit)

    u = tails.newton(residual, guess, active)
    u = jnp.where(abs(u) >= limit, u * jnp.inf, u)
    x = lax.logistic(jnp.where(flip, -u, u))
    return cases((active, x), (valid & (smaller == 0), p), otherwise=jnp.full_like(x, jnp.nan))
