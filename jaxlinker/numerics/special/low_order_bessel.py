"""Bessel functions of orders 0 and 1, as polynomials: far cheaper than those of any order."""

import math
from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxlinker.numerics import subnormal
from jaxlinker.numerics.special.calculus import elementwise, widened, with_partials
from jaxlinker.numerics.special.loops import cases, polynomial

# Where Hankel's forms take over from the power series, for J and Y, and for K.
_HANKEL_FROM_JY = 4
_HANKEL_FROM_K = 2


@cache
def _taylor(n: int) -> tuple[list[float], list[float]]:
    """The power series of DLMF 10.25.2 and 10.31.1, in x^2 / 4."""

    def psi(k: int) -> float:
        return math.fsum([-np.euler_gamma, *(1 / j for j in range(1, k + 1))])

    terms = {k: 1 / (math.factorial(k) * math.factorial(k + n)) for k in range(17, -1, -1)}
    return list(terms.values()), [term * (psi(k) + psi(k + n)) for k, term in terms.items()]


def _near_origin(n: int, x: Array, sign: int) -> tuple[Array, Array]:
    """For `sign` -1, J_n and pi Y_n / 2. For `sign` 1, I_n and (-1)^(n + 1) K_n."""
    first, rest = ((x / 2) ** n * polynomial(terms, sign * x * x / 4) for terms in _taylor(n))
    return first, subnormal.log(x / 2) * first - rest / 2 + (sign / x if n else 0)


@cache
def _hankel(n: int, start: complex, terms: int) -> np.ndarray:
    """sqrt(2 z / pi) exp(z) K_n(z) on the ray beyond `start`, as a polynomial in 2 start / z - 1.

    It interpolates Hankel's integral, which the trapezoidal rule gives to rounding error.
    """
    s = np.arange(-56, 57) / 8
    weights = np.exp(-s * s) * s ** (2 * n)
    nodes = np.polynomial.chebyshev.chebpts1(terms)
    values = (1 + np.outer(nodes + 1, s * s) / (4 * start)) ** (n - 0.5) - 1
    fit = np.polynomial.polynomial.polyfit(nodes, values @ weights / weights.sum(), terms - 1)
    fit[0] += 1
    return fit[::-1]


def _oscillating(n: int, x: Array) -> tuple[Array, Array]:
    """J_n and Y_n, for x >= 0."""
    first, second = _near_origin(n, x, -1)
    fit = _hankel(n, -1j * _HANKEL_FROM_JY, 19)
    p, q = (polynomial(part.tolist(), 2 * _HANKEL_FROM_JY / x - 1) for part in (fit.real, fit.imag))
    sine, cosine = jnp.sin(x), jnp.cos(x)
    real, imaginary = (sine - cosine, -sine - cosine) if n else (sine + cosine, sine - cosine)
    amplitude = lax.rsqrt(x) / math.sqrt(math.pi)
    near = x < _HANKEL_FROM_JY
    second = jnp.where(near, 2 / math.pi * second, amplitude * (p * imaginary + q * real))
    return (
        jnp.where(near, first, amplitude * (p * real - q * imaginary)),
        jnp.where(x == 0, -jnp.inf, second),
    )


@widened
@with_partials(lambda y, x: -j1(x))
def j0(x: Array) -> Array:
    """jv(0, x)."""
    return _oscillating(0, abs(x))[0]


@widened
@with_partials(None)
def j1(x: Array) -> Array:
    """jv(1, x)."""
    sign = jnp.where(x < 0, -1, 1)
    return sign * _oscillating(1, sign * x)[0]


@widened
@with_partials(lambda y, x: -y1(x))
def y0(x: Array) -> Array:
    """The Bessel function of the second kind, of order 0."""
    return _oscillating(0, x)[1]


@widened
@with_partials(lambda y, x: y0(x) - y / x)
def y1(x: Array) -> Array:
    """The Bessel function of the second kind, of order 1."""
    return _oscillating(1, x)[1]


@elementwise
def i0e(x: Array) -> Array:
    """ive(0, x)."""
    return lax.bessel_i0e(x)


@elementwise
def i1e(x: Array) -> Array:
    """ive(1, x)."""
    return lax.bessel_i1e(x)


def _unscale(value: Array, x: Array) -> Array:
    """value exp(|x|) in two factors, as the exponential overflows before the product does."""
    half = jnp.exp(abs(x) / 2)
    return value * half * half


@elementwise
@with_partials(lambda y, x: i1(x))
def i0(x: Array) -> Array:
    """iv(0, x)."""
    return _unscale(i0e(x), x)


def _i1_dx(value: Array, x: Array) -> Array:
    near = abs(x) < 1e-4
    return jnp.where(near, 0.5 + 3 / 16 * x * x, i0(x) - value / jnp.where(near, 1, x))


@elementwise
@with_partials(_i1_dx)
def i1(x: Array) -> Array:
    """iv(1, x)."""
    return _unscale(i1e(x), x)


def _decaying(n: int, x: Array, scaled: bool) -> Array:
    """K_n, times exp(x) if `scaled`."""
    near = (-1) ** (n + 1) * _near_origin(n, x, 1)[1]
    far = polynomial(_hankel(n, _HANKEL_FROM_K, 24).tolist(), 2 * _HANKEL_FROM_K / x - 1)
    far *= math.sqrt(math.pi / 2) * lax.rsqrt(x)
    near, far = (near * jnp.exp(x), far) if scaled else (near, far * subnormal.exp(-x))
    return cases((x == 0, jnp.inf), (x < _HANKEL_FROM_K, near), otherwise=far)


@widened
@with_partials(lambda y, x: -k1(x))
def k0(x: Array) -> Array:
    """kv(0, x)."""
    return _decaying(0, x, scaled=False)


@widened
@with_partials(lambda y, x: -k0(x) - y / x)
def k1(x: Array) -> Array:
    """kv(1, x)."""
    return _decaying(1, x, scaled=False)


@widened
@with_partials(None)
def k0e(x: Array) -> Array:
    """kve(0, x)."""
    return _decaying(0, x, scaled=True)


@widened
@with_partials(None)
def k1e(x: Array) -> Array:
    """kve(1, x)."""
    return _decaying(1, x, scaled=True)
