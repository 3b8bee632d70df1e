"""Casts to float8, where PyTorch's differ from XLA's."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_LARGEST = float(jnp.finfo("float8_e4m3fn").max)


def saturate(x: Array) -> Array:
    """Clip to the range of float8_e4m3fn. Derivatives, which have that dtype too, are clipped."""
    return _saturate.bind(x)


def _clip(x: Array) -> Array:
    return jnp.clip(x, -_LARGEST, _LARGEST)


_saturate = Primitive("jaxlinker_saturate")
_saturate.def_impl(_clip)
_saturate.def_abstract_eval(lambda x: x)
ad.deflinear2(_saturate, lambda cotangent, _: [saturate(cotangent)])
batching.defvectorized(_saturate)
mlir.register_lowering(_saturate, mlir.lower_fun(_clip, multiple_results=False))


@jax.custom_jvp
def to_exponent(x: Array) -> Array:
    """Round float32 to float8_e8m0fnu: the sign is dropped, and zero gives the least value."""
    bits = lax.bitcast_convert_type(x, "uint32") & 0x7FFFFFFF
    half = 1 << 22
    exponent = jnp.where(bits == half, 0, jnp.minimum((bits + half) >> 23, 255))
    return lax.bitcast_convert_type(exponent.astype("uint8"), "float8_e8m0fnu")


to_exponent.defjvps(lambda dx, *_: dx.astype("float8_e8m0fnu"))
