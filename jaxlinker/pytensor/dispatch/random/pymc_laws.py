"""PyMC's own random variables. Its other distributions are graphs of these and of PyTensor's."""

import math
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pymc.distributions import continuous, discrete, multivariate
from pytensor.graph import Apply

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.numerics import random
from jaxlinker.numerics.linalg import matmul
from jaxlinker.numerics.random.bits import Shape
from jaxlinker.numerics.sparse import SparseMatrix, dense_product
from jaxlinker.pytensor.dispatch.random.base import (
    ABOVE_ZERO,
    ANY,
    AT_LEAST_ZERO,
    POSITIVE,
    WHOLE,
    Law,
    Rule,
    lower_law,
    register,
)
from jaxlinker.pytensor.dispatch.random.laws import floats

_FINITE = Rule(lambda x: abs(x) < math.inf, "be finite")
_BOUNDED = Rule(lambda x: x != math.inf, "be finite", OverflowError)


def _improper(name: str, key: Array, *params: Any, shape: Shape, dtype: Any) -> NoReturn:
    raise NotImplementedError(f"Cannot sample from {name} variable")


def _clipped_beta(key: Array, a: Any, b: Any, shape: Shape, dtype: Any) -> Array:
    # PyMC's lower limit is subnormal, which a caller's ``jax.jit`` would flush to zero.
    limits = jnp.finfo(dtype)
    draws = random.beta(key, a, b, shape=shape, dtype=dtype)
    return jnp.clip(draws, limits.tiny, 1 - limits.epsneg)


def _truncated_normal(key: Array, *params: Any, **layout: Any) -> Array:
    mu, sigma, lower, upper = floats(*params)
    with np.errstate(all="ignore"):
        valid = (lower - mu) / sigma < (upper - mu) / sigma
    require(
        valid, ValueError, "a truncated_normal draw needs finite mu and sigma, and lower < upper"
    )
    return random.truncated_normal(key, mu, sigma, lower, upper, **layout)


def _shifted_wald(key: Array, mu: Any, lam: Any, alpha: Any, shape: Shape, dtype: Any) -> Array:
    return random.wald(key, mu, lam, shape=shape) + alpha


def _discrete_uniform(key: Array, lower: Any, upper: Any, **layout: Any) -> Array:
    require(lower <= upper, ValueError, "lower of a discrete_uniform draw must not exceed upper")
    return random.integers(key, lower, upper, **layout)


def _car(key: Array, mu: Any, weights: Any, *rest: Any, shape: Shape, dtype: Any) -> Array:
    alpha, tau = (x.reshape(()) for x in floats(*rest[:2]))
    n = weights.shape[-1]

    def neighbours(x: Any) -> Any:
        if isinstance(weights, SparseMatrix):
            return dense_product(weights, x)
        return matmul(weights.reshape(n, n), x)

    degrees = neighbours(jnp.ones((n, 1), float))
    message = "the precision of a CAR draw is not positive definite"
    require(tau * degrees > 0, np.linalg.LinAlgError, message)
    # PyMC solves with the whole precision, not with its root, so its draws have the square of the
    # density's covariance, and these follow them. Conjugate gradients keep W sparse.
    deviations, _ = jax.scipy.sparse.linalg.cg(
        lambda x: degrees * x - alpha * neighbours(x),
        random.normal(key, 0, 1, shape=(n, math.prod(shape))),
        M=lambda x: x / degrees,
        tol=100 * float(jnp.finfo(degrees.dtype).eps),
    )
    return mu + deviations.T.reshape(*shape, n) / tau


def _stick_breaking(key: Array, alpha: Any, breaks: np.ndarray, **layout: Any) -> Array:
    alphas = jnp.broadcast_to(alpha[..., None], (*alpha.shape, breaks.item()))
    return random.stick_breaking(key, alphas, **layout)


@jax_funcify.register(multivariate.StickBreakingWeightsRV)
def lower_stick_breaking(op: multivariate.StickBreakingWeightsRV, node: Apply) -> Lowering:
    return lower_law(op, node, Law(_stick_breaking, alpha=POSITIVE, K=AT_LEAST_ZERO), static=[1])


LAWS = {
    continuous.BetaClippedRV: Law(_clipped_beta, alpha=ABOVE_ZERO, beta=ABOVE_ZERO),
    continuous.FlatRV: Law(partial(_improper, "flat")),
    continuous.HalfFlatRV: Law(partial(_improper, "half_flat")),
    continuous.InterpolatedRV: Law(random.piecewise_linear, x=ANY, pdf=ANY, cdf=ANY),
    continuous.MoyalRV: Law(random.moyal, mu=ANY, sigma=AT_LEAST_ZERO),
    continuous.PolyaGammaRV: Law(random.polya_gamma, h=POSITIVE, z=ANY),
    continuous.RiceRV: Law(random.rice, b=AT_LEAST_ZERO, sigma=AT_LEAST_ZERO),
    continuous.SkewNormalRV: Law(random.skew_normal, mu=ANY, sigma=AT_LEAST_ZERO, alpha=_FINITE),
    continuous.SkewStudentTRV: Law(
        random.skew_student_t, a=ABOVE_ZERO, b=ABOVE_ZERO, mu=ANY, sigma=AT_LEAST_ZERO
    ),
    continuous.TruncatedNormalRV: Law(
        _truncated_normal, mu=ANY, sigma=AT_LEAST_ZERO, lower=ANY, upper=ANY
    ),
    continuous.WaldRV: Law(_shifted_wald, mu=POSITIVE, lam=POSITIVE, alpha=ANY),
    discrete.DiscreteUniformRV: Law(_discrete_uniform, lower=WHOLE, upper=[_BOUNDED, WHOLE]),
    multivariate.CARRV: Law(
        _car,
        mu=ANY,
        W=ANY,
        alpha=Rule(lambda x: abs(x) < 1, "lie strictly between -1 and 1"),
        tau=ANY,
        W_is_valid=Rule(lambda x: x, "hold: W must be a symmetric adjacency matrix"),
    ),
    multivariate.ICARRV: Law(partial(_improper, "ICAR"), W=ANY, sigma=ANY, zero_sum_stdev=ANY),
    multivariate.MatrixNormalRV: Law(random.matrix_normal, mu=ANY, rowchol=ANY, colchol=ANY),
}
register(LAWS)
