"""PyMC's own random variables. Its other distributions are graphs of these and of PyTensor's."""

import math
from functools import partial
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike
from pymc.distributions import continuous, discrete, multivariate
from pytensor.graph import Apply

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array, Traced, namespace
from jaxlinker.numerics import random
from jaxlinker.numerics.linalg import matmul
from jaxlinker.numerics.random.bits import Shape
from jaxlinker.numerics.sparse import SparseMatrix, dense_product
from jaxlinker.pytensor.dispatch.random.base import (
    ABOVE_ZERO,
    ANY,
    AT_LEAST_ZERO,
    FINITE,
    POSITIVE,
    WHOLE,
    Constraint,
    lower_draw,
    register,
)
from jaxlinker.pytensor.dispatch.random.distributions import floats

_BOUNDED = Constraint(lambda x: x != math.inf, "be finite", OverflowError)


def _improper(name: str, key: Traced, *params: Array, shape: Shape, dtype: DTypeLike) -> NoReturn:
    raise NotImplementedError(f"Cannot sample from {name} variable")


def _clipped_beta(key: Traced, a: Array, b: Array, shape: Shape, dtype: DTypeLike) -> Traced:
    # PyMC's lower limit is subnormal, which a caller's ``jax.jit`` would flush to zero.
    limits = jnp.finfo(dtype)
    draws = random.beta(key, a, b, shape=shape, dtype=dtype)
    return jnp.clip(draws, limits.tiny, 1 - limits.epsneg)


def _truncated_normal(key: Traced, *params: Array, **options: object) -> Traced:
    mu, sigma, lower, upper = floats(*params)
    with np.errstate(all="ignore"):
        valid = (lower - mu) / sigma < (upper - mu) / sigma
    message = "a truncated_normal draw needs finite mu and sigma, and lower < upper"
    require(valid, ValueError, message)
    return random.truncated_normal(key, mu, sigma, lower, upper, **options)


def _shifted_wald(
    key: Traced, mu: Array, lam: Array, alpha: Array, shape: Shape, **_: object
) -> Traced:
    return random.wald(key, mu, lam, shape=shape) + alpha


def _discrete_uniform(key: Traced, lower: Array, upper: Array, **options: object) -> Traced:
    require(lower <= upper, ValueError, "lower of a discrete_uniform draw must not exceed upper")
    return random.integers(key, lower, upper, **options)


def _car(
    key: Traced, mu: Array, weights: Array | SparseMatrix, *rest: Array, shape: Shape, **_: object
) -> Traced:
    alpha, tau = (x.reshape(()) for x in floats(*rest[:2]))
    n = weights.shape[-1]

    def neighbours(x: Array) -> Array:
        if isinstance(weights, SparseMatrix):
            return dense_product(weights, x)
        return matmul(weights.reshape(n, n), x)

    degrees = neighbours(jnp.ones((n, 1), float))
    message = "the precision of a CAR draw is not positive definite"
    require(tau * degrees > 0, np.linalg.LinAlgError, message)
    # PyMC solves with the precision matrix and not its square root, so its draws have the square
    # of the density's covariance. We match PyMC. Conjugate gradients keep W sparse.
    deviations, _info = jax.scipy.sparse.linalg.cg(
        lambda x: degrees * x - alpha * neighbours(x),
        random.normal(key, 0, 1, shape=(n, math.prod(shape))),
        M=lambda x: x / degrees,
        tol=100 * float(jnp.finfo(degrees.dtype).eps),
    )
    return mu + deviations.T.reshape(*shape, n) / tau


def _stick_breaking(key: Traced, alpha: Array, breaks: np.ndarray, **options: object) -> Traced:
    alphas = jnp.broadcast_to(alpha[..., None], (*alpha.shape, breaks.item()))
    return random.stick_breaking(key, alphas, **options)


@jax_funcify.register(multivariate.StickBreakingWeightsRV)
def lower_stick_breaking(op: multivariate.StickBreakingWeightsRV, node: Apply) -> Lowering:
    checks = {"alpha": POSITIVE, "K": AT_LEAST_ZERO}
    return lower_draw(op, node, _stick_breaking, checks, static=[1])


register(continuous.BetaClippedRV, _clipped_beta, alpha=ABOVE_ZERO, beta=ABOVE_ZERO)
register(continuous.FlatRV, partial(_improper, "flat"))
register(continuous.HalfFlatRV, partial(_improper, "half_flat"))
register(continuous.InterpolatedRV, random.piecewise_linear, x=ANY, pdf=ANY, cdf=ANY)
register(continuous.MoyalRV, random.moyal, mu=ANY, sigma=AT_LEAST_ZERO)
register(continuous.PolyaGammaRV, random.polya_gamma, h=POSITIVE, z=ANY)
register(continuous.RiceRV, random.rice, b=AT_LEAST_ZERO, sigma=AT_LEAST_ZERO)
register(continuous.SkewNormalRV, random.skew_normal, mu=ANY, sigma=AT_LEAST_ZERO, alpha=FINITE)
register(
    continuous.SkewStudentTRV,
    random.skew_student_t,
    a=ABOVE_ZERO,
    b=ABOVE_ZERO,
    mu=ANY,
    sigma=AT_LEAST_ZERO,
)
register(
    continuous.TruncatedNormalRV,
    _truncated_normal,
    mu=ANY,
    sigma=AT_LEAST_ZERO,
    lower=ANY,
    upper=ANY,
)
register(continuous.WaldRV, _shifted_wald, mu=POSITIVE, lam=POSITIVE, alpha=ANY)
register(discrete.DiscreteUniformRV, _discrete_uniform, lower=WHOLE, upper=[_BOUNDED, WHOLE])
register(
    multivariate.CARRV,
    _car,
    mu=ANY,
    W=ANY,
    alpha=Constraint(lambda x: namespace(x).abs(x) < 1, "lie strictly between -1 and 1"),
    tau=ANY,
    W_is_valid=Constraint(lambda x: x, "hold: W must be a symmetric adjacency matrix"),
)
register(multivariate.ICARRV, partial(_improper, "ICAR"), W=ANY, sigma=ANY, zero_sum_stdev=ANY)
register(multivariate.MatrixNormalRV, random.matrix_normal, mu=ANY, rowchol=ANY, colchol=ANY)
