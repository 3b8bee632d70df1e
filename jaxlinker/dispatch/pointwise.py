"""Lowerings of the elementwise Ops that follow PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
from jax import lax

from jaxlinker.dispatch.elementwise import broadcasting
from jaxlinker.dispatch.registry import EVERY_INPUT, Lowering, jax_funcify
from jaxlinker.dispatch.scope import require
from jaxlinker.numerics import activations, elementwise, pointwise, special
from jaxlinker.numerics.polynomials import POLYNOMIALS
from jaxlinker.ops.pointwise import Pointwise


def _rows(module: Any, names: str) -> dict[str, Callable[..., jax.Array]]:
    return {name: getattr(module, name) for name in names.split()}


_INTEGER_DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")

FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    **POLYNOMIALS,
    **_rows(activations, "relu threshold leaky_relu hardtanh hardsigmoid hardswish hardshrink"),
    **_rows(activations, "softshrink elu gelu gelu_tanh silu mish softplus log_sigmoid"),
    **_rows(pointwise, "magnitude sign copysign atan2 angle at_least at_most fmax fmin power"),
    **_rows(pointwise, "norm_power norm_sqrt xlogy xlog1py ldexp ndtr spherical_j0 digamma lerp"),
    **_rows(pointwise, "trunc_divide lcm gammaln round_to nextafter logaddexp"),
    "binary_cross_entropy": pointwise.binary_cross_entropy,
    **_rows(special, "erfc erfcx erfinv log_ndtr polygamma zeta gammainc gammaincc"),
    **_rows(special, "j0 j1 y0 y1 i0 i1 i0e i1e k0 k1 k0e k1e airy_ai"),
    "divide": elementwise.divide,
    "floor_divide": elementwise.floor_divide,
    "remainder": jnp.remainder,
    "fmod": jnp.fmod,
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


@jax_funcify.register(Pointwise)
def lower_pointwise(op: Pointwise) -> Lowering:
    function = FUNCTIONS[op.name]

    def apply(*inputs: Any) -> jax.Array:
        dtype = jnp.result_type(*inputs)
        if op.name in _INTEGER_DIVISIONS and not jnp.issubdtype(dtype, jnp.inexact):
            require(inputs[1] != 0, RuntimeError, "ZeroDivisionError: integer division by zero")
        return function(*(jnp.asarray(x, dtype) for x in inputs))

    return broadcasting(apply, peek=EVERY_INPUT)
