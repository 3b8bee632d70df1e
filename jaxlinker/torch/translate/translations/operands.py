"""Bringing the arguments of an operator into the dtype that eager PyTorch computes it in."""

import cmath
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxlinker import ops
from jaxlinker.ops import Tensor
from jaxlinker.ops.elementwise import Elementwise
from jaxlinker.ops.torch_elementwise import Pointwise
from jaxlinker.torch.translate import types


def numpy(name: str, *inputs: Any) -> Tensor:
    """Apply NumPy's elementwise function `name`."""
    return Elementwise(name, len(inputs))(*inputs)


def kernel(name: str, *inputs: Any) -> Tensor:
    """Apply the elementwise function `name` that follows PyTorch."""
    return Pointwise(name)(*inputs)


def converted(x: Any, dtype: str) -> Any:
    """Return a tensor in `dtype`, or a Python number with the value that it would have in it."""
    if not isinstance(x, types.NUMBERS):
        return types.cast(x, dtype)
    kind = types.kind(dtype)
    with np.errstate(all="ignore"):
        value = np.asarray(x.real if kind in "if" else x).astype(dtype)
    return value.astype(float).item() if kind == "f" else value.item()


def fitted(x: Any, dtype: str) -> Any:
    """Like `converted`, where eager PyTorch refuses a number that the dtype cannot hold."""
    kind = types.kind(dtype)
    if isinstance(x, types.NUMBERS) and kind in "if":
        limits: Any = jnp.iinfo(dtype) if kind == "i" else jnp.finfo(dtype)
        most = int(limits.max) if kind == "i" else float(limits.max)
        least = -most - 1 if dtype.startswith("int") else -most
        if x.imag or not (least <= x.real <= most or (kind == "f" and not cmath.isfinite(x))):
            raise RuntimeError(f"value {x} cannot be converted to type {dtype} without overflow")
    return converted(x, dtype)


def wide(x: Any, dtype: str | None = None) -> Any:
    """Return an operand rounded to `dtype`, by default its own, and then widened to compute."""
    dtype = dtype or types.dtype(x)
    return converted(converted(x, dtype), types.widened(dtype))


def promoted(operands: Sequence[Any], out: Any) -> list[Any]:
    """Return the operands of an elementwise operator whose result has the type `out`."""
    common = types.result_type(*operands)
    if types.kind(common) in "bi" and out.dtype != "bool":
        common = out.dtype
    return [wide(x, common) for x in operands]


def real_square(x: Any, dtype: str) -> Tensor:
    """Return the squared magnitudes of a tensor of `dtype`."""
    if types.kind(dtype) == "c":
        return ops.square(ops.real(x)) + ops.square(ops.imag(x))
    return ops.square(x)
