"""Lowerings of the elementwise Ops that follow PyTorch."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
from jax import lax

from jaxlinker.dispatch.elementwise import broadcasting
from jaxlinker.dispatch.registry import EVERY_INPUT, Lowering, jax_funcify
from jaxlinker.dispatch.scope import require
from jaxlinker.dispatch.values import is_known
from jaxlinker.numerics import activations, elementwise, pointwise, special
from jaxlinker.numerics.polynomials import POLYNOMIALS
from jaxlinker.ops.pointwise import Pointwise


def _rows(module: Any, names: str) -> dict[str, Callable[..., jax.Array]]:
    return {name: getattr(module, name) for name in names.split()}


_DIVISIONS = {
    "divide": jnp.divide,
    "floor_divide": elementwise.floor_divide,
    "trunc_divide": pointwise.trunc_divide,
    "remainder": jnp.remainder,
    "fmod": jnp.fmod,
}

FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    **_DIVISIONS,
    **POLYNOMIALS,
    **_rows(activations, "relu threshold leaky_relu hardtanh hardsigmoid hardswish hardshrink"),
    **_rows(activations, "softshrink elu gelu gelu_tanh silu mish softplus log_sigmoid"),
    **_rows(pointwise, "magnitude sign copysign atan2 angle at_least at_most fmax fmin power"),
    **_rows(pointwise, "norm_power norm_sqrt xlogy xlog1py ldexp ndtr spherical_j0 digamma lerp"),
    **_rows(pointwise, "round_to nextafter binary_cross_entropy"),
    **_rows(special, "erfc erfcx erfinv log_ndtr gammaln polygamma zeta gammainc gammaincc"),
    **_rows(special, "j0 j1 y0 y1 i0 i1 i0e i1e k0 k1 k0e k1e airy_ai"),
    "ndtri": jax.scipy.special.ndtri,
    "rsqrt": lax.rsqrt,
    "exp2": lambda x: 2**x,
    "log2": partial(pointwise.logarithm, 2),
    "log10": partial(pointwise.logarithm, 10),
    "complex": lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)),
    "mantissa": lambda x: jnp.frexp(x)[0],
    "exponent": lambda x: jnp.frexp(x)[1],
    "stop_gradient": lax.stop_gradient,
}


def _divisor(y: Any, dtype: np.dtype) -> jax.Array:
    """Return `y` as an array by which XLA divides exactly, and refuse an integer zero."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        require(y != 0, RuntimeError, "ZeroDivisionError: integer division or modulo by zero")
    elif is_known(y) and np.ndim(y) == 0 and math.frexp(abs(y))[0] != 0.5:
        # XLA would multiply by the rounded reciprocal, so that 49 / 49 fell short of one.
        return lax.optimization_barrier(jnp.asarray(y, dtype))
    return jnp.asarray(y, dtype)


@jax_funcify.register(Pointwise)
def lower_pointwise(op: Pointwise) -> Lowering:
    function = FUNCTIONS[op.name]

    def apply(*inputs: Any) -> jax.Array:
        dtype = jnp.result_type(*inputs)
        if op.name in _DIVISIONS:
            return function(jnp.asarray(inputs[0], dtype), _divisor(inputs[1], dtype))
        return function(*(jnp.asarray(x, dtype) for x in inputs))

    return broadcasting(apply, peek=EVERY_INPUT)
