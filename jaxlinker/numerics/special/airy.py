"""The Airy function, from Bessel functions of order 1/3."""

import math

import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics.special.bessel import jv
from jaxlinker.numerics.special.calculus import widened, with_partials
from jaxlinker.numerics.special.loops import cases, polynomial
from jaxlinker.numerics.special.modified_bessel import kv


def _taylor(first: float, power: int) -> list[float]:
    """Every third Taylor coefficient from the given one on, by Airy's equation."""
    terms = [first]
    for n in range(power + 3, 27, 3):
        terms.append(terms[-1] / (n * (n - 1)))
    return terms[::-1]


_EVEN = _taylor(3 ** (-2 / 3) / math.gamma(2 / 3), 0)
_ODD = _taylor(-(3 ** (-1 / 3)) / math.gamma(1 / 3), 1)


@widened
@with_partials(None)
def airy_ai(x: Array) -> Array:
    """The Airy function Ai."""
    root = jnp.sqrt(abs(x))
    argument = 2 / 3 * abs(x) * root
    right = root * kv(1 / 3, jnp.maximum(argument, 0.5)) / (math.pi * math.sqrt(3))
    orders = jnp.asarray([1 / 3, -1 / 3], x.dtype)
    left = root / 3 * jv(orders, argument[..., None]).sum(-1)
    near = polynomial(_EVEN, x**3) + x * polynomial(_ODD, x**3)
    return cases((abs(x) < 1, near), (x > 0, right), otherwise=left)
