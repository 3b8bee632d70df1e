"""Casts, with PyTorch's rounding and overflow."""

from typing import Any

import jax
import torch

from jaxlinker import ops
from jaxlinker.graph import Graph, TensorType, leaves
from jaxlinker.linker.run.stateful import StatefulGraph
from jaxlinker.ops import Tensor
from jaxlinker.ops.base import Constant
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.translate.translations.operands import kernel
from jaxlinker.torch.translate.types import cast, dtype, kind, sizes, with_type

aten = torch.ops.aten

_DOUBLES = ("float64", "complex128")
# Older versions of PyTorch overflow to NaN, as XLA does.
_SATURATES = torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().item() == 448


def _prepared(x: Any, name: str) -> Any:
    """Return `x` in a form from which XLA's cast to the dtype `name` gives what PyTorch's does."""
    names = {dtype(x), name}
    if name == "uint8" and kind(dtype(x)) in "fc":
        return cast(x, "int64")  # A negative float wraps around, where XLA would clamp it.
    if len(names) == 1 or not any(each.startswith("float8") for each in names):
        return x
    x = cast(x, "float32")
    if name == "float8_e8m0fnu":
        return with_type(kernel("to_exponent", x), TensorType(name, x.type.shape), fresh=True)
    if _SATURATES and "float8_e4m3fn" in names:
        return with_type(kernel("saturate", x), x.type, fresh=True)
    return x


def _converted(x: Any, name: str) -> Tensor:
    """Cast. A table that is built in doubles and then narrowed is computed now.

    Position embeddings often are, and the model can then be traced with JAX's 64 bits off.
    """
    result = cast(_prepared(x, name), name)
    narrows = dtype(x) in _DOUBLES and name not in _DOUBLES
    if not (narrows and all(isinstance(leaf, Constant) for leaf in leaves([result]))):
        return result
    with jax.core.eval_context():
        return ops.constant(StatefulGraph(Graph([], [result])).run([], to_numpy=True)[0], name)


@translates(aten._to_copy, torch.ops.prims.convert_element_type)
def to_copy(x: Tensor, *_: Any, out: TensorType) -> Tensor:
    return _converted(x, out.dtype)


@translates(aten.copy.default)
def copy(x: Tensor, source: Any, non_blocking: bool) -> Tensor:
    return ops.broadcast_to(_converted(source, dtype(x)), sizes(x))
