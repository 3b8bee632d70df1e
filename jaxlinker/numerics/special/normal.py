"""The error function, the normal distribution function, their inverses, and Owen's T."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import ndtri as _ndtri

from jaxlinker.numerics import subnormal, varying
from jaxlinker.numerics.cpu.fusion import rarely
from jaxlinker.numerics.special.calculus import elementwise, forward, widened, with_partials
from jaxlinker.numerics.special.elementary import exp_square
from jaxlinker.numerics.special.loops import cases, integrate, polynomial

_ROOT_PI = math.sqrt(math.pi)
_ROOT_HALF = math.sqrt(0.5)
_ERFC_SERIES = [math.prod(0.5 - k for k in range(1, n + 1)) for n in range(6, -1, -1)]

# The Chebyshev interpolant of (1 + 2x) erfcx(x) for x >= 0, in powers of (x - 4) / (x + 4).
# fmt: off
_ERFCX = (
    9.655408225482863e-10, 1.5712153638319064e-09, -1.2544825403855518e-08, -1.6357383982124768e-08,
    1.0683442926744586e-07, 7.111912428010423e-08, -8.218020654813044e-07, 2.980596055322769e-07,
    5.707239573693257e-06, -1.1225140354449658e-05, -2.439811794207995e-05, 0.0001506231178516207,
    -0.00019925700412184815, -0.0007577737141838885, 0.005031970032548695, -0.01619773397992426,
    0.0371675155318432, -0.06633036582050367, 0.09373283499865172, -0.10103906603585294,
    0.0680970542546862, 0.015379652102610162, -0.1396211168405625, 1.2329951186255526,
)
# fmt: on


@elementwise
def erf(x: Array) -> Array:
    """The error function."""
    if x.dtype == jnp.float64:
        return lax.erf(x)
    # XLA's float32 form can miss the last bit near 1, which is all that 1 - erf(x) is left with.
    return jnp.where(abs(x) > 1, jnp.sign(x) * (1 - lax.erfc(abs(x))), lax.erf(x))


@elementwise
@with_partials(lambda y, x: -2 / _ROOT_PI * subnormal.exp(-x * x))
def erfc(x: Array) -> Array:
    """1 - erf(x)."""
    # XLA's is zero where the value would be subnormal. The asymptotic series serves there.
    start = math.sqrt(-math.log(jnp.finfo(x.dtype).tiny)) - 0.3
    far = jnp.maximum(x, start)
    inverse = 1 / far
    series = polynomial(_ERFC_SERIES, inverse * inverse) * (inverse / _ROOT_PI)
    return jnp.where(x > start, subnormal.quick_exp(-far * far) * series, lax.erfc(x))


def _erfcx_positive(x: Array) -> Array:
    return 0.5 * polynomial(_ERFCX, 1 - 8 / (x + 4)) / (x + 0.5)


def _erfcx_dx(value: Array, x: Array) -> Array:
    # Normal log-CDFs overflow erfcx in a branch that they do not take. Its zero cotangent would
    # turn an infinite slope into NaN, so the slope stays finite.
    left = jnp.maximum(2 * x * value - 2 / _ROOT_PI, jnp.finfo(x.dtype).min)
    return jnp.where(x < 1, left, forward(_erfcx_positive, 0, jnp.maximum(x, 0.5)))


@elementwise
@with_partials(_erfcx_dx)
def erfcx(x: Array) -> Array:
    """exp(x^2) erfc(x)."""
    positive = _erfcx_positive(abs(x))
    return jnp.where(x < 0, 2 * exp_square(x, 1) - positive, positive)


def _far_erfcinv(y: Array) -> Array:
    """The x at which erfc(x) / 2 is exp(y), for y below -60."""

    def newton(_: int, x: Array) -> Array:
        scaled = _erfcx_positive(x)
        return x - (x * x + y - jnp.log(scaled / 2)) * (_ROOT_PI / 2) * scaled

    return varying.fori_loop(
        0, 3, newton, jnp.sqrt(-y - 0.5 * jnp.log(-y) - math.log(2 * _ROOT_PI))
    )


def _quantile(x: Array, factor: float) -> Array:
    """ndtri(factor x). JAX's own takes a subnormal number for the least normal one."""

    def far() -> Array:
        return -_far_erfcinv(subnormal.log(x) + math.log(factor)) / _ROOT_HALF

    return rarely((x > 0) & (x < jnp.finfo(x.dtype).tiny / factor), far, _ndtri(factor * x))


@elementwise
@with_partials(lambda y, x: _ROOT_PI / _ROOT_HALF * jnp.exp(0.5 * y * y))
def ndtri(x: Array) -> Array:
    """The inverse of the standard normal distribution function."""
    return _quantile(x, 1)


@elementwise
@with_partials(lambda y, x: -_ROOT_PI / 2 * jnp.exp(y * y))
def erfcinv(x: Array) -> Array:
    """The inverse of erfc."""
    return jnp.where((x < 0) | (x > 2), jnp.nan, -_ROOT_HALF * _quantile(x, 0.5))


@elementwise
@with_partials(lambda y, x: _ROOT_PI / 2 * jnp.exp(y * y))
def erfinv(x: Array) -> Array:
    """The inverse of erf."""
    # XLA's own form squares x, which costs it several digits near 1.
    outer = jnp.where(abs(x) > 1, jnp.nan, -_ROOT_HALF * _ndtri((1 - abs(x)) / 2))
    return jnp.where(abs(x) < 0.9, lax.erf_inv(x), jnp.sign(x) * outer)


def _cdf_over_density(x: Array) -> Array:
    return _ROOT_PI * _ROOT_HALF * erfcx(-_ROOT_HALF * x)


def _upper_tail(x: Array) -> Array:
    """The normal probability beyond x >= 0."""
    return 0.5 * _erfcx_positive(_ROOT_HALF * x) * exp_square(x, -0.5)


@elementwise
@with_partials(lambda y, x: 1 / _cdf_over_density(x))
def log_ndtr(x: Array) -> Array:
    """The logarithm of the standard normal distribution function."""
    lower = jnp.log(0.5 * _erfcx_positive(_ROOT_HALF * abs(x))) - 0.5 * x * x
    return jnp.where(x < 0, lower, jnp.log1p(-_upper_tail(abs(x))))


@widened
@with_partials(lambda z, y: _cdf_over_density(z))
def ndtri_exp(y: Array) -> Array:
    """The inverse of log_ndtr."""
    upper = y > -math.log(2)
    z = _ndtri(jnp.where(upper, -jnp.expm1(y), jnp.exp(y)))
    far = _far_erfcinv(jnp.where(upper, subnormal.log(-y), y)) / _ROOT_HALF
    return cases(
        (y > 0, jnp.nan),
        (y == -jnp.inf, y),
        (y < -60, -far),
        ((y < 0) & (y > -jnp.finfo(y.dtype).tiny), far),
        (upper, -z),
        otherwise=z,
    )


def _owens_t_dh(value: Array, h: Array, a: Array) -> Array:
    return -jnp.exp(-0.5 * h * h) * lax.erf(_ROOT_HALF * a * h) * (_ROOT_HALF / (2 * _ROOT_PI))


def _owens_t_da(value: Array, h: Array, a: Array) -> Array:
    return jnp.exp(-0.5 * h * h * (1 + a * a)) / (2 * math.pi * (1 + a * a))


@widened
@with_partials(_owens_t_dh, _owens_t_da)
def owens_t(h: Array, a: Array) -> Array:
    """Owen's T function."""
    h, slope = abs(h), abs(a)
    # Owen's identity trades a slope above 1 for its inverse.
    steep = slope > 1
    product = jnp.where(h == 0, 0, h * slope)
    height = jnp.minimum(jnp.where(steep, product, h), 40)
    # Past 8.6 standard deviations the integrand is below rounding.
    end = jnp.minimum(jnp.where(steep, 1 / slope, slope), 8.6 / height)

    def integrand(t: Array) -> Array:
        x = end * t
        return jnp.exp(-0.5 * (height * x) ** 2) / (1 + x * x)

    integral = end * integrate(integrand, 28, jnp.array(True))
    direct = exp_square(height, -0.5) * integral / (2 * math.pi)
    near, far = _upper_tail(h), _upper_tail(product)
    return jnp.sign(a) * jnp.where(steep, (near + far) / 2 - near * far - direct, direct)
