"""Elementwise arithmetic, comparisons and special functions."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch

from jaxlinker import ops
from jaxlinker.numerics.polynomials import POLYNOMIALS
from jaxlinker.ops import Tensor
from jaxlinker.torch import upstream
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.translate.translations.operands import (
    converted,
    fitted,
    kernel,
    numpy,
    promoted,
    wide,
)

aten = torch.ops.aten


def _same(names: str, prefix: str = "") -> dict[str, str]:
    return {prefix + name: name for name in names.split()}


# The names of ATen's operators, and of the NumPy functions that mean the same.
_LIKE_NUMPY = {
    **_same("exp expm1 log log1p sqrt reciprocal sin cos tan sinh cosh tanh sinc erf"),
    **_same("floor ceil trunc isnan isinf isfinite signbit maximum minimum hypot gcd"),
    **_same("logical_not logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor"),
    "logaddexp2": "logaddexp2",
    **{f"a{name}": f"arc{name}" for name in "sin cos tan sinh cosh tanh".split()},
    **dict.fromkeys(["neg", "_neg_view"], "negative"),
    **dict.fromkeys(["_conj", "_conj_physical", "conj_physical"], "conj"),
    **dict.fromkeys(["bitwise_left_shift", "__lshift__"], "left_shift"),
    **dict.fromkeys(["bitwise_right_shift", "__rshift__"], "right_shift"),
    "bitwise_not": "invert",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}

# The same for the functions in which PyTorch goes its own way, or that NumPy lacks.
_OWN = {
    **_same("sign copysign atan2 angle fmod remainder rsqrt exp2 log2 log10 xlogy"),
    **_same("erfc erfinv digamma i0 complex lerp lcm logaddexp sigmoid"),
    **_same("erfcx ndtr log_ndtr ndtri zeta xlog1py i0e i1 i1e airy_ai", "special_"),
    **_same(" ".join(POLYNOMIALS), "special_"),
    **_same("j0 j1 y0 y1", "special_bessel_"),
    **_same("i0 i1 k0 k1", "special_modified_bessel_"),
    "special_scaled_modified_bessel_k0": "k0e",
    "special_scaled_modified_bessel_k1": "k1e",
    "special_spherical_bessel_j0": "spherical_j0",
    "abs": "magnitude",
    "sgn": "sign",
    "lgamma": "gammaln",
    "igamma": "gammainc",
    "igammac": "gammaincc",
}


def _regular(apply: Callable[..., Tensor], name: str) -> Callable[..., Tensor]:
    def translate(*operands: Any, out: Any) -> Tensor:
        return apply(name, *promoted(operands, out))

    return translate


for _apply, _table in ((numpy, _LIKE_NUMPY), (kernel, _OWN)):
    for _operator, _name in _table.items():
        translates(getattr(aten, _operator))(_regular(_apply, _name))


def _scaled(x: Any, y: Any, alpha: Any, out: Any) -> tuple[Any, Any]:
    x, y = wide(x, out.dtype), wide(y, out.dtype)
    if isinstance(alpha, types.NUMBERS) and alpha == 1:
        return x, y
    return x, ops.multiply(types.cast(y, types.widened(out.dtype)), wide(alpha, out.dtype))


@translates(aten.add)
def add(x: Any, y: Any, alpha: Any, *, out: Any) -> Tensor:
    return ops.add(*_scaled(x, y, alpha, out))


@translates(aten.sub)
def sub(x: Any, y: Any, alpha: Any, *, out: Any) -> Tensor:
    return ops.subtract(*_scaled(x, y, alpha, out))


@translates(aten.rsub)
def rsub(x: Any, y: Any, alpha: Any, *, out: Any) -> Tensor:
    return sub(y, x, alpha, out=out)


def _factors(x: Any, y: Any, out: Any) -> tuple[Any, Any]:
    """Return the operands of a product or quotient. Eager does not round a scalar on the right."""
    return wide(x, out.dtype), wide(y, out.dtype if types.ndim(y) else types.widened(out.dtype))


@translates(aten.mul)
def mul(x: Any, y: Any, *, out: Any) -> Tensor:
    return ops.multiply(*_factors(x, y, out))


@translates(aten.div)
def div(x: Any, y: Any, *, rounding_mode: str | None = None, out: Any) -> Tensor:
    name = "divide" if rounding_mode is None else f"{rounding_mode}_divide"
    x, divisor = _factors(x, y, out)
    if rounding_mode == "trunc" and types.ndim(y) and out.dtype != types.widened(out.dtype):
        return ops.trunc(wide(kernel("divide", x, divisor), out.dtype))
    return kernel(name, x, divisor)


@translates(aten.floor_divide)
def floor_divide(x: Any, y: Any, *, out: Any) -> Tensor:
    return div(x, y, rounding_mode="floor", out=out)


@translates(aten.pow)
def power(x: Any, y: Any, *, out: Any) -> Tensor:
    base, exponent = wide(x, out.dtype), wide(y, out.dtype)
    if not isinstance(y, types.NUMBERS):
        return kernel("power", base, exponent)
    if y in (0.5, -0.5):
        return ops.sqrt(base) if y == 0.5 else kernel("rsqrt", base)
    return ops.power(base, exponent)


@translates(aten.ldexp.Tensor)
def ldexp(x: Tensor, n: Tensor, *, out: Any) -> Tensor:
    return kernel("ldexp", wide(x, out.dtype), wide(n, types.widened(out.dtype)))


@translates(aten.frexp.Tensor)
def frexp(x: Tensor) -> list[Tensor]:
    return [kernel(part, wide(x)) for part in ("mantissa", "exponent")]


@translates(aten.nextafter)
def nextafter(x: Tensor, y: Tensor) -> Tensor:
    x, y = types.promote(x, y)
    return kernel("nextafter", x, y)


@translates(aten.round.default, aten.round.decimals)
def round_(x: Tensor, *, decimals: int = 0) -> Tensor:
    if not decimals:
        return ops.round(x)
    return kernel("round_to", wide(x), wide(10.0 ** abs(decimals), types.dtype(x)), decimals < 0)


@translates(aten.polygamma)
def polygamma(n: int, x: Tensor, *, out: Any) -> Tensor:
    x = wide(x, out.dtype)
    return kernel("polygamma", n, x) if n else kernel("digamma", x)


@translates(aten.logit)
def logit(x: Tensor, eps: float | None, *, out: Any) -> Tensor:
    x = wide(x, out.dtype)
    if eps is not None and eps >= 0:
        low = wide(eps, out.dtype)
        high = wide(1 - low, out.dtype)
        x = ops.where(x < low, low, kernel("at_most", x, high))
    return ops.log(x / (1 - x))


@translates(aten.special_entr)
def entr(x: Tensor, *, out: Any) -> Tensor:
    x = wide(x, out.dtype)
    return ops.where(x < 0, -math.inf, -kernel("xlogy", x, x))


@translates(aten.mvlgamma)
def mvlgamma(x: Tensor, p: int, *, out: Any) -> Tensor:
    shifted = ops.expand_dims(wide(x, out.dtype), -1) - ops.arange(p, dtype="float32") / 2
    return kernel("gammaln", shifted).sum(-1) + p * (p - 1) * math.log(math.pi) / 4


def _choice(name: str, x: Any, y: Any, share: Any = 0.5, *, out: Any) -> Tensor:
    """Return `x` or `y`, by the kernel `name`.

    At a tie, `x` gets `share` of the gradient from PyTorch 2.14 on, and all of it before.
    """
    chosen = kernel(name, x, y)
    if not upstream.SINCE_2_14 or types.kind(out.dtype) != "f":
        return chosen
    return kernel("share_tie", chosen, x, y, share)


@translates(aten.fmax)
def fmax(x: Tensor, y: Tensor, *, out: Any) -> Tensor:
    return _choice("fmax", *promoted([x, y], out), out=out)


@translates(aten.fmin)
def fmin(x: Tensor, y: Tensor, *, out: Any) -> Tensor:
    return _choice("fmin", *promoted([x, y], out), out=out)


@translates(aten.clamp)
def clamp(x: Tensor, low: Any, high: Any, *, out: Any) -> Tensor:
    x = types.cast(x, out.dtype)
    given = {"at_least": low, "at_most": high}
    bounds = {name: fitted(y, out.dtype) for name, y in given.items() if y is not None}
    share: Any = 0.5 if any(isinstance(y, Tensor) for y in bounds.values()) else 0
    if share and len(bounds) == 2:
        share = types.cast(ops.where(numpy("equal", *bounds.values()), 1.0, share), out.dtype)
    for name, bound in bounds.items():
        x = _choice(name, x, bound, share, out=out)
    return x


@translates(aten.clamp_min)
def clamp_min(x: Tensor, low: Any, *, out: Any) -> Tensor:
    return clamp(x, low, None, out=out)


@translates(aten.clamp_max)
def clamp_max(x: Tensor, high: Any, *, out: Any) -> Tensor:
    return clamp(x, None, high, out=out)


@translates(aten.where.self)
def where(condition: Tensor, x: Any, y: Any, *, out: Any) -> Tensor:
    return ops.where(condition, converted(x, out.dtype), converted(y, out.dtype))


@translates(aten.masked_fill)
def masked_fill(x: Tensor, mask: Tensor, value: Any, *, out: Any) -> Tensor:
    return ops.where(mask, fitted(value, out.dtype), x)


@translates(aten.nan_to_num)
def nan_to_num(x: Tensor, nan: Any, posinf: Any, neginf: Any, *, out: Any) -> Any:
    if types.kind(out.dtype) in "bi":
        return x
    limits = jnp.finfo(out.dtype)
    rows = ((nan, 0.0), (posinf, float(limits.max)), (neginf, float(limits.min)))
    nan, posinf, neginf = (converted(d if v is None else v, limits.dtype.name) for v, d in rows)

    def finite(x: Tensor) -> Tensor:
        infinite = ops.where(x == math.inf, posinf, ops.where(x == -math.inf, neginf, x))
        return ops.where(ops.isnan(x), nan, infinite)

    if types.kind(out.dtype) == "f":
        return finite(x)
    return kernel("complex", finite(ops.real(x)), finite(ops.imag(x)))


@translates(aten.polar)
def polar(radius: Tensor, angle: Tensor) -> Tensor:
    return kernel("complex", radius * ops.cos(angle), radius * ops.sin(angle))


@translates(aten.view_as_real, aten.view_as_real_copy)
def view_as_real(x: Tensor) -> Tensor:
    return ops.stack([ops.real(x), ops.imag(x)], -1)


@translates(aten.view_as_complex, aten.view_as_complex_copy)
def view_as_complex(x: Tensor) -> Tensor:
    return kernel("complex", x[..., 0], x[..., 1])


@translates(aten.real)
def real(x: Tensor) -> Tensor:
    return ops.real(x)


@translates(aten.imag)
def imag(x: Tensor) -> Tensor:
    return ops.imag(x)
