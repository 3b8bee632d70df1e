"""Special functions of real arguments, under SciPy's names, differentiable in every argument."""

# ruff: noqa: F401  (these imports are the package's interface)
from jaxlinker.numerics.special.airy import airy_ai
from jaxlinker.numerics.special.bessel import jv
from jaxlinker.numerics.special.elementary import expit, log1mexp, softplus
from jaxlinker.numerics.special.gamma_family import (
    digamma,
    gamma,
    gammaln,
    polygamma,
    trigamma,
    zeta,
)
from jaxlinker.numerics.special.hypergeometric import hyp2f1
from jaxlinker.numerics.special.incomplete_beta import betainc, betaincinv
from jaxlinker.numerics.special.incomplete_gamma import (
    gammainc,
    gammaincc,
    gammainccinv,
    gammaincinv,
)
from jaxlinker.numerics.special.low_order_bessel import (
    i0,
    i0e,
    i1,
    i1e,
    j0,
    j1,
    k0,
    k0e,
    k1,
    k1e,
    y0,
    y1,
)
from jaxlinker.numerics.special.modified_bessel import iv, ive, kv, kve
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

__all__ = sorted(name for name, value in globals().items() if callable(value))
