"""What many translations share: eager's casts of operands, and its elementwise functions."""

import cmath
from collections.abc import Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.torch_elementwise import Pointwise
from jaxlinker.torch.translate import types
from jaxlinker.torch.translate.registry import Numeric, Real

# A tensor stays a tensor, and a Python number may stay one.
N = TypeVar("N", Tensor, Real, Numeric)


def torch_fn(name: str, *inputs: Numeric) -> Tensor:
    """Apply the elementwise function `name`, with PyTorch's special values and gradients."""
    return Pointwise(name)(*inputs)


def converted(x: N, dtype: str) -> N:
    """Return a tensor in `dtype`, or a Python number with the value that it would have in it."""
    if not isinstance(x, types.NUMBERS):
        return types.cast(x, dtype)
    kind = types.kind(dtype)
    with np.errstate(all="ignore"):
        value = np.asarray(x.real if kind in "if" else x).astype(dtype)
    return value.astype(float).item() if kind == "f" else value.item()


def checked_cast(x: N, dtype: str) -> N:
    """Like `converted`, but raise as eager PyTorch does for a number that overflows the dtype."""
    kind = types.kind(dtype)
    if isinstance(x, types.NUMBERS) and kind in "if":
        most = int(jnp.iinfo(dtype).max) if kind == "i" else float(jnp.finfo(dtype).max)
        least = -most - 1 if dtype.startswith("int") else -most
        if x.imag or not (least <= x.real <= most or (kind == "f" and not cmath.isfinite(x))):
            raise RuntimeError(f"value {x} cannot be converted to type {dtype} without overflow")
    return converted(x, dtype)


def wide(x: N, dtype: str | None = None) -> N:
    """Round `x` to `dtype`, by default its own, then widen it to the dtype to compute in."""
    dtype = dtype or types.dtype(x)
    return converted(converted(x, dtype), types.widened(dtype))


def promoted(operands: Sequence[Numeric], out: TensorType) -> list[Numeric]:
    """Promote and widen the operands of an elementwise operator whose result has the type `out`."""
    common = types.result_type(*operands)
    if types.kind(common) in "bi" and out.dtype != "bool":
        common = out.dtype
    return [wide(x, common) for x in operands]


def present(*optional: Tensor | None) -> list[Tensor]:
    """Return those of an Op's optional inputs that are given."""
    return [x for x in optional if x is not None]


def require_one_dtype(*tensors: Tensor | None) -> None:
    """Refuse mixed dtypes. PyTorch's kernels do, but export does not always."""
    names = list(dict.fromkeys(map(types.dtype, present(*tensors))))
    if len(names) > 1:
        raise RuntimeError(f"expected operands of one dtype, got {' and '.join(names)}")
