"""The lowering of elementwise functions by PyTorch's rules, beside NumPy's in elementwise.py."""

from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import lax

from jaxlinker.dispatch.elementwise import broadcasting
from jaxlinker.lowering.registry import EVERY_INPUT, Lowering, jax_funcify
from jaxlinker.lowering.scope import require
from jaxlinker.lowering.values import Array
from jaxlinker.numerics import activations, elementwise, torch_elementwise
from jaxlinker.numerics.nn import float8
from jaxlinker.numerics.polynomials import POLYNOMIALS
from jaxlinker.ops.torch_elementwise import Pointwise


def _from(module: ModuleType, names: str) -> dict[str, Callable[..., jax.Array]]:
    return {name: getattr(module, name) for name in names.split()}


_INTEGER_DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")

# The functions in which PyTorch differs from NumPy's table in numerics/elementwise.py, or that only
# PyTorch has.
OWN_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    **POLYNOMIALS,
    **_from(activations, "relu threshold leaky_relu hardtanh hardsigmoid hardswish hardshrink"),
    **_from(activations, "softshrink elu gelu gelu_tanh silu mish softplus log_sigmoid"),
    **_from(
        torch_elementwise, "magnitude sign copysign atan2 angle at_least at_most fmax fmin power"
    ),
    **_from(
        torch_elementwise, "norm_power norm_sqrt xlogy xlog1py ldexp ndtr spherical_j0 digamma lerp"
    ),
    **_from(torch_elementwise, "trunc_divide lcm gammaln round_to nextafter logaddexp share_tie"),
    **_from(float8, "saturate to_exponent"),
    "binary_cross_entropy": torch_elementwise.binary_cross_entropy,
    "rsqrt": lax.rsqrt,
    "sigmoid": lax.logistic,  # Its derivative is PyTorch's y (1 - y), which underflows early.
    "complex": lambda x, y: lax.complex(*jnp.broadcast_arrays(x, y)),
    "mantissa": lambda x: jnp.frexp(x)[0],
    "exponent": lambda x: jnp.frexp(x)[1],
    "stop_gradient": lax.stop_gradient,
}


@jax_funcify.register(Pointwise)
def lower_pointwise(op: Pointwise) -> Lowering:
    function = OWN_FUNCTIONS.get(op.name) or elementwise.FUNCTIONS[op.name]

    def apply(*inputs: Array) -> jax.Array:
        dtype = jnp.result_type(*inputs)
        if op.name in _INTEGER_DIVISIONS and not jnp.issubdtype(dtype, jnp.inexact):
            require(inputs[1] != 0, RuntimeError, "ZeroDivisionError: integer division by zero")
        return function(*(jnp.asarray(x, dtype) for x in inputs))

    return broadcasting(apply, peek=EVERY_INPUT)
