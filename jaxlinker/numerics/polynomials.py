"""Classical orthogonal polynomials, each by its three-term recurrence."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import Array, lax

from jaxlinker.numerics import varying

Step = Callable[[Array, Array, Array, Array], Array]


def _family(first: Callable[[Array], Array], step: Step) -> Callable[[Array, Array], Array]:
    """Return the polynomial of degree `n` at `x`, which is zero for a negative degree.

    `first` has degree one. ``step(x, k, p, q)`` has degree k + 1, given degrees k - 1 and k.
    """

    def polynomial(x: Array, n: Array) -> Array:
        x, n = jnp.broadcast_arrays(lax.stop_gradient(x), jnp.trunc(lax.stop_gradient(n)))
        n = jnp.where(jnp.isfinite(n), n, -1)

        def unfinished(state: tuple[Array, ...]) -> Array:
            k, _, q = state
            return (k < n) & ~jnp.isnan(q)

        def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
            k, p, q = state
            return k + 1, q, jnp.where(unfinished(state), step(x, k.astype(x.dtype), p, q), q)

        start: tuple[Array, ...] = jnp.ones((), int), jnp.ones_like(x), first(x)
        last = varying.while_loop(lambda state: unfinished(state).any(), advance, start)[2]
        return jnp.where(n > 0, last, n == 0)

    return polynomial


def _chebyshev(first: Callable[[Array], Array]) -> Callable[[Array, Array], Array]:
    return _family(first, lambda x, k, p, q: 2 * x * q - p)


def _shifted(polynomial: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda x, n: polynomial(2 * x - 1, n)


_CHEBYSHEV = {
    "chebyshev_polynomial_t": _chebyshev(lambda x: x),
    "chebyshev_polynomial_u": _chebyshev(lambda x: 2 * x),
    "chebyshev_polynomial_v": _chebyshev(lambda x: 2 * x - 1),
    "chebyshev_polynomial_w": _chebyshev(lambda x: 2 * x + 1),
}

POLYNOMIALS = {
    **_CHEBYSHEV,
    **{f"shifted_{name}": _shifted(polynomial) for name, polynomial in _CHEBYSHEV.items()},
    "hermite_polynomial_h": _family(lambda x: 2 * x, lambda x, k, p, q: 2 * x * q - 2 * k * p),
    "hermite_polynomial_he": _family(lambda x: x, lambda x, k, p, q: x * q - k * p),
    "laguerre_polynomial_l": _family(
        lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * q - k * p) / (k + 1)
    ),
    "legendre_polynomial_p": _family(
        lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * q - k * p) / (k + 1)
    ),
}
