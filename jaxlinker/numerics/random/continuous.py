"""Continuous distributions of one variable, other than gamma, beta and Pólya-gamma."""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics.random.bits import (
    Shape,
    exponentials,
    normals,
    sibling,
    to_normal,
    uniforms,
)
from jaxlinker.numerics.random.gammas import log_gamma
from jaxlinker.numerics.random.interface import Sampler, sampler
from jaxlinker.numerics.random.rejection import SPARE_STREAM, sample_by_rejection
from jaxlinker.numerics.random.selection import count_below


def _location_scale(standard: Callable[[Array], Array]) -> Sampler:
    """The sampler, with parameters (loc, scale), of `loc + scale * standard(uniform draw)`."""

    def location_scale(key: Array, loc: Array, scale: Array, shape: Shape) -> Array:
        return loc + scale * standard(uniforms(key, shape))

    return sampler()(location_scale)


normal = _location_scale(to_normal)
half_normal = _location_scale(lambda u: math.sqrt(2) * lax.erf_inv(u))
cauchy = _location_scale(lambda u: jnp.tan(math.pi * (u - 0.5)))
half_cauchy = _location_scale(lambda u: 1 / jnp.tan(math.pi / 2 * u))
gumbel = _location_scale(lambda u: -jnp.log(-jnp.log(u)))
laplace = _location_scale(lambda u: jnp.sign(0.5 - u) * jnp.log(2 * jnp.minimum(u, 1 - u)))
logistic = _location_scale(lambda u: jnp.log(u / (1 - u)))
moyal = _location_scale(lambda u: -jnp.log(2 * lax.erf_inv(u) ** 2))


@sampler()
def uniform(key: Array, low: Array, high: Array, shape: Shape) -> Array:
    """Uniform draws between `low` and `high`."""
    return low + (high - low) * uniforms(key, shape)


@sampler()
def exponential(key: Array, scale: Array, shape: Shape) -> Array:
    """Exponential draws of mean `scale`."""
    return scale * exponentials(key, shape)


@sampler()
def log_normal(key: Array, mean: Array, sigma: Array, shape: Shape) -> Array:
    """Draws whose logarithms are normal."""
    return jnp.exp(normal(key, mean, sigma, shape=shape))


@sampler()
def pareto(key: Array, b: Array, scale: Array, shape: Shape) -> Array:
    """Pareto draws of tail index `b`, from `scale` upwards."""
    return scale * jnp.exp(exponentials(key, shape) / b)


@sampler()
def weibull(key: Array, a: Array, shape: Shape) -> Array:
    """Weibull draws of unit scale; zero where `a` is zero, as in NumPy."""
    return jnp.where(a == 0, 0, exponentials(key, shape) ** (1 / a))


@sampler()
def truncated_exponential(key: Array, b: Array, loc: Array, scale: Array, shape: Shape) -> Array:
    """Standard exponential draws below `b`, scaled and shifted."""
    return loc - scale * jnp.log1p(uniforms(key, shape) * jnp.expm1(-b))


@sampler()
def triangular(key: Array, left: Array, mode: Array, right: Array, shape: Shape) -> Array:
    """Triangular draws."""
    u, width = uniforms(key, shape), right - left
    peak = (mode - left) / width
    below, above = left + width * jnp.sqrt(u * peak), right - width * jnp.sqrt((1 - u) * (1 - peak))
    return jnp.where(u < peak, below, above)


@sampler()
def generalized_gamma(key: Array, alpha: Array, p: Array, scale: Array, shape: Shape) -> Array:
    """`scale` times the `p`-th root of a gamma draw of shape `alpha / p`."""
    return scale * jnp.exp(log_gamma(key, alpha / p, shape=shape) / p)


@sampler()
def student_t(key: Array, df: Array, loc: Array, scale: Array, shape: Shape) -> Array:
    """Student's t draws; as in NumPy, NaN where `df` is infinite."""
    first, second = key, sibling(key)
    log_variance = jnp.log(df / 2) - log_gamma(first, df / 2, shape=shape)
    spread = jnp.where(df == jnp.inf, jnp.nan, jnp.exp(log_variance / 2))
    return normal(second, loc, scale * spread, shape=shape)


@sampler()
def skew_student_t(key: Array, a: Array, b: Array, loc: Array, scale: Array, shape: Shape) -> Array:
    """The skew t of Jones and Faddy (2003)."""
    first, second = key, sibling(key)
    # (2B - 1) / (2 sqrt(B (1 - B))) for a beta draw B, in a form that is finite when B rounds to 1.
    logit = log_gamma(first, a, shape=shape) - log_gamma(second, b, shape=shape)
    return loc + scale * jnp.sqrt(a + b) * jnp.sinh(logit / 2)


@sampler()
def skew_normal(key: Array, loc: Array, scale: Array, alpha: Array, shape: Shape) -> Array:
    """Azzalini's skew normal."""
    x, y = normals(key, (2, *shape))
    return loc + scale * (alpha * abs(x) + y) / jnp.hypot(1, alpha)


@sampler()
def rice(key: Array, b: Array, scale: Array, shape: Shape) -> Array:
    """The length of a standard normal pair centred `b` from the origin, times `scale`."""
    x, y = normals(key, (2, *shape))
    return scale * jnp.hypot(b + x, y)


@sampler()
def wald(key: Array, mean: Array, lam: Array, shape: Shape) -> Array:
    """Inverse Gaussian draws (Michael, Schucany and Haas 1976)."""
    w = mean / (2 * lam) * normals(key, shape) ** 2
    # The two roots are mean * ratio and mean / ratio; this form of the smaller does not cancel.
    ratio = 1 + w + jnp.sqrt(w) * jnp.sqrt(2 + w)
    return jnp.where(uniforms(key, shape, 1) * (1 + ratio) < 1, mean * ratio, mean / ratio)


def _propose_angle(u: Array, v: Array, kappa: Array) -> tuple[Array, Array]:
    """Best and Fisher (1979), in half angles so that it holds from kappa 0 to infinity."""
    least = (1 + 1 / (jnp.hypot(1, 2 * kappa) + 2 * kappa)) / 2
    tangent = jnp.sqrt(least / (least + 2 * kappa)) * jnp.tan(math.pi * (u - 0.5))
    c = least + 2 * kappa * tangent**2 / (1 + tangent**2)
    return 2 * jnp.arctan(tangent), v > c * jnp.exp(1 - c)


@sampler()
def von_mises(key: Array, mu: Array, kappa: Array, shape: Shape) -> Array:
    """Angles between -pi and pi."""
    angle = mu + sample_by_rejection(key, _propose_angle, [kappa], shape)
    return angle - 2 * math.pi * jnp.round(angle / (2 * math.pi))


def _propose_tail(u: Array, v: Array, near: Array, far: Array) -> tuple[Array, Array]:
    """A normal draw between positive bounds, from a Rayleigh proposal (Marsaglia 1964)."""
    excess = -2 * jnp.log1p(u * jnp.expm1((near - far) * (near + far) / 2))
    stretch = jnp.sqrt(1 + excess / near / near)
    return near * stretch, v * stretch > 1


@sampler()
def truncated_normal(
    key: Array, loc: Array, scale: Array, lower: Array, upper: Array, shape: Shape
) -> Array:
    """Normal draws between `lower` and `upper`, however far in a tail these lie."""
    a, b = (lower - loc) / scale, (upper - loc) / scale
    sign = jnp.where(b < 0, -1, 1)
    near, far = jnp.where(b < 0, -b, a), jnp.where(b < 0, -a, b)
    in_tail = near > 1
    bounds = [jnp.where(in_tail, near, 1), jnp.where(in_tail, far, 2)]
    tail = sample_by_rejection(key, _propose_tail, bounds, shape, in_tail)

    low, high = lax.erf(near / math.sqrt(2)), lax.erf(far / math.sqrt(2))
    limit = 1 - jnp.finfo(loc.dtype).epsneg
    level = jnp.clip(low + (high - low) * uniforms(key, shape, SPARE_STREAM), -limit, limit)
    centre = math.sqrt(2) * lax.erf_inv(level)
    return jnp.clip(loc + scale * sign * jnp.where(in_tail, tail, centre), lower, upper)


@sampler(core_ndims=[1, 1, 1])
def piecewise_linear(key: Array, x: Array, pdf: Array, cdf: Array, shape: Shape) -> Array:
    """Draws from the density that joins the points (`x`, `pdf`), whose integral at `x` is `cdf`."""
    u = uniforms(key, shape)
    piece = count_below(cdf[..., 1:-1], u)[..., None]

    def at(table: Array) -> Array:
        return jnp.take_along_axis(lax.broadcast_to_rank(table, piece.ndim), piece, -1)[..., 0]

    height, slope, mass = at(pdf), at(jnp.diff(pdf) / jnp.diff(x)), u - at(cdf)
    # The root of height * t + slope * t**2 / 2 = mass, in the form that allows a zero slope.
    return at(x) + 2 * mass / (height + jnp.sqrt(jnp.maximum(height**2 + 2 * slope * mass, 0)))
