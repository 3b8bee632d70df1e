"""Lowerings of the special functions in `pytensor.scalar.math`."""

from collections.abc import Callable
from typing import Any

from pytensor.graph import Apply
from pytensor.scalar import math as ops

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import cast
from jaxlinker.numerics.elementwise import FUNCTIONS
from jaxlinker.pytensor.dispatch.scalar import working_dtype


def register_real_function(cls: type, function: Callable[..., Any]) -> None:
    """Lower a class of scalar Op to a function of real arrays. Complex nodes are declined."""

    @jax_funcify.register(cls)
    def lower(op: Any, node: Apply) -> Any:
        dtype = working_dtype(node)
        if dtype.kind == "c":
            return NotImplemented
        return Lowering(lambda *inputs: function(*(cast(x, dtype) for x in inputs)))


# Each Op's row in the shared table.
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

for cls, name in NAMES.items():
    register_real_function(cls, FUNCTIONS[name])
