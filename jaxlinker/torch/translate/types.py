"""What a translation can ask about its arguments, and PyTorch's rules for mixing dtypes.

Every tensor that a translation is given has a declared `TensorType`. Those that it builds have
none, unless they come from `cast` or `with_type`, so `dtype` and `ndim` cannot be asked of them.
"""

import functools
import typing
from typing import Any

import jax.numpy as jnp
import torch

from jaxlinker import ops
from jaxlinker.graph import Apply, TensorType
from jaxlinker.ops import Tensor
from jaxlinker.ops.base import as_tensor
from jaxlinker.ops.elementwise import Cast
from jaxlinker.torch.translate.registry import Integer, Numeric

NUMBERS = (bool, int, float, complex)
SYMBOLIC = {torch.SymBool: "bool", torch.SymInt: "int64", torch.SymFloat: "float64"}
REAL_DTYPES = {"complex64": "float32", "complex128": "float64"}
_PYTHON_ZEROS: dict[str, complex] = {"b": False, "i": 0, "f": 0.0, "c": 0j}


class Number(Tensor):
    """A SymInt, SymFloat or SymBool, such as a dynamic length. It promotes like a Python number."""


def name_of(dtype: torch.dtype) -> str:
    """Return JAX's name of a PyTorch dtype."""
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise NotImplementedError(f"JAX has no dtype like {dtype}")
    return name


def type_of(example: object) -> Any:
    """Return the TensorType of a ``node.meta["val"]``: a tuple for a list, None for a constant."""
    if isinstance(example, torch.Tensor):
        shape = tuple(n if isinstance(n, int) else None for n in example.shape)
        return TensorType(name_of(example.dtype), shape)
    if isinstance(example, list | tuple):
        return tuple(map(type_of, example))
    if type(example) in SYMBOLIC:
        return TensorType(SYMBOLIC[type(example)], ())
    return None


def as_number(x: Tensor, dtype: str) -> Number:
    """Return a scalar tensor as one that promotes like a Python number."""
    node = Cast(dtype).make_node(x)
    return Apply(node.op, node.inputs, [Number(TensorType(dtype, ()))], node.source).outputs[0]


def is_number(x: object) -> bool:
    """Whether `x` is a Python number or a `Number`."""
    return isinstance(x, (*NUMBERS, Number))


def declared_type(x: Tensor) -> TensorType:
    """Return the type of a tensor that is known to have one."""
    return typing.cast(TensorType, x.type)


def dtype(x: Numeric) -> str:
    """Return the dtype of an argument, which for a Python number is the widest of its kind."""
    return jnp.dtype(type(x)).name if isinstance(x, NUMBERS) else declared_type(x).dtype


def kind(name: str) -> str:
    """Return "b", "i", "f" or "c" for the name of a dtype. Unsigned integers count as "i"."""
    return next((k for k in ("bool", "int", "float") if k in name), "complex")[0]


def ndim(x: Numeric) -> int:
    """Return the rank of an argument."""
    return 0 if isinstance(x, NUMBERS) else len(declared_type(x).shape)


def size(x: Tensor, dim: int) -> Integer:
    """Return one length of an argument: an int, or a symbolic scalar if it is dynamic."""
    length = declared_type(x).shape[dim]
    return as_number(ops.shape_of(x)[dim], "int64") if length is None else length


def sizes(x: Tensor) -> list[Integer]:
    """Return all lengths of an argument."""
    return [size(x, dim) for dim in range(ndim(x))]


def axis(x: Numeric, dim: int) -> int:
    """Return a dimension of an argument counted from the front. A scalar counts as a vector."""
    return dim % max(ndim(x), 1)


def cast(x: Numeric, name: str) -> Tensor:
    """Convert a tensor or a Python number to a dtype. A declared shape is kept."""
    declared = TensorType(name, ()) if isinstance(x, NUMBERS) else as_tensor(x).type
    if isinstance(x, Tensor) and not is_number(x) and declared and declared.dtype == name:
        return x
    result = Cast(name)(x)
    result.type = None if declared is None else TensorType(name, declared.shape)
    return result


def widened(name: str) -> str:
    """Return the dtype that PyTorch computes in, its opmath type: float32 for narrower floats."""
    return "float32" if kind(name) == "f" and name != "float64" else name


def result_type(*operands: Numeric) -> str:
    """Return the dtype that PyTorch promotes arguments to.

    Python numbers rank below scalar tensors, and those below the rest: a lower rank counts only
    if it is of a higher kind.
    """

    def stand_in(x: Numeric) -> Any:
        if is_number(x):
            return _PYTHON_ZEROS[kind(dtype(x))]
        return torch.empty((1,) * min(ndim(x), 1), dtype=getattr(torch, dtype(x)), device="cpu")

    def promoted(first: Any, second: Any) -> torch.Tensor:
        rank = max(getattr(x, "ndim", 0) for x in (first, second))
        return torch.empty((1,) * rank, dtype=torch.result_type(first, second), device="cpu")

    ranked = sorted(map(stand_in, operands), key=lambda x: -getattr(x, "ndim", -1))
    return name_of(functools.reduce(promoted, ranked, ranked[0]).dtype)


def promote(*operands: Numeric) -> list[Tensor]:
    """Cast arguments to the dtype that PyTorch promotes them to."""
    common = result_type(*operands)
    return [cast(x, common) for x in operands]


def with_type(value: Numeric, declared: TensorType, fresh: bool = False) -> Tensor:
    """Return `value` as a tensor of the declared type.

    A `fresh` tensor is one that no node reads yet. It needs no Cast, since the linker casts each
    output of a node to its declared dtype.
    """
    if isinstance(value, Tensor) and not is_number(value) and value.type == declared:
        return value
    if not (fresh and isinstance(value, Tensor) and value.type is None and value.owner):
        value = ops.astype(value, declared.dtype)
    value.type = declared
    return value
