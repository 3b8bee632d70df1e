"""The table from NumPy's and SciPy's elementwise functions to their implementations in JAX.

Every front end reads it, and overrides a function only where its framework differs from NumPy.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from jaxlinker.numerics import arithmetic, special, subnormal
from jaxlinker.numerics.special.normal import ndtri

_AS_IN_JAX = """
    add subtract multiply remainder fmod negative reciprocal abs sign signbit square sqrt hypot gcd
    maximum minimum where expm1 log1p logaddexp2
    sin cos tan arccos arctan sinh cosh tanh arcsinh arccosh arctanh
    floor ceil trunc round real imag conj isnan isinf isfinite
    less less_equal greater greater_equal equal not_equal logical_and logical_or logical_xor
    logical_not bitwise_and bitwise_or bitwise_xor invert left_shift right_shift
""".split()


def _sigmoid(x: jax.Array) -> jax.Array:
    return jax.lax.logistic(x) if jnp.iscomplexobj(x) else special.expit(x)


FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    **{name: getattr(jnp, name) for name in _AS_IN_JAX},
    **{name: getattr(special, name) for name in special.__all__},
    "exp": subnormal.exp,
    "log": subnormal.log,
    "logaddexp": subnormal.logaddexp,
    "arcsin": subnormal.arcsin,
    "arctan2": subnormal.arctan2,
    "divide": arithmetic.divide,
    "floor_divide": arithmetic.floor_divide,
    "power": arithmetic.power,
    "exp2": lambda x: 2.0**x,
    "log2": partial(arithmetic.logarithm, 2),
    "log10": partial(arithmetic.logarithm, 10),
    "sinc": lambda x: jnp.where(jnp.isinf(x), jnp.nan, jnp.sinc(x)),  # JAX 0.12 gives the limit.
    "ndtri": ndtri,
    "sigmoid": _sigmoid,
}
