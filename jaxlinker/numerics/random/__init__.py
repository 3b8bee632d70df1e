"""Random draws. Each sampler is called as `sample(key, *parameters, shape=None, dtype=None)`.

`key` is a Threefry key or its raw data. `shape` is the batch shape, by default that of the
parameters. A sampler computes in the widest float that JAX has enabled and rounds once to
`dtype`. Invalid parameters give NaN or meaningless draws, never an error or an endless loop.
"""

# ruff: noqa: F401  (these imports are the package's interface)
from jaxlinker.numerics.random.bits import split
from jaxlinker.numerics.random.continuous import (
    cauchy,
    exponential,
    generalized_gamma,
    gumbel,
    half_cauchy,
    half_normal,
    laplace,
    log_normal,
    logistic,
    moyal,
    normal,
    pareto,
    piecewise_linear,
    rice,
    skew_normal,
    skew_student_t,
    student_t,
    triangular,
    truncated_exponential,
    truncated_normal,
    uniform,
    von_mises,
    wald,
    weibull,
)
from jaxlinker.numerics.random.counts import (
    bernoulli,
    beta_binomial,
    binomial,
    geometric,
    hypergeometric,
    multinomial,
    negative_binomial,
    poisson,
)
from jaxlinker.numerics.random.gammas import beta, dirichlet, gamma, log_gamma
from jaxlinker.numerics.random.multivariate import (
    covariance_factor,
    matrix_normal,
    multivariate_normal,
    stick_breaking,
)
from jaxlinker.numerics.random.polya import polya_gamma
from jaxlinker.numerics.random.selection import categorical, integers, subset, weighted_order
