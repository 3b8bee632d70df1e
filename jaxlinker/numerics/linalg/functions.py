"""Functions of a matrix: the exponential and the square root."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.scipy import linalg

from jaxlinker.numerics import varying
from jaxlinker.numerics.cpu.deferred import deferred
from jaxlinker.numerics.linalg.equations import solve_sylvester
from jaxlinker.numerics.linalg.general import solve
from jaxlinker.numerics.linalg.products import matmul
from jaxlinker.numerics.linalg.stacks import broadcast_batches, check_square, nan_where, promote

# The [13/13] Pade approximant of exp, and the size of matrix up to which its error is below
# double precision (Al-Mohy and Higham, 2009).
_PADE = [math.comb(13, k) / math.perm(26, k) for k in range(14)]
_PADE_RADIUS = 4.25


def expm(a: Array) -> Array:
    """The matrix exponential, at any norm: JAX's gives NaN after 16 squarings."""
    [a] = promote(a)
    check_square(a)
    return jnp.exp(a) if a.shape[-1] <= 1 else _expm(a)


def _norm(a: Array) -> Array:
    return abs(a).sum(-2, keepdims=True).max(-1, keepdims=True)


def _even_powers(a: Array) -> tuple[Array, Array, Array]:
    second = matmul(a, a)
    fourth = matmul(second, second)
    return second, fourth, matmul(second, fourth)


@jax.custom_jvp
@jax.jit
def _expm(a: Array) -> Array:
    # Norms of powers can be far below the norm, and each needless squaring loses accuracy.
    _, fourth, sixth = _even_powers(a)
    size = jnp.fmin(_norm(a), jnp.maximum(_norm(fourth) ** (1 / 4), _norm(sixth) ** (1 / 6)))
    squarings = jnp.ceil(jnp.log2(size / _PADE_RADIUS))
    squarings = jnp.where(jnp.isfinite(squarings), jnp.maximum(squarings, 0), 0).astype(np.int32)
    a = a * jnp.ldexp(jnp.ones_like(size), -squarings)
    powers = _even_powers(a)

    def polynomial(terms: list[float]) -> Array:
        low, high = (sum(c * p for c, p in zip(part, powers)) for part in (terms[1:4], terms[4:]))
        return terms[0] * jnp.eye(a.shape[-1], dtype=a.dtype) + low + matmul(powers[2], high)

    even, odd = polynomial(_PADE[::2]), matmul(a, polynomial(_PADE[1::2]))

    def square(done: Array, x: Array) -> Array:
        return jnp.where(done < squarings, matmul(x, x), x)

    return varying.fori_loop(
        np.int32(0), squarings.max(initial=0), square, solve(even - odd, even + odd)
    )


@_expm.defjvp
def _expm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return _expm(*primals), _derivative.bind(*primals, *tangents)


def _derivative_kernel(a: Array, direction: Array) -> Array:
    """The derivative of ``expm`` is a corner of the exponential of a block matrix."""
    n = a.shape[-1]
    size = lax.stop_gradient(_norm(direction))
    size = jnp.where(size > 0, size, 1)
    return size * _expm(jnp.block([[a, direction / size], [jnp.zeros_like(a), a]]))[..., :n, n:]


# A loop of unknown length has no reverse mode, so the derivative is a primitive with a transpose.
_derivative: Primitive = deferred(
    "expm_derivative", _derivative_kernel, lambda *x: _derivative.bind(*broadcast_batches(*x))
)
ad.defjvp(
    _derivative,
    lambda da, a, direction: jax.jvp(lambda a: _derivative_kernel(a, direction), [a], [da])[1],
    lambda change, a, _: _derivative.bind(a, change),
)
ad.primitive_transposes[_derivative] = lambda cotangent, a, _: (
    None,
    _derivative.bind(jnp.matrix_transpose(a), ad.instantiate_zeros(cotangent)),
)


def sqrtm(a: Array) -> Array:
    """The principal square root of one matrix; NaN if ``a`` is real and the root is not."""
    [a] = promote(a)
    check_square(a)
    return _sqrtm(a) if a.size else a


@jax.custom_jvp
def _sqrtm(a: Array) -> Array:
    root = linalg.sqrtm(a)
    if jnp.iscomplexobj(a):
        return root
    values = jnp.linalg.eigvals(a)
    return nan_where(((values.imag == 0) & (values.real < 0)).any(), root.real)


@_sqrtm.defjvp
def _sqrtm_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = _sqrtm(*primals)
    return root, solve_sylvester(root, root, *tangents)
