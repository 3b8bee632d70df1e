"""The regularised incomplete gamma functions and their inverses."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import ndtri

from jaxlinker.numerics import subnormal
from jaxlinker.numerics.special import tails
from jaxlinker.numerics.special.calculus import forward, widened, with_partials
from jaxlinker.numerics.special.elementary import log1p_deficit
from jaxlinker.numerics.special.gamma_family import LOG_ROOT_2PI, gammaln, gammaln1p, stirling_error
from jaxlinker.numerics.special.loops import Arrays, Stepped, cases, converge, integrate


def _log_prefactor(a: Array, x: Array) -> Array:
    """The log of the prefactor x^a exp(-x) / gamma(a), without cancellation of its large terms."""
    return 0.5 * jnp.log(a) - LOG_ROOT_2PI - stirling_error(a) - tails.deviance(a, x, x - a)


def _series_step(n: Array, state: Arrays, parameters: Arrays) -> Stepped:
    """DLMF 8.7.1: its alternating form for a < 1, and its form with positive terms otherwise."""
    (total, term), (a, x) = state, parameters
    term = term * jnp.where(a < 1, -x / n, x / (a + n))
    change = jnp.where(a < 1, term / (a + n), term)
    return (total + change, term), [(change, total)]


def _fraction_step(n: Array, state: Arrays, parameters: Arrays) -> Stepped:
    """Legendre's continued fraction for the upper tail."""
    a, x = parameters
    return tails.fraction_step(state, n * (a - n), x - a + (2 * n + 1))


def _quadrature(a: Array, x: Array, needed: Array) -> Array:
    """The tail on the side of x away from a, over the prefactor, integrated in log t."""
    end = jnp.where(x < a, -1, 1) * tails.cutoff(abs(x - a), x)

    def integrand(t: Array) -> Array:
        u = end * t
        return jnp.exp((a - x) * u - x * log1p_deficit(jnp.expm1(u), u))

    return abs(end) * integrate(integrand, tails.QUADRATURE_POINTS, needed)


@jax.jit
def _log_tail(a: Array, x: Array) -> tuple[Array, Array, Array]:
    """The logarithm of one tail, whether it is the lower one, and that of the prefactor."""
    inside = (a > 0) & (a < jnp.inf) & (x > 0) & (x < jnp.inf)
    lower = x < jnp.maximum(a, 2)
    large = (a >= tails.LARGE_SHAPE) & (abs(x - a) < a / 2)
    series = converge(_series_step, (0, 1), (a, x), inside & ~large & lower)[0]
    first = 1 / (x - a + 1)
    fraction = converge(_fraction_step, (first,) * 3, (a, x), inside & ~large & ~lower)[0]
    ratio = cases(
        (large, _quadrature(a, x, inside & large)), (lower, (1 + series) / a), otherwise=fraction
    )
    prefactor = _log_prefactor(a, x)
    # Each term here is of the order of a, which keeps the upper tail accurate as a -> 0.
    small = a * subnormal.log(x) - gammaln1p(a) + jnp.log1p(a * series)
    return jnp.where(lower & (a < 1), small, prefactor + jnp.log(ratio)), lower, prefactor


def _incomplete(a: Array, x: Array, upper: bool) -> Array:
    log_tail, lower, _ = _log_tail(a, x)
    empty, full = (x == 0) | (a == jnp.inf), (a == 0) | (x == jnp.inf)
    undefined = ~((a >= 0) & (x >= 0)) | ((a == x) & empty)
    return cases(
        (undefined, jnp.nan),
        (empty, float(upper)),
        (full, float(not upper)),
        otherwise=tails.probability(log_tail, lower != upper),
    )


@with_partials(None, None)
def _density(a: Array, x: Array) -> Array:
    at_zero = cases((a < 1, jnp.inf), (a == 1, 1 - x), (a == 2, x), otherwise=jnp.zeros_like(x))
    return cases(
        ((a < 0) | (x < 0), jnp.nan),
        (x == 0, at_zero),
        ((a == 0) | (a == jnp.inf) | (x == jnp.inf), 0),
        otherwise=jnp.exp(_log_prefactor(a, x) - subnormal.log(x)),
    )


@widened
@with_partials(None, lambda p, a, x: _density(a, x))
def gammainc(a: Array, x: Array) -> Array:
    """The regularised lower incomplete gamma function."""
    return _incomplete(a, x, upper=False)


@widened
@with_partials(None, lambda q, a, x: -_density(a, x))
def gammaincc(a: Array, x: Array) -> Array:
    """1 - gammainc(a, x)."""
    return _incomplete(a, x, upper=True)


def _quantile(a: Array, p: Array, q: Array) -> Array:
    """The point with lower tail p and upper tail q, of which the smaller is exact."""
    lower = p < q
    smaller = jnp.minimum(p, q)
    target = subnormal.log(smaller)
    # x^a / gamma(a + 1) bounds the lower tail, and equals it where x is tiny.
    log_factorial = jnp.where(a < 1, gammaln1p(a), gammaln(a + 1))
    bound = jnp.exp((jnp.where(lower, target, jnp.log1p(-q)) + log_factorial) / a)
    z = jnp.where(lower, 1, -1) * ndtri(smaller)
    wilson_hilferty = a * (1 - 1 / (9 * a) + z / (3 * jnp.sqrt(a))) ** 3
    exponential = jnp.where(lower, 0, 0.7 * (jnp.log(a) - target - 2))
    guess = jnp.maximum(bound, jnp.where(a > 0.5, wilson_hilferty, exponential))
    valid = (a > 0) & (a < jnp.inf) & (smaller > 0)
    active = valid & (guess > 0)

    # Both tails are log-concave in log x, so Newton's method overshoots at most once.
    def residual(u: Array) -> tuple[Array, Array]:
        log_tail, is_lower, prefactor = _log_tail(a, jnp.where(active, guess * jnp.exp(u), 0))
        log_tail = tails.log_probability(log_tail, is_lower == lower)
        error = log_tail - target
        step = jnp.where(lower, -error, error) * jnp.exp(log_tail - prefactor)
        return error, u + jnp.clip(step, -2, 2)

    x = guess * jnp.exp(tails.newton(residual, jnp.zeros_like(guess), active))
    return cases(
        (valid, x), (~(a >= 0), jnp.nan), (p == 0, 0), otherwise=jnp.where(q == 0, jnp.inf, jnp.nan)
    )


def _quantile_da(x: Array, a: Array, p: Array) -> Array:
    """The implicit derivative, which is the same for both inverses."""
    at_end = (x == 0) | (x == jnp.inf)
    return -forward(gammainc, 0, a, x) / _density(a, jnp.where(at_end, a, x))


@widened
@with_partials(_quantile_da, lambda x, a, p: 1 / _density(a, x))
def gammaincinv(a: Array, p: Array) -> Array:
    """The inverse of gammainc in its second argument."""
    return _quantile(a, p, 1 - p)


@widened
@with_partials(_quantile_da, lambda x, a, q: -1 / _density(a, x))
def gammainccinv(a: Array, q: Array) -> Array:
    """The inverse of gammaincc in its second argument."""
    return _quantile(a, 1 - q, q)
