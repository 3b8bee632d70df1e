"""What a translation can ask about its arguments, and PyTorch's rules for mixing dtypes.

Every tensor that a translation is given has a type. Those that it builds have none, unless they
come from `cast`.
"""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import torch

from jaxlinker import ops
from jaxlinker.graph import Apply, TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.base import as_tensor
from jaxlinker.ops.elementwise import Cast

NUMBERS = (bool, int, float, complex)
SYMBOLIC = {torch.SymBool: "bool", torch.SymInt: "int64", torch.SymFloat: "float64"}
_PYTHON_ZEROS = {"b": False, "i": 0, "f": 0.0, "c": 0j}


class Number(Tensor):
    """A Python number that is known only in a call, such as a dynamic length or ``x.item()``."""


def name_of(dtype: torch.dtype) -> str:
    """Return JAX's name of a PyTorch dtype."""
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise NotImplementedError(f"JAX has no dtype like {dtype}")
    return name


def type_of(example: Any) -> Any:
    """Return the type of a node's example value: None if it has none, a tuple for several."""
    if isinstance(example, torch.Tensor):
        shape = tuple(n if isinstance(n, int) else None for n in example.shape)
        return TensorType(name_of(example.dtype), shape)
    if isinstance(example, list | tuple):
        return tuple(map(type_of, example))
    if type(example) in SYMBOLIC:
        return TensorType(SYMBOLIC[type(example)], ())
    return None


def as_number(x: Any, dtype: str) -> Number:
    """Return a scalar tensor as one that promotes like a Python number."""
    node = Cast(dtype).make_node(x)
    return Apply(node.op, node.inputs, [Number(TensorType(dtype, ()))], node.source).outputs[0]


def is_number(x: Any) -> bool:
    """Whether `x` is a Python number, or stands for one."""
    return isinstance(x, (*NUMBERS, Number))


def dtype(x: Any) -> str:
    """Return the dtype of an argument, which for a Python number is the widest of its kind."""
    return jnp.dtype(type(x)).name if isinstance(x, NUMBERS) else x.type.dtype


def kind(name: str) -> str:
    """Return "b", "i", "f" or "c" for the name of a dtype. Unsigned integers count as "i"."""
    return next((k for k in ("bool", "int", "float") if k in name), "complex")[0]


def ndim(x: Any) -> int:
    """Return the rank of an argument."""
    return 0 if isinstance(x, NUMBERS) else len(x.type.shape)


def size(x: Any, dim: int) -> Any:
    """Return one length of an argument: an int, or a symbolic scalar if it is dynamic."""
    length = x.type.shape[dim]
    return as_number(ops.shape_of(x)[dim], "int64") if length is None else length


def sizes(x: Any) -> list[Any]:
    """Return all lengths of an argument."""
    return [size(x, dim) for dim in range(ndim(x))]


def axis(x: Any, dim: int) -> int:
    """Return a dimension of an argument counted from the front. A scalar counts as a vector."""
    return dim % max(ndim(x), 1)


def cast(x: Any, name: str) -> Tensor:
    """Convert a tensor or a Python number to a dtype. What has a type keeps its shape in it."""
    declared = TensorType(name, ()) if isinstance(x, NUMBERS) else as_tensor(x).type
    if isinstance(x, Tensor) and not is_number(x) and declared and declared.dtype == name:
        return x
    result = Cast(name)(x)
    result.type = declared and TensorType(name, declared.shape)
    return result


def widened(name: str) -> str:
    """Return the dtype that PyTorch computes in: float32 for the narrower floats."""
    return "float32" if kind(name) == "f" and name != "float64" else name


def result_type(*operands: Any) -> str:
    """Return the dtype that PyTorch promotes arguments to.

    Python numbers rank below scalar tensors, and those below the rest: a lower rank counts only
    if it is of a higher kind.
    """

    def stand_in(x: Any) -> Any:
        if is_number(x):
            return _PYTHON_ZEROS[kind(dtype(x))]
        return torch.empty((1,) * min(ndim(x), 1), dtype=getattr(torch, dtype(x)), device="cpu")

    def promoted(first: Any, second: Any) -> torch.Tensor:
        rank = max(getattr(x, "ndim", 0) for x in (first, second))
        return torch.empty((1,) * rank, dtype=torch.result_type(first, second), device="cpu")

    ranked = sorted(map(stand_in, operands), key=lambda x: -getattr(x, "ndim", -1))
    return name_of(functools.reduce(promoted, ranked, ranked[0]).dtype)


def promote(*operands: Any) -> list[Tensor]:
    """Cast arguments to the dtype that PyTorch promotes them to."""
    common = result_type(*operands)
    return [cast(x, common) for x in operands]


def with_type(value: Any, declared: TensorType, fresh: bool = False) -> Tensor:
    """Return `value` as a tensor of the declared type."""
    if isinstance(value, Tensor) and not is_number(value) and value.type == declared:
        return value
    if not (fresh and isinstance(value, Tensor) and value.type is None and value.owner):
        value = ops.astype(value, declared.dtype)
    value.type = declared
    return value
