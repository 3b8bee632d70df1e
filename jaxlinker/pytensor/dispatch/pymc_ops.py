"""Lowerings of PyMC's own tensor Ops."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from pymc.distributions.dist_math import I0e, I1e, SplineWrapper
from pymc.math import BatchedDiag

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.numerics import special
from jaxlinker.pytensor.dispatch.scalar import register_functions

register_functions({I0e: special.i0e, I1e: special.i1e}, real_only=True)


@jax_funcify.register(BatchedDiag)
def lower_batched_diag(op: BatchedDiag) -> Lowering:
    return Lowering(jax.vmap(jnp.diag))


@jax_funcify.register(SplineWrapper)
def lower_spline(op: SplineWrapper) -> Lowering:
    spline = op.spline
    if not hasattr(spline, "get_knots"):
        return NotImplemented
    # A SciPy spline is a polynomial between its knots: take its Taylor series in each interval.
    knots = np.unique(spline.get_knots())
    degree = len(spline.get_coeffs()) - len(spline.get_knots()) + 1
    centres = (knots[:-1] + knots[1:]) / 2
    series = np.stack([spline(centres, nu=k) / math.factorial(k) for k in range(degree + 1)])

    def evaluate(x: jax.Array) -> jax.Array:
        inside = ~((x < knots[0]) | (x > knots[-1]))
        if spline.ext == 2:
            require(inside, ValueError, "Found x value not in the domain")
        at = jnp.where(inside, x, x.clip(knots[0], knots[-1])) if spline.ext in (1, 3) else x
        interval = jnp.searchsorted(knots[1:-1], at, side="right")
        offset = at - jnp.asarray(centres)[interval]
        result = jnp.zeros_like(offset)
        for coefficients in jnp.asarray(series[::-1]):
            result = result * offset + coefficients[interval]
        return jnp.where(inside, result, 0) if spline.ext == 1 else result

    return Lowering(evaluate)
