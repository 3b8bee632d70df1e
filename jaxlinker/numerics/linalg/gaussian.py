"""The terms of a Gaussian log density, differentiated in closed form.

Differentiating a Cholesky factor takes two triangular solves and a product of full size. The
closed form takes one inverse, and on the CPU that comes out of the same pass as the value.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxlinker.numerics.cpu.device import tunable
from jaxlinker.numerics.linalg.panels import pull_back, suits_panels
from jaxlinker.numerics.linalg.positive import cholesky
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import diagonal, mirror
from jaxlinker.numerics.linalg.sweep import MIN_BLOCK, sweep
from jaxlinker.numerics.linalg.triangular import solve_triangular

_Pair = tuple[Array, Array]


class Gaussian(NamedTuple):
    half_log_determinant: Array
    squared_distances: Array
    inverse: Array
    solved: Array


@jax.custom_jvp
def gaussian_terms(a: Array, b: Array) -> tuple[Array, Array]:
    """Half of ``log(det(a))``, and ``x @ inv(a) @ x`` for each column ``x`` of ``b``.

    ``a`` is one real matrix, read from its lower triangle; NaN unless it is positive definite.
    """
    factor = cholesky(a)
    return _terms(factor, solve_triangular(factor, b, lower=True))


@gaussian_terms.defjvp
def _jvp(primals: _Pair, tangents: _Pair) -> tuple[_Pair, _Pair]:
    half_log_determinant, distances, inverse, solved = _with_lower_inverse(*primals)
    da, db = tangents
    # Masks take an eighth of the memory of weights, which XLA would also store.
    da = jnp.tril(da) + jnp.tril(da, -1)
    changes = (inverse * da).sum() / 2, (solved * (2 * db - matmul(da, solved))).sum(0)
    return (half_log_determinant, distances), changes


def _terms(factor: Array, white: Array) -> tuple[Array, Array]:
    return jnp.log(diagonal(factor)).sum(), jnp.square(white).sum(0)


def with_inverse(a: Array, b: Array) -> Gaussian:
    """``gaussian_terms``, then ``inv(a)`` and ``inv(a) @ b``."""
    terms = _with_lower_inverse(a, b)
    return terms._replace(inverse=mirror(terms.inverse, lower=True))


def _with_lower_inverse(a: Array, b: Array) -> Gaussian:
    """Like `with_inverse`, but the inverse may be wrong above its diagonal."""
    fits = a.shape == (b.shape[0], b.shape[0])  # If not, the code below raises.
    if fits and tunable(a, b) and a.shape[0] > MIN_BLOCK:
        return Gaussian(*sweep(a, b))
    factor = cholesky(a)
    white = solve_triangular(factor, b, lower=True)
    if suits_panels(factor):
        inverse = pull_back(factor, jnp.diag(1 / diagonal(factor)))
        solved = solve_triangular(factor.T, white, lower=False)
        return Gaussian(*_terms(factor, white), inverse, solved)
    root = solve_triangular(factor, jnp.eye(a.shape[0], dtype=a.dtype), lower=True)
    return Gaussian(*_terms(factor, white), matmul(root.T, root), matmul(root.T, white))
