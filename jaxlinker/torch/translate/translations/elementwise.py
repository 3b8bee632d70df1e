"""Elementwise arithmetic, comparisons, special functions and activations."""

import math
from functools import partial

import jax.numpy as jnp

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.numerics.polynomials import POLYNOMIALS
from jaxlinker.ops import Tensor
from jaxlinker.ops.elementwise import Elementwise
from jaxlinker.torch import upstream
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.operands import checked_cast, converted, promoted, torch_fn, wide
from jaxlinker.torch.translate.registry import Numeric, Real, aten, translates


def _same(names: str, prefix: str = "") -> dict[str, str]:
    return {prefix + name: name for name in names.split()}


# From the name of an ATen operator to that of the NumPy function that means the same.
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

# Likewise for `torch_fn`: NumPy lacks these, or differs in values or gradients.
_LIKE_TORCH = {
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


def _like_numpy(name: str, *operands: Numeric, out: TensorType) -> Tensor:
    return Elementwise(name, len(operands))(*promoted(operands, out))


def _like_torch(name: str, *operands: Numeric, out: TensorType) -> Tensor:
    return torch_fn(name, *promoted(operands, out))


for _operator, _name in _LIKE_NUMPY.items():
    translates(getattr(aten, _operator))(partial(_like_numpy, _name))
for _operator, _name in _LIKE_TORCH.items():
    translates(getattr(aten, _operator))(partial(_like_torch, _name))


def _scaled(x: Numeric, y: Numeric, alpha: Numeric, out: TensorType) -> tuple[Numeric, Numeric]:
    """Return `x` and ``alpha * y``, the terms of a sum or a difference."""
    x, y = wide(x, out.dtype), wide(y, out.dtype)
    if isinstance(alpha, types.NUMBERS) and alpha == 1:
        return x, y
    return x, ops.multiply(types.cast(y, types.widened(out.dtype)), wide(alpha, out.dtype))


@translates(aten.add)
def add(x: Numeric, y: Numeric, alpha: Numeric, *, out: TensorType) -> Tensor:
    return ops.add(*_scaled(x, y, alpha, out))


@translates(aten.sub)
def sub(x: Numeric, y: Numeric, alpha: Numeric, *, out: TensorType) -> Tensor:
    return ops.subtract(*_scaled(x, y, alpha, out))


@translates(aten.rsub)
def rsub(x: Numeric, y: Numeric, alpha: Numeric, *, out: TensorType) -> Tensor:
    return sub(y, x, alpha, out=out)


def _factors(x: Numeric, y: Numeric, out: TensorType) -> tuple[Numeric, Numeric]:
    """Return the operands of a product or quotient. Eager does not round a scalar on the right."""
    return wide(x, out.dtype), wide(y, out.dtype if types.ndim(y) else types.widened(out.dtype))


@translates(aten.mul)
def mul(x: Numeric, y: Numeric, *, out: TensorType) -> Tensor:
    return ops.multiply(*_factors(x, y, out))


@translates(aten.div)
def div(x: Numeric, y: Numeric, *, rounding_mode: str | None = None, out: TensorType) -> Tensor:
    name = "divide" if rounding_mode is None else f"{rounding_mode}_divide"
    x, divisor = _factors(x, y, out)
    if rounding_mode == "trunc" and types.ndim(y) and out.dtype != types.widened(out.dtype):
        return ops.trunc(wide(torch_fn("divide", x, divisor), out.dtype))
    return torch_fn(name, x, divisor)


translates(aten.floor_divide)(partial(div, rounding_mode="floor"))


@translates(aten.pow)
def power(x: Numeric, y: Numeric, *, out: TensorType) -> Tensor:
    base, exponent = wide(x, out.dtype), wide(y, out.dtype)
    if not isinstance(y, types.NUMBERS):
        return torch_fn("power", base, exponent)
    if y in (0.5, -0.5):
        return ops.sqrt(base) if y == 0.5 else torch_fn("rsqrt", base)
    return ops.power(base, exponent)


@translates(aten.ldexp.Tensor)
def ldexp(x: Tensor, n: Tensor, *, out: TensorType) -> Tensor:
    return torch_fn("ldexp", wide(x, out.dtype), wide(n, types.widened(out.dtype)))


@translates(aten.frexp.Tensor)
def frexp(x: Tensor) -> list[Tensor]:
    return [torch_fn(part, wide(x)) for part in ("mantissa", "exponent")]


@translates(aten.nextafter)
def nextafter(x: Tensor, y: Tensor) -> Tensor:
    x, y = types.promote(x, y)
    return torch_fn("nextafter", x, y)


@translates(aten.round.default, aten.round.decimals)
def round_(x: Tensor, *, decimals: int = 0) -> Tensor:
    if not decimals:
        return ops.round(x)
    return torch_fn("round_to", wide(x), wide(10.0 ** abs(decimals), types.dtype(x)), decimals < 0)


@translates(aten.polygamma)
def polygamma(n: int, x: Tensor, *, out: TensorType) -> Tensor:
    x = wide(x, out.dtype)
    return torch_fn("polygamma", n, x) if n else torch_fn("digamma", x)


@translates(aten.logit)
def logit(x: Tensor, eps: float | None, *, out: TensorType) -> Tensor:
    x = wide(x, out.dtype)
    if eps is not None and eps >= 0:
        low = wide(eps, out.dtype)
        high = wide(1 - low, out.dtype)
        x = ops.where(x < low, low, torch_fn("at_most", x, high))
    return ops.log(x / (1 - x))


@translates(aten.special_entr)
def entr(x: Tensor, *, out: TensorType) -> Tensor:
    x = wide(x, out.dtype)
    return ops.where(x < 0, -math.inf, -torch_fn("xlogy", x, x))


@translates(aten.mvlgamma)
def mvlgamma(x: Tensor, p: int, *, out: TensorType) -> Tensor:
    shifted = ops.expand_dims(wide(x, out.dtype), -1) - ops.arange(p, dtype="float32") / 2
    return torch_fn("gammaln", shifted).sum(-1) + p * (p - 1) * math.log(math.pi) / 4


def _extremum(name: str, x: Numeric, y: Numeric, share: Real = 0.5, *, out: TensorType) -> Tensor:
    """Return the greater or the lesser of `x` and `y`, by the function `name`.

    At a tie, `x` gets `share` of the gradient from PyTorch 2.14 on, and all of it before.
    """
    chosen = torch_fn(name, x, y)
    if not upstream.SINCE_2_14 or types.kind(out.dtype) != "f":
        return chosen
    return torch_fn("share_tie", chosen, x, y, share)


def _ignoring_nan(name: str, x: Tensor, y: Tensor, *, out: TensorType) -> Tensor:
    first, second = promoted([x, y], out)
    return _extremum(name, first, second, out=out)


translates(aten.fmax)(partial(_ignoring_nan, "fmax"))
translates(aten.fmin)(partial(_ignoring_nan, "fmin"))


@translates(aten.clamp, aten.clamp_min)
def clamp(x: Tensor, low: Real | None, high: Real | None = None, *, out: TensorType) -> Tensor:
    x = types.cast(x, out.dtype)
    given = {"at_least": low, "at_most": high}
    bounds = {name: checked_cast(y, out.dtype) for name, y in given.items() if y is not None}
    share: Real = 0.5 if any(isinstance(y, Tensor) for y in bounds.values()) else 0
    if share and len(bounds) == 2:  # Between equal bounds, `x` gets all of the gradient.
        share = types.cast(ops.where(ops.equal(*bounds.values()), 1.0, share), out.dtype)
    for name, bound in bounds.items():
        x = _extremum(name, x, bound, share, out=out)
    return x


@translates(aten.clamp_max)
def clamp_max(x: Tensor, high: Real, *, out: TensorType) -> Tensor:
    return clamp(x, None, high, out=out)


@translates(aten.where.self)
def where(condition: Tensor, x: Numeric, y: Numeric, *, out: TensorType) -> Tensor:
    return ops.where(condition, converted(x, out.dtype), converted(y, out.dtype))


@translates(aten.masked_fill)
def masked_fill(x: Tensor, mask: Tensor, value: Numeric, *, out: TensorType) -> Tensor:
    return ops.where(mask, checked_cast(value, out.dtype), x)


@translates(aten.nan_to_num)
def nan_to_num(
    x: Tensor, nan: Real | None, posinf: Real | None, neginf: Real | None, *, out: TensorType
) -> Tensor:
    if types.kind(out.dtype) in "bi":
        return x
    limits = jnp.finfo(out.dtype)
    for_nan = converted(0.0 if nan is None else nan, limits.dtype.name)
    highest = converted(float(limits.max) if posinf is None else posinf, limits.dtype.name)
    lowest = converted(float(limits.min) if neginf is None else neginf, limits.dtype.name)

    def finite(x: Tensor) -> Tensor:
        bounded = ops.where(x == math.inf, highest, ops.where(x == -math.inf, lowest, x))
        return ops.where(ops.isnan(x), for_nan, bounded)

    if types.kind(out.dtype) == "f":
        return finite(x)
    return torch_fn("complex", finite(ops.real(x)), finite(ops.imag(x)))


@translates(aten.polar)
def polar(radius: Tensor, angle: Tensor) -> Tensor:
    return torch_fn("complex", radius * ops.cos(angle), radius * ops.sin(angle))


@translates(aten.view_as_real, aten.view_as_real_copy)
def view_as_real(x: Tensor) -> Tensor:
    return ops.stack([ops.real(x), ops.imag(x)], -1)


@translates(aten.view_as_complex, aten.view_as_complex_copy)
def view_as_complex(x: Tensor) -> Tensor:
    return torch_fn("complex", x[..., 0], x[..., 1])


translates(aten.real)(ops.real)
translates(aten.imag)(ops.imag)


def _activation(name: str, x: Tensor, *parameters: Numeric, rounds: bool = False) -> Tensor:
    """With `rounds`, the parameters are first rounded to the dtype of `x`, as in eager's kernel."""
    dtype = types.dtype(x) if rounds else types.widened(types.dtype(x))
    return torch_fn(name, wide(x), *(wide(p, dtype) for p in parameters))


for _name in "relu leaky_relu elu silu mish softplus hardsigmoid hardswish threshold".split():
    translates(getattr(aten, _name))(partial(_activation, _name))
for _name in "hardtanh hardshrink softshrink".split():
    translates(getattr(aten, _name))(partial(_activation, _name, rounds=True))
translates(aten.log_sigmoid)(partial(_activation, "log_sigmoid"))
translates(aten._prelu_kernel)(partial(_activation, "leaky_relu"))


@translates(aten.gelu)
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f'approximate must be "none" or "tanh", got "{approximate}"')
    return torch_fn("gelu_tanh" if approximate == "tanh" else "gelu", wide(x))


@translates(aten.celu)
def celu(x: Tensor, alpha: float) -> Tensor:
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return torch_fn("elu", wide(x), alpha, 1, 1 / alpha)
