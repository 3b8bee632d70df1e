"""PyTensor's distributions: the sampler of each, and the parameters that NumPy or SciPy refuse."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from pytensor.graph import Apply
from pytensor.tensor.random import basic as ptr

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import cast, namespace
from jaxlinker.numerics import random
from jaxlinker.numerics.random.bits import Shape
from jaxlinker.pytensor.dispatch.random.base import (
    ABOVE_ZERO,
    ANY,
    AT_LEAST_ZERO,
    COUNT,
    NOT_NEGATIVE,
    POSITIVE,
    PROBABILITY,
    WHOLE,
    Law,
    Rule,
    lower_law,
    register,
)

# NumPy's limits: ten standard deviations short of overflow, and the largest urn.
_MAX_RATE = 2.0**63 - 10 * 2**31.5
_RATE = [AT_LEAST_ZERO, Rule(lambda x: x <= _MAX_RATE, f"be at most {_MAX_RATE:.4g}")]
# Both of PyTensor's modes leave the urn to NumPy, which takes no floats.
_BALLS = [Rule(lambda x: x.dtype.kind != "f", "have an integer dtype", TypeError), AT_LEAST_ZERO]
_URN = [*_BALLS, Rule(lambda x: cast(x, "float64") < 1e9, "be less than 1e9")]
_BOUND = [
    Rule(lambda x: x == x, "not be NaN"),
    Rule(lambda x: ~namespace(x).isinf(x), "be finite", OverflowError),
]


def floats(*params: Any) -> list[Any]:
    """Return parameters in a dtype in which arithmetic on them cannot wrap around."""
    return [cast(param, "float64") for param in params]


def _gamma(key: Array, alpha: Any, scale: Any, shape: Shape, dtype: Any) -> Array:
    return random.gamma(key, alpha, shape=shape) * scale


def _inverse_gamma(key: Array, alpha: Any, scale: Any, shape: Shape, dtype: Any) -> Array:
    return scale / random.gamma(key, alpha, shape=shape)


def _generalized_gamma(key: Array, alpha: Any, p: Any, scale: Any, **layout: Any) -> Array:
    same_sign = ((alpha > 0) & (p > 0)) | ((alpha < 0) & (p < 0))
    valid = same_sign & namespace(p).isfinite(p)
    require(valid, ValueError, "alpha / p of a gengamma draw must be above 0")
    return random.generalized_gamma(key, alpha, p, scale, **layout)


def _uniform(key: Array, low: Any, high: Any, **layout: Any) -> Array:
    low, high = floats(low, high)
    with np.errstate(all="ignore"):
        width = high - low
    require(abs(width) < math.inf, OverflowError, "high - low of a uniform draw must be finite")
    require(~(width < 0), ValueError, "low of a uniform draw must not exceed high")
    return random.uniform(key, low, high, **layout)


def _triangular(key: Array, left: Any, mode: Any, right: Any, **layout: Any) -> Array:
    invalid = (left > mode) | (mode > right) | (left == right)
    require(~invalid, ValueError, "a triangular draw needs left <= mode <= right and left < right")
    return random.triangular(key, left, mode, right, **layout)


def _integers(key: Array, low: Any, high: Any, shape: Shape, dtype: Any) -> Array:
    # NumPy truncates floats. An unsigned `high` may be 2**63, which no signed dtype holds.
    low, high = (cast(x, "uint64" if x.dtype == "uint64" else "int64") for x in (low, high))
    if math.prod(shape):
        require(low < high, ValueError, "low of an integers draw must be less than high")
    return random.integers(key, low, high - 1, shape=shape, dtype=dtype)


def _negative_binomial(key: Array, n: Any, p: Any, **layout: Any) -> Array:
    n, p = floats(n, p)
    valid = (1 - p) * (n + 10 * abs(n) ** 0.5) <= _MAX_RATE * p
    require(valid, ValueError, "n of a negative_binomial draw is too large, or p too small")
    return random.negative_binomial(key, n, p, **layout)


def _hypergeometric(key: Array, good: Any, bad: Any, n: Any, **layout: Any) -> Array:
    good, bad, n = floats(good, bad, n)
    message = "nsample of a hypergeometric draw must not exceed ngood + nbad"
    require(n <= good + bad, ValueError, message)
    return random.hypergeometric(key, good, bad, n, **layout)


def _multinomial(key: Array, n: Any, p: Any, **layout: Any) -> Array:
    if not p.shape[-1]:
        raise ValueError("p of a multinomial draw must not be empty")
    # NumPy allows 1e-12 whatever the dtype, which float32 probabilities meet only by luck.
    slack = 1e-5 if p.dtype == "float32" else 1e-12
    message = "p of a multinomial draw, without its last entry, must sum to at most 1"
    require(cast(p[..., :-1], "float64").sum(axis=-1) <= 1 + slack, ValueError, message)
    return random.multinomial(key, n, p, **layout)


def _multivariate_normal(method: str, key: Array, mean: Any, cov: Any, **layout: Any) -> Array:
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
    return random.multivariate_normal(key, mean, factor, **layout)


@jax_funcify.register(ptr.MvNormalRV)
def lower_multivariate_normal(op: ptr.MvNormalRV, node: Apply) -> Lowering:
    return lower_law(op, node, Law(partial(_multivariate_normal, op.method), mean=ANY, cov=ANY))


LAWS = {
    ptr.BernoulliRV: Law(random.bernoulli, p=PROBABILITY),
    ptr.BetaBinomialRV: Law(
        random.beta_binomial,
        n=[WHOLE, AT_LEAST_ZERO],
        a=[ABOVE_ZERO, Rule(lambda x: x < math.inf, "be finite")],
        b=ABOVE_ZERO,
    ),
    ptr.BetaRV: Law(random.beta, alpha=POSITIVE, beta=POSITIVE),
    ptr.BinomialRV: Law(random.binomial, n=COUNT, p=PROBABILITY),
    ptr.CategoricalRV: Law(random.categorical, p=ANY),
    ptr.CauchyRV: Law(random.cauchy, loc=ANY, scale=AT_LEAST_ZERO),
    ptr.DirichletRV: Law(random.dirichlet, alphas=NOT_NEGATIVE),
    ptr.ExponentialRV: Law(random.exponential, scale=NOT_NEGATIVE),
    ptr.GammaRV: Law(_gamma, shape=NOT_NEGATIVE, scale=NOT_NEGATIVE),
    ptr.GenGammaRV: Law(_generalized_gamma, alpha=ANY, p=ANY, lambd=AT_LEAST_ZERO),
    ptr.GeometricRV: Law(random.geometric, p=[ABOVE_ZERO, PROBABILITY]),
    ptr.GumbelRV: Law(random.gumbel, loc=ANY, scale=AT_LEAST_ZERO),
    ptr.HalfCauchyRV: Law(random.half_cauchy, loc=ANY, scale=AT_LEAST_ZERO),
    ptr.HalfNormalRV: Law(random.half_normal, loc=ANY, scale=AT_LEAST_ZERO),
    ptr.HyperGeometricRV: Law(_hypergeometric, ngood=_URN, nbad=_URN, nsample=_BALLS),
    ptr.IntegersRV: Law(_integers, low=_BOUND, high=_BOUND),
    ptr.InvGammaRV: Law(_inverse_gamma, shape=NOT_NEGATIVE, scale=NOT_NEGATIVE),
    ptr.LaplaceRV: Law(random.laplace, loc=ANY, scale=NOT_NEGATIVE),
    ptr.LogisticRV: Law(random.logistic, loc=ANY, scale=NOT_NEGATIVE),
    ptr.LogNormalRV: Law(random.log_normal, mean=ANY, sigma=NOT_NEGATIVE),
    ptr.MultinomialRV: Law(_multinomial, n=COUNT, p=PROBABILITY),
    ptr.NegBinomialRV: Law(_negative_binomial, n=ABOVE_ZERO, p=[ABOVE_ZERO, PROBABILITY]),
    ptr.NormalRV: Law(random.normal, loc=ANY, scale=NOT_NEGATIVE),
    ptr.ParetoRV: Law(random.pareto, b=ABOVE_ZERO, scale=AT_LEAST_ZERO),
    ptr.PoissonRV: Law(random.poisson, lam=_RATE),
    ptr.StudentTRV: Law(random.student_t, df=ABOVE_ZERO, loc=ANY, scale=AT_LEAST_ZERO),
    ptr.TriangularRV: Law(_triangular, left=ANY, mode=ANY, right=ANY),
    ptr.TruncExponentialRV: Law(
        random.truncated_exponential, b=ABOVE_ZERO, loc=ANY, scale=AT_LEAST_ZERO
    ),
    ptr.UniformRV: Law(_uniform, low=ANY, high=ANY),
    ptr.VonMisesRV: Law(random.von_mises, mu=ANY, kappa=NOT_NEGATIVE),
    ptr.WaldRV: Law(random.wald, mean=POSITIVE, scale=POSITIVE),
    ptr.WeibullRV: Law(random.weibull, shape=NOT_NEGATIVE),
}
register(LAWS)
