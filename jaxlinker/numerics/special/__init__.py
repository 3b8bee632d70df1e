"""Special functions of real arguments, under SciPy's names, differentiable in every argument."""

from jaxlinker.numerics.special.elementary import expit, log1mexp, softplus
from jaxlinker.numerics.special.gamma_family import (
    digamma,
    gamma,
    gammaln,
    polygamma,
    trigamma,
    zeta,
)
from jaxlinker.numerics.special.normal import (
    erf,
    erfc,
    erfcinv,
    erfcx,
    erfinv,
    log_ndtr,
    ndtri_exp,
    owens_t,
)

__all__ = [
    "digamma",
    "erf",
    "erfc",
    "erfcinv",
    "erfcx",
    "erfinv",
    "expit",
    "gamma",
    "gammaln",
    "log1mexp",
    "log_ndtr",
    "ndtri_exp",
    "owens_t",
    "polygamma",
    "softplus",
    "trigamma",
    "zeta",
]
