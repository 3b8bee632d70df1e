"""Poisson, binomial and hypergeometric draws, and the counts that are built from them.

Counts are held as floats, so they are exact up to 2**53 (2**24 where JAX has no float64).
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxlinker.numerics import varying
from jaxlinker.numerics.random.bits import (
    Shape,
    computed_once,
    exponentials,
    sibling,
    split,
    uniforms,
)
from jaxlinker.numerics.random.gammas import beta, gamma
from jaxlinker.numerics.random.interface import sampler
from jaxlinker.numerics.random.rejection import SPARE_STREAM, sample_by_rejection

# Hörmann's rejection envelopes hold from this mean on. Below it the CDF is inverted.
_LARGE_MEAN = 10
_TERMS_PER_PASS = 6
_Pair = tuple[Array, Array]

_HALF_LOG_2PI = math.log(2 * math.pi) / 2
# The error of Stirling's formula for lgamma(z): exact up to z = 6, then a series good to 1e-13.
_STIRLING_ERRORS = [
    math.lgamma(z) - (z - 0.5) * math.log(z) + z - _HALF_LOG_2PI for z in range(1, 7)
]
_STIRLING_SERIES = 1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360


def _log_weight(count: Array, mean: Array, deviation: Array) -> Array:
    """The log Poisson probability of `count`, plus log(2 pi mean) / 2.

    `deviation` is count - mean. In terms of it the error grows with the square root of the
    mean, where count * log(mean) - lgamma(count + 1) would lose every digit at 1e15.
    """
    inverse = 1 / (count + 1)
    stirling_error = jnp.zeros_like(count)
    for coefficient in reversed(_STIRLING_SERIES):
        stirling_error = stirling_error * (inverse * inverse) + coefficient
    stirling_error *= inverse
    for small, exact in enumerate(_STIRLING_ERRORS):
        stirling_error = jnp.where(count == small, exact, stirling_error)
    return deviation + 1 - (count + 0.5) * jnp.log1p((deviation + 1) / mean) - stirling_error


def _floor_from(mean: Array, offset: Array) -> Array:
    """floor(mean + offset), without rounding the sum first."""
    whole = jnp.floor(mean)
    return whole + jnp.floor(mean - whole + offset)


def _invert(uniform: Array, first: Array, ratio: Callable[[Array, Array], Array]) -> Array:
    """The quantile of a count with P(0) = `first` and P(k) / P(k - 1) = `ratio(k, 1 / k)`."""
    # The probabilities may sum to a little under 1, so the search also ends with their tail.
    negligible = jnp.finfo(first.dtype).eps / 256
    State = tuple[Array, Array, Array]

    def add_terms(state: State) -> State:
        # `rest` is what the terms have left of the uniform draw, and in the end minus the count.
        ks, term, rest = state
        inverses = computed_once(1 / ks)
        for i in range(_TERMS_PER_PASS):
            term = term * ratio(ks[i], inverses[i])
            beyond = jnp.where(rest > term, rest - term, -ks[i])
            rest = jnp.where(rest > 0, jnp.where(term > negligible, beyond, 1 - ks[i]), rest)
        return ks + _TERMS_PER_PASS, term, rest

    ks = jnp.asarray(np.arange(1, _TERMS_PER_PASS + 1), first.dtype)
    state = ks, first, jnp.where(uniform > first, uniform - first, 0)
    return abs(varying.while_loop(lambda state: state[2].max(initial=0) > 0, add_terms, state)[2])


def _transformed(u: Array, a: Array, b: Array) -> _Pair:
    """Hörmann's map from a uniform draw to an offset from the centre, and its derivative."""
    inverse = 1 / jnp.minimum(u, 1 - u)
    return (2 * a * inverse + b) * (u - 0.5), a * inverse * inverse + b


def _propose_poisson(u: Array, v: Array, rate: Array) -> _Pair:
    """Transformed rejection, PTRS (Hörmann 1993)."""
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    offset, slope = _transformed(u, -0.059 + 0.02483 * b, b)
    count = _floor_from(rate, offset + 0.43)
    # The published envelope is up to 0.6% too low, at rates near 15.7.
    height = 1.01 * (1.1239 + 1.1328 / (b - 3.4)) * jnp.sqrt(2 * math.pi * rate)
    weight = jnp.exp(_log_weight(count, rate, count - rate))
    return count, (count < 0) | (v * height > weight * slope)


@sampler(int)
def poisson(key: Array, rate: Array, shape: Shape) -> Array:
    """Poisson draws."""
    large = rate >= _LARGE_MEAN
    low, high = jnp.where(large, 0, rate), jnp.where(large, rate, _LARGE_MEAN)
    few = _invert(uniforms(key, shape, SPARE_STREAM), jnp.exp(-low), lambda _, over: low * over)
    many = sample_by_rejection(key, _propose_poisson, [high], shape, large)
    return jnp.where(rate >= 0, jnp.where(large, many, few), jnp.nan)


def _log_binomial_weight(count: Array, n: Array, mean: Array) -> Array:
    deviation = count - mean
    return _log_weight(count, mean, deviation) + _log_weight(n - count, n - mean, -deviation)


def _propose_binomial(u: Array, v: Array, n: Array, p: Array, peak: Array) -> _Pair:
    """Transformed rejection, BTRS (Hörmann 1993), for p of at most 1/2."""
    mean = n * p
    spread = jnp.sqrt(mean * (1 - p))
    b = 1.15 + 2.53 * spread
    offset, slope = _transformed(u, -0.0873 + 0.0248 * b + 0.01 * p, b)
    count = _floor_from(mean, offset + 0.5)
    height = (2.83 + 5.1 / b) * spread
    weight = jnp.exp(_log_binomial_weight(count, n, mean) - peak)
    return count, (count < 0) | (count > n) | (v * height > weight * slope)


@sampler(int)
def binomial(key: Array, n: Array, p: Array, shape: Shape) -> Array:
    """The number of successes in `n` trials."""
    rare = jnp.minimum(p, 1 - p)
    large = n * rare >= _LARGE_MEAN

    low = jnp.where(large, 0, rare)
    odds = low / (1 - low)
    none = jnp.exp(n * jnp.log1p(-low))
    u = uniforms(key, shape, SPARE_STREAM)
    few = _invert(u, none, lambda k, over: odds * (n + 1 - k) * over)

    trials, high = jnp.where(large, n, 2 * _LARGE_MEAN), jnp.where(large, rare, 0.5)
    peak = _log_binomial_weight(_floor_from(trials * high, high), trials, trials * high)
    many = sample_by_rejection(key, _propose_binomial, [trials, high, peak], shape, large)

    count = jnp.where(large, many, few)
    return jnp.where((n >= 0) & (rare >= 0), jnp.where(p > 0.5, n - count, count), jnp.nan)


def _log_table_weight(count: Array, marked: Array, drawn: Array, total: Array) -> Array:
    """The log probability, up to a constant, of the 2x2 table with `count` in its first cell."""
    mean = drawn * marked / total
    deviation = count - mean
    cells = (0, 1), (marked, -1), (drawn, -1), (total - marked - drawn, 1)
    terms = [_log_weight(at + by * count, at + by * mean, by * deviation) for at, by in cells]
    return sum(terms[1:], terms[0])


def _propose_hypergeometric(
    u: Array, v: Array, marked: Array, drawn: Array, total: Array, peak: Array
) -> _Pair:
    """Ratio of uniforms (Stadlober 1989), with at most half the items marked and half drawn."""
    mean = drawn * marked / total
    variance = mean * (1 - marked / total) * (total - drawn) / (total - 1)
    width = math.sqrt(8 / math.e) * jnp.sqrt(variance + 0.5) + 3 - 2 * math.sqrt(3 / math.e)
    count = _floor_from(mean, 0.5 + width * (v - 0.5) / u)
    weight = jnp.exp(_log_table_weight(count, marked, drawn, total) - peak)
    return count, (count < 0) | (count > jnp.minimum(marked, drawn)) | (u * u > weight)


@sampler(int)
def hypergeometric(key: Array, good: Array, bad: Array, n: Array, shape: Shape) -> Array:
    """The number of good items among `n` that are drawn without replacement."""
    marked, drawn = jnp.minimum(good, bad), jnp.minimum(n, good + bad - n)
    varies = (marked > 0) & (drawn > 0)
    marked, drawn = jnp.where(varies, marked, 1), jnp.where(varies, drawn, 1)
    total = jnp.where(varies, good + bad, 2)
    mode = jnp.floor((drawn + 1) * (marked + 1) / (total + 2))
    params = [marked, drawn, total, _log_table_weight(mode, marked, drawn, total)]
    count = jnp.where(varies, sample_by_rejection(key, _propose_hypergeometric, params, shape), 0)
    count = jnp.where(2 * n > good + bad, jnp.minimum(good, bad) - count, count)
    return jnp.where(good > bad, n - count, count)


@sampler(int)
def bernoulli(key: Array, p: Array, shape: Shape) -> Array:
    """1 with probability `p`, else 0."""
    return uniforms(key, shape) < p


@sampler(int)
def geometric(key: Array, p: Array, shape: Shape) -> Array:
    """The number of trials up to and including the first success."""
    return jnp.floor(exponentials(key, shape) / -jnp.log1p(-p)) + 1


@sampler(int)
def negative_binomial(key: Array, n: Array, p: Array, shape: Shape) -> Array:
    """The number of failures before the `n`-th success."""
    return poisson(sibling(key), gamma(key, n, shape=shape) * ((1 - p) / p), dtype=p.dtype)


@sampler(int)
def beta_binomial(key: Array, n: Array, a: Array, b: Array, shape: Shape) -> Array:
    """Binomial draws whose probabilities are beta draws."""
    return binomial(sibling(key), n, beta(key, a, b, shape=shape), dtype=n.dtype)


@sampler(int, core_ndims=[0, 1])
def multinomial(key: Array, n: Array, p: Array, shape: Shape) -> Array:
    """Counts along the last axis of `p`. As in NumPy, the last category takes what is left."""

    def step(left: _Pair, item: _Pair) -> tuple[_Pair, Array]:
        (trials, mass), (key, share) = left, item
        chance = jnp.where(share < mass, share / mass, share > 0)
        count = binomial(key, trials, chance, dtype=n.dtype)
        return (trials - count, mass - share), count

    shares = jnp.moveaxis(p[..., :-1], -1, 0)
    start = jnp.broadcast_to(n, shape), jnp.ones(p.shape[:-1], p.dtype)
    (last, _), counts = varying.scan(step, start, (split(key, len(shares)), shares))
    return jnp.moveaxis(jnp.concatenate([counts, last[None]]), 0, -1)
