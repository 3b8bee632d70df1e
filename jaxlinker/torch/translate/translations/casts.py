"""Casts, with PyTorch's rounding and overflow."""

import jax
import torch

from jaxlinker import ops
from jaxlinker.graph import Graph, TensorType, leaves
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.ops import Tensor
from jaxlinker.ops.base import Constant
from jaxlinker.torch.translate.operands import torch_fn
from jaxlinker.torch.translate.registry import aten, prims, translates
from jaxlinker.torch.translate.types import cast, declared_type, dtype, kind, sizes, with_type

_DOUBLES = ("float64", "complex128")
# Older versions of PyTorch overflow to NaN, as XLA does.
_SATURATES = torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().item() == 448


def _prepared(x: Tensor, name: str) -> Tensor:
    """Return `x` in a form from which XLA's cast to the dtype `name` gives what PyTorch's does."""
    names = {dtype(x), name}
    if name == "uint8" and kind(dtype(x)) in "fc":
        return cast(x, "int64")  # A negative float wraps around, where XLA would clamp it.
    if len(names) == 1 or not any(each.startswith("float8") for each in names):
        return x
    x = cast(x, "float32")
    if name == "float8_e8m0fnu":
        declared = TensorType(name, declared_type(x).shape)
        return with_type(torch_fn("to_exponent", x), declared, fresh=True)
    if _SATURATES and "float8_e4m3fn" in names:
        return with_type(torch_fn("saturate", x), declared_type(x), fresh=True)
    return x


def _converted(x: Tensor, name: str) -> Tensor:
    """Cast `x`. If it is a float64 constant that is being narrowed, compute the result now.

    Position embeddings are often built so, and the model then works with ``jax_enable_x64`` off.
    """
    result = cast(_prepared(x, name), name)
    narrows = dtype(x) in _DOUBLES and name not in _DOUBLES
    if not (narrows and all(isinstance(leaf, Constant) for leaf in leaves([result]))):
        return result
    with jax.core.eval_context():
        return ops.constant(StatefulGraph(Graph([], [result])).run([], to_numpy=True)[0], name)


@translates(aten._to_copy, prims.convert_element_type)
def to_copy(x: Tensor, *_: object, out: TensorType) -> Tensor:
    return _converted(x, out.dtype)


@translates(aten.copy.default)
def copy(x: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return ops.broadcast_to(_converted(source, dtype(x)), sizes(x))
