"""Pólya-gamma draws, for any real h.

4 PG(h, 2c) is a Lévy process at time h. Its density of jumps,

    (2 pi)**-0.5 * x**-1.5 * exp(-c**2 x / 2) * theta(x),  theta(x) = sum (-1)**n exp(-2 n**2 / x),

lies above that of an inverse Gaussian process, which has exp(-pi**2 x / 8) in place of theta. The
difference has finite mass. So a draw is one inverse Gaussian draw plus a Poisson number of jumps,
which are found by thinning gamma(1/2) jumps.
"""

import math

import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics import varying
from jaxlinker.numerics.random.bits import Shape, exponentials, normals, split, uniforms
from jaxlinker.numerics.random.continuous import wald
from jaxlinker.numerics.random.gammas import gamma
from jaxlinker.numerics.random.interface import sampler

# theta(x) * exp(pi**2 x / 8) - 1 never exceeds 1.59 x.
_BOUND = 1.6
# Beyond this many jumps in a draw, use a gamma draw of the same mean and variance.
_MAX_JUMPS = 2000


def _excess(x: Array) -> Array:
    """theta(x) * exp(pi**2 x / 8) - 1, from whichever series of theta converges faster."""
    short = sum(2 * (-1) ** n * jnp.exp(-2 * n * n / x) for n in (1, 2, 3))
    long = sum(jnp.exp(-n * (n + 1) * math.pi**2 / 2 * x) for n in (1, 2, 3))
    near_zero = jnp.expm1(math.pi**2 / 8 * x + jnp.log1p(short))
    return jnp.where(x < 0.64, near_zero, jnp.sqrt(2 * math.pi * x) * (1 + long) - 1)


def _sum_jumps(key: Array, expected: Array, rate: Array, shape: Shape) -> Array:
    State = tuple[Array, Array, Array]

    def jump(state: State) -> State:
        stream, clock, total = state
        x = (normals(key, shape, stream) / rate) ** 2
        kept = (clock < expected) & (uniforms(key, shape, stream + 1) * _BOUND * x < _excess(x))
        return stream + 3, clock + exponentials(key, shape, stream + 2), total + kept * x

    start = jnp.uint32(1), exponentials(key, shape), jnp.zeros(shape, rate.dtype)
    return varying.while_loop(lambda state: jnp.any(state[1] < expected), jump, start)[-1]


@sampler()
def polya_gamma(key: Array, h: Array, z: Array, shape: Shape) -> Array:
    """PG(h, z) draws: exact for h up to 1900, and with exact mean and variance beyond."""
    first, second, third = split(key, 3)
    c = abs(z) / 2
    rate = jnp.hypot(c, math.pi / 2)
    jumps = _BOUND * h / rate
    many = jumps > _MAX_JUMPS
    exact = wald(first, h / rate, h * h, shape=shape)
    exact += _sum_jumps(second, jnp.where(many, 0, jumps), rate, shape)

    tanh, tiny = jnp.tanh(c), c < 0.02
    mean = jnp.where(c == 0, 1, tanh / c)
    variance = jnp.where(tiny, 2 / 3 - 8 / 15 * c**2 + 34 / 105 * c**4, (mean - 1 + tanh**2) / c**2)
    alpha = jnp.where(many, h * mean**2 / variance, 1)
    matched = gamma(third, alpha, shape=shape) * variance / mean
    return jnp.where(many, matched, exact) / 4
