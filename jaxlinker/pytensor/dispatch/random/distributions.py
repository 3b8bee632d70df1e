"""PyTensor's distributions: the sampler of each, and the parameters that NumPy or SciPy refuse."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike
from pytensor.graph import Apply
from pytensor.tensor.random import basic as ptr

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array, Traced, cast, namespace
from jaxlinker.numerics import random
from jaxlinker.numerics.random.bits import Shape
from jaxlinker.pytensor.dispatch.random.base import (
    ABOVE_ZERO,
    ANY,
    AT_LEAST_ZERO,
    COUNT,
    FINITE,
    NOT_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    WHOLE,
    Constraint,
    lower_draw,
    register,
)

# NumPy's limit for a Poisson rate: ten standard deviations short of overflow.
_MAX_RATE = 2.0**63 - 10 * 2**31.5
_RATE = [AT_LEAST_ZERO, Constraint(lambda x: x <= _MAX_RATE, f"be at most {_MAX_RATE:.4g}")]
# Both of PyTensor's modes leave hypergeometric draws to NumPy, which takes no floats.
_INTEGER = Constraint(lambda x: x.dtype.kind != "f", "have an integer dtype", TypeError)
_SAMPLE = [_INTEGER, AT_LEAST_ZERO]
_URN = [*_SAMPLE, Constraint(lambda x: cast(x, "float64") < 1e9, "be less than 1e9")]
_TRIALS = [WHOLE, AT_LEAST_ZERO]
_BOUND = [
    Constraint(lambda x: x == x, "not be NaN"),
    Constraint(lambda x: ~namespace(x).isinf(x), "be finite", OverflowError),
]


def floats(*params: Array) -> list[Any]:
    """Return parameters in a dtype in which arithmetic on them cannot wrap around."""
    return [cast(param, "float64") for param in params]


def _gamma(key: Traced, alpha: Array, scale: Array, shape: Shape, **_: object) -> Traced:
    return random.gamma(key, alpha, shape=shape) * scale


def _inverse_gamma(key: Traced, alpha: Array, scale: Array, shape: Shape, **_: object) -> Traced:
    return jnp.divide(scale, random.gamma(key, alpha, shape=shape))


def _gen_gamma(key: Traced, alpha: Array, p: Array, scale: Array, **options: object) -> Traced:
    same_sign = ((alpha > 0) & (p > 0)) | ((alpha < 0) & (p < 0))
    valid = same_sign & namespace(p).isfinite(p)
    require(valid, ValueError, "alpha / p of a gengamma draw must be above 0")
    return random.generalized_gamma(key, alpha, p, scale, **options)


def _uniform(key: Traced, low: Array, high: Array, **options: object) -> Traced:
    low, high = floats(low, high)
    with np.errstate(all="ignore"):
        width = high - low
    require(FINITE.holds(width), OverflowError, "high - low of a uniform draw must be finite")
    require(~(width < 0), ValueError, "low of a uniform draw must not exceed high")
    return random.uniform(key, low, high, **options)


def _triangular(key: Traced, left: Array, mode: Array, right: Array, **options: object) -> Traced:
    invalid = (left > mode) | (mode > right) | (left == right)
    require(~invalid, ValueError, "a triangular draw needs left <= mode <= right and left < right")
    return random.triangular(key, left, mode, right, **options)


def _integers(key: Traced, low: Array, high: Array, shape: Shape, dtype: DTypeLike) -> Traced:
    # NumPy truncates floats. An unsigned `high` may be 2**63, which no signed dtype holds.
    low, high = (cast(x, "uint64" if x.dtype == "uint64" else "int64") for x in (low, high))
    if math.prod(shape):
        require(low < high, ValueError, "low of an integers draw must be less than high")
    return random.integers(key, low, high - 1, shape=shape, dtype=dtype)


def _negative_binomial(key: Traced, n: Array, p: Array, **options: object) -> Traced:
    n, p = floats(n, p)
    valid = (1 - p) * (n + 10 * namespace(n).abs(n) ** 0.5) <= _MAX_RATE * p
    require(valid, ValueError, "n of a negative_binomial draw is too large, or p too small")
    return random.negative_binomial(key, n, p, **options)


def _hypergeometric(key: Traced, good: Array, bad: Array, n: Array, **options: object) -> Traced:
    good, bad, n = floats(good, bad, n)
    message = "nsample of a hypergeometric draw must not exceed ngood + nbad"
    require(n <= good + bad, ValueError, message)
    return random.hypergeometric(key, good, bad, n, **options)


def _multinomial(key: Traced, n: Array, p: Array, **options: object) -> Traced:
    if not p.shape[-1]:
        raise ValueError("p of a multinomial draw must not be empty")
    # NumPy allows 1e-12 whatever the dtype, which float32 probabilities meet only by luck.
    slack = 1e-5 if p.dtype == "float32" else 1e-12
    message = "p of a multinomial draw, without its last entry, must sum to at most 1"
    require(cast(p[..., :-1], "float64").sum(axis=-1) <= 1 + slack, ValueError, message)
    return random.multinomial(key, n, p, **options)


def _mv_normal(method: str, key: Traced, mean: Array, cov: Array, **options: object) -> Traced:
    if cov.shape[-1] != cov.shape[-2]:
        raise np.linalg.LinAlgError(f"the covariance must be square, got shape {cov.shape}")
    if mean.shape[-1] != cov.shape[-1]:
        raise ValueError(f"a mean of shape {mean.shape} does not fit a covariance of {cov.shape}")
    factor = random.covariance_factor(cast(jnp.asarray(cov), "float64"), method)
    failed, given_nan = (jnp.isnan(x).any(axis=(-2, -1)) for x in (factor, cov))
    if method == "cholesky":
        message = "the covariance is not positive definite; method='svd' allows a singular one"
        require(~failed | given_nan, np.linalg.LinAlgError, message)
    elif method == "svd":
        require(~failed, np.linalg.LinAlgError, "the SVD of the covariance did not converge")
    return random.multivariate_normal(key, mean, factor, **options)


@jax_funcify.register(ptr.MvNormalRV)
def lower_multivariate_normal(op: ptr.MvNormalRV, node: Apply) -> Lowering:
    return lower_draw(op, node, partial(_mv_normal, op.method), {"mean": ANY, "cov": ANY})


register(ptr.BernoulliRV, random.bernoulli, p=PROBABILITY)
register(ptr.BetaBinomialRV, random.beta_binomial, n=_TRIALS, a=[ABOVE_ZERO, FINITE], b=ABOVE_ZERO)
register(ptr.BetaRV, random.beta, alpha=POSITIVE, beta=POSITIVE)
register(ptr.BinomialRV, random.binomial, n=COUNT, p=PROBABILITY)
register(ptr.CategoricalRV, random.categorical, p=ANY)
register(ptr.CauchyRV, random.cauchy, loc=ANY, scale=AT_LEAST_ZERO)
register(ptr.DirichletRV, random.dirichlet, alphas=NOT_NEGATIVE)
register(ptr.ExponentialRV, random.exponential, scale=NOT_NEGATIVE)
register(ptr.GammaRV, _gamma, shape=NOT_NEGATIVE, scale=NOT_NEGATIVE)
register(ptr.GenGammaRV, _gen_gamma, alpha=ANY, p=ANY, lambd=AT_LEAST_ZERO)
register(ptr.GeometricRV, random.geometric, p=[ABOVE_ZERO, PROBABILITY])
register(ptr.GumbelRV, random.gumbel, loc=ANY, scale=AT_LEAST_ZERO)
register(ptr.HalfCauchyRV, random.half_cauchy, loc=ANY, scale=AT_LEAST_ZERO)
register(ptr.HalfNormalRV, random.half_normal, loc=ANY, scale=AT_LEAST_ZERO)
register(ptr.HyperGeometricRV, _hypergeometric, ngood=_URN, nbad=_URN, nsample=_SAMPLE)
register(ptr.IntegersRV, _integers, low=_BOUND, high=_BOUND)
register(ptr.InvGammaRV, _inverse_gamma, shape=NOT_NEGATIVE, scale=NOT_NEGATIVE)
register(ptr.LaplaceRV, random.laplace, loc=ANY, scale=NOT_NEGATIVE)
register(ptr.LogisticRV, random.logistic, loc=ANY, scale=NOT_NEGATIVE)
register(ptr.LogNormalRV, random.log_normal, mean=ANY, sigma=NOT_NEGATIVE)
register(ptr.MultinomialRV, _multinomial, n=COUNT, p=PROBABILITY)
register(ptr.NegBinomialRV, _negative_binomial, n=ABOVE_ZERO, p=[ABOVE_ZERO, PROBABILITY])
register(ptr.NormalRV, random.normal, loc=ANY, scale=NOT_NEGATIVE)
register(ptr.ParetoRV, random.pareto, b=ABOVE_ZERO, scale=AT_LEAST_ZERO)
register(ptr.PoissonRV, random.poisson, lam=_RATE)
register(ptr.StudentTRV, random.student_t, df=ABOVE_ZERO, loc=ANY, scale=AT_LEAST_ZERO)
register(ptr.TriangularRV, _triangular, left=ANY, mode=ANY, right=ANY)
register(
    ptr.TruncExponentialRV, random.truncated_exponential, b=ABOVE_ZERO, loc=ANY, scale=AT_LEAST_ZERO
)
register(ptr.UniformRV, _uniform, low=ANY, high=ANY)
register(ptr.VonMisesRV, random.von_mises, mu=ANY, kappa=NOT_NEGATIVE)
register(ptr.WaldRV, random.wald, mean=POSITIVE, scale=POSITIVE)
register(ptr.WeibullRV, random.weibull, shape=NOT_NEGATIVE)
