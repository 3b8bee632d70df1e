"""Lowerings of the special functions in `pytensor.scalar.math`."""

import pytensor.scalar.math as ops

from jaxlinker.numerics.elementwise import FUNCTIONS
from jaxlinker.pytensor.dispatch.scalar import register_functions

# The name of each Op's function in `FUNCTIONS`.
NAMES = {
    ops.Sigmoid: "expit",
    ops.Softplus: "softplus",
    ops.Log1mexp: "log1mexp",
    ops.Erf: "erf",
    ops.Erfc: "erfc",
    ops.Erfcx: "erfcx",
    ops.Erfinv: "erfinv",
    ops.Erfcinv: "erfcinv",
    ops.NdtriExp: "ndtri_exp",
    ops.Owens_t: "owens_t",
    ops.Gamma: "gamma",
    ops.GammaLn: "gammaln",
    ops.Psi: "digamma",
    ops.TriGamma: "trigamma",
    ops.PolyGamma: "polygamma",
    ops.GammaInc: "gammainc",
    ops.GammaIncC: "gammaincc",
    ops.GammaIncInv: "gammaincinv",
    ops.GammaIncCInv: "gammainccinv",
    ops.BetaInc: "betainc",
    ops.BetaIncInv: "betaincinv",
    ops.Hyp2F1: "hyp2f1",
    ops.J0: "j0",
    ops.J1: "j1",
    ops.Jv: "jv",
    ops.I0: "i0",
    ops.I1: "i1",
    ops.Ive: "ive",
    ops.Kve: "kve",
}

register_functions({cls: FUNCTIONS[name] for cls, name in NAMES.items()}, real_only=True)
