"""Debye's expansions of the Bessel functions (DLMF 10.19 and 10.41).

They are written in r = sqrt|x^2 +- v^2| rather than in the order v, so that they hold wherever r is
large, and become Hankel's expansions at v = 0.
"""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Polynomial

from jaxlinker.numerics import varying
from jaxlinker.numerics.special.loops import Arrays, polynomial

SMALLEST_RADIUS = 25


@cache
def _coefficients(terms: int) -> np.ndarray:
    """Rows u_k(p) / p^k in powers of p^2; both k and the power count down."""
    p, u = Polynomial([0, 1]), Polynomial([1])
    table = np.zeros((terms, terms))
    for k in range(terms):
        table[k, : k + 1] = u.coef[k::2]
        u = p**2 * (1 - p**2) * u.deriv() / 2 + ((1 - 5 * p**2) * u).integ() / 8
    return table[::-1, ::-1]


def debye_sums(p_squared: Array, r: Array, sign: Array | int = 1) -> Arrays:
    """The even and the odd terms of the sum of u_k(p) / (p r)^k.

    With `sign` -1, each of the two sums alternates.
    """
    table = jnp.asarray(_coefficients(18 if r.dtype == jnp.float64 else 7), r.dtype)
    inverse = 1 / r

    def step(k: Array, sums: Arrays) -> Arrays:
        even, odd = sums
        return polynomial(table[k], p_squared) + sign * inverse * odd, inverse * even

    return varying.fori_loop(0, len(table), step, (jnp.zeros_like(p_squared),) * 2)
