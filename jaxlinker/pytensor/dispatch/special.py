"""Lowerings of the special functions in `pytensor.scalar.math`."""

from collections.abc import Callable
from typing import Any

from pytensor.scalar import math as ops

from jaxlinker.dispatch.registry import Lowering, jax_funcify
from jaxlinker.dispatch.values import cast
from jaxlinker.numerics import special
from jaxlinker.pytensor.dispatch.scalar import working_dtype


def register_real_function(cls: type, function: Callable[..., Any]) -> None:
    """Lower a class of scalar Op to a function of real arrays. Complex nodes are declined."""

    @jax_funcify.register(cls)
    def lower(op: Any, node: Any) -> Any:
        dtype = working_dtype(node)
        if dtype.kind == "c":
            return NotImplemented
        return Lowering(lambda *inputs: function(*(cast(x, dtype) for x in inputs)))


FUNCTIONS = {
    ops.Sigmoid: special.expit,
    ops.Softplus: special.softplus,
    ops.Log1mexp: special.log1mexp,
    ops.Erf: special.erf,
    ops.Erfc: special.erfc,
    ops.Erfcx: special.erfcx,
    ops.Erfinv: special.erfinv,
    ops.Erfcinv: special.erfcinv,
    ops.NdtriExp: special.ndtri_exp,
    ops.Owens_t: special.owens_t,
    ops.Gamma: special.gamma,
    ops.GammaLn: special.gammaln,
    ops.Psi: special.digamma,
    ops.TriGamma: special.trigamma,
    ops.PolyGamma: special.polygamma,
    ops.GammaInc: special.gammainc,
    ops.GammaIncC: special.gammaincc,
    ops.GammaIncInv: special.gammaincinv,
    ops.GammaIncCInv: special.gammainccinv,
    ops.BetaInc: special.betainc,
    ops.BetaIncInv: special.betaincinv,
    ops.Hyp2F1: special.hyp2f1,
    ops.J0: special.j0,
    ops.J1: special.j1,
    ops.Jv: special.jv,
    ops.I0: special.i0,
    ops.I1: special.i1,
    ops.Ive: special.ive,
    ops.Kve: special.kve,
}

for cls, function in FUNCTIONS.items():
    register_real_function(cls, function)
