"""Lowerings of the elementwise Ops that follow PyTorch."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxlinker.dispatch.elementwise import broadcasting
from jaxlinker.lowering.registry import EVERY_INPUT, Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.numerics import activations, elementwise, torch_elementwise
from jaxlinker.numerics.nn import float8
from jaxlinker.numerics.polynomials import POLYNOMIALS
from jaxlinker.ops.torch_elementwise import Pointwise


def _rows(module: Any, names: str) -> dict[str, Callable[..., jax.Array]]:
    return {name: getattr(module, name) for name in names.split()}


_INTEGER_DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")

# Where PyTorch differs from the shared table, or goes beyond it.
OWN_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    **POLYNOMIALS,
    **_rows(activations, "relu threshold leaky_relu hardtanh hardsigmoid hardswish hardshrink"),
    **_rows(activations, "softshrink elu gelu gelu_tanh silu mish softplus log_sigmoid"),
    **_rows(
        torch_elementwise, "magnitude sign copysign atan2 angle at_least at_most fmax fmin power"
    ),
    **_rows(
        torch_elementwise, "norm_power norm_sqrt xlogy xlog1py ldexp ndtr spherical_j0 digamma lerp"
    ),
    **_rows(torch_elementwise, "trunc_divide lcm gammaln round_to nextafter logaddexp share_tie"),
    **_rows(float8, "saturate to_exponent"),
    "binary_cross_entropy": torch_elementwise.binary_cross_entropy,
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,  # Its slope is y (1 - y), which vanishes early.
    "complex": lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)),
    "mantissa": lambda x: jnp.frexp(x)[0],
    "exponent": lambda x: jnp.frexp(x)[1],
    "stop_gradient": lax.stop_gradient,
}


@jax_funcify.register(Pointwise)
def lower_pointwise(op: Pointwise) -> Lowering:
    function = OWN_FUNCTIONS.get(op.name) or elementwise.FUNCTIONS[op.name]

    def apply(*inputs: Any) -> jax.Array:
        dtype = jnp.result_type(*inputs)
        if op.name in _INTEGER_DIVISIONS and not jnp.issubdtype(dtype, jnp.inexact):
            require(inputs[1] != 0, RuntimeError, "ZeroDivisionError: integer division by zero")
        return function(*(jnp.asarray(x, dtype) for x in inputs))

    return broadcasting(apply, peek=EVERY_INPUT)
