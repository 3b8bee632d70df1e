"""Ops that work on each element, with NumPy's broadcasting."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import DTypeLike

from jaxlinker.graph import Apply
from jaxlinker.ops.base import Op, Tensor, TensorLike, dtype_name

__all__ = [
    "abs", "add", "arccos", "arccosh", "arcsin", "arcsinh", "arctan", "arctan2", "arctanh",
    "astype", "bitwise_and", "bitwise_or", "bitwise_xor", "ceil", "clip", "conj", "cos", "cosh",
    "divide", "equal", "erf", "exp", "expm1", "floor", "floor_divide", "gammaln", "greater",
    "greater_equal", "imag", "invert", "isfinite", "isinf", "isnan", "left_shift", "less",
    "less_equal", "log", "log1p", "log2", "log10", "logaddexp", "logical_and", "logical_not",
    "logical_or", "logical_xor", "maximum", "minimum", "multiply", "negative", "not_equal", "power",
    "real", "remainder", "right_shift", "round", "sigmoid", "sign", "sin", "sinh", "sqrt", "square",
    "subtract", "tan", "tanh", "trunc", "where",
]  # fmt: skip


@dataclass(frozen=True)
class Elementwise(Op):
    """The NumPy or SciPy function `name`, which takes `arity` arrays."""

    name: str
    arity: int = field(default=1, repr=False)

    def make_node(self, *inputs: TensorLike) -> Apply:
        if len(inputs) != self.arity:
            raise TypeError(f"{self.name} takes {self.arity} arguments, got {len(inputs)}")
        return super().make_node(*inputs)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Cast(Op):
    """Conversion to `dtype`."""

    dtype: str


@dataclass(frozen=True)
class Conform(Op):
    """The new value of a shared variable: cast if nothing is lost, and refused otherwise."""

    dtype: str
    ndim: int
    shape: tuple[int | None, ...] = ()


def _family(names: str, arity: int = 1) -> list[Elementwise]:
    return [Elementwise(name, arity) for name in names.split()]


negative, abs, sign, square, sqrt = _family("negative abs sign square sqrt")
exp, expm1, log, log1p, log2, log10 = _family("exp expm1 log log1p log2 log10")
sin, cos, tan, arcsin, arccos, arctan = _family("sin cos tan arcsin arccos arctan")
sinh, cosh, tanh, arcsinh, arccosh, arctanh = _family("sinh cosh tanh arcsinh arccosh arctanh")
floor, ceil, trunc, round = _family("floor ceil trunc round")
isnan, isinf, isfinite = _family("isnan isinf isfinite")
real, imag, conj = _family("real imag conj")
invert, logical_not = _family("invert logical_not")
sigmoid, erf, gammaln = _family("sigmoid erf gammaln")
add, subtract, multiply, divide = _family("add subtract multiply divide", 2)
floor_divide, remainder, power = _family("floor_divide remainder power", 2)
maximum, minimum, arctan2, logaddexp = _family("maximum minimum arctan2 logaddexp", 2)
less, less_equal, greater, greater_equal = _family("less less_equal greater greater_equal", 2)
equal, not_equal = _family("equal not_equal", 2)
logical_and, logical_or, logical_xor = _family("logical_and logical_or logical_xor", 2)
bitwise_and, bitwise_or, bitwise_xor = _family("bitwise_and bitwise_or bitwise_xor", 2)
left_shift, right_shift = _family("left_shift right_shift", 2)
(where,) = _family("where", 3)


def clip(x: TensorLike, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
    """Limit values to a range.

    Args:
        x: The values.
        min: The lower bound, or None.
        max: The upper bound, or None.

    Examples:
        >>> print(jl.function([], jl.clip([-1, 5], 0, 2))())
        [0 2]
    """
    result: Any = x if min is None else maximum(x, min)
    return result if max is None else minimum(result, max)


def astype(x: TensorLike, dtype: DTypeLike) -> Tensor:
    """Convert values to another dtype.

    Args:
        x: The values.
        dtype: The new dtype.

    Examples:
        >>> print(jl.function([], jl.astype([1.9], "int32"))())
        [1]
    """
    return Cast(dtype_name(dtype))(x)
