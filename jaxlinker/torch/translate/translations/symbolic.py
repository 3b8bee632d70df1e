"""Arithmetic on sizes and other numbers that are known only in a call, and assertions."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.torch import upstream
from jaxlinker.torch.translate.effects import assert_that
from jaxlinker.torch.translate.registry import translates
from jaxlinker.torch.translate.types import cast, size, sizes

aten = torch.ops.aten


def _round(x: Tensor, digits: int = 0) -> Tensor:
    return ops.round(x * 10.0**digits) / 10.0**digits


# A result is cast to the kind of number that PyTorch expects.
_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **{
        getattr(operator, name): getattr(operator, name)
        for name in "add sub mul truediv floordiv mod pow neg abs lshift rshift".split()
        + "and_ or_ xor eq ne lt le gt ge".split()
    },
    **{
        upstream.on_symbols(name): getattr(ops, name.replace("a", "arc", name[0] == "a"))
        for name in "sqrt sin cos tan sinh cosh tanh asin acos atan log2".split()
    },
    operator.pos: lambda x: x,
    operator.not_: ops.logical_not,
    math.floor: ops.floor,
    math.ceil: ops.ceil,
    math.trunc: ops.trunc,
    math.sqrt: ops.sqrt,
    math.pow: ops.power,
    round: _round,
    torch.sym_not: ops.logical_not,
    torch.sym_max: ops.maximum,
    torch.sym_min: ops.minimum,
    torch.sym_ite: ops.where,
    torch.sym_sum: lambda *terms: sum(terms[0] if isinstance(terms[0], list) else terms),
    torch.sym_int: lambda x: cast(x, "int64"),
    torch.sym_float: lambda x: cast(x, "float64"),
    aten.sym_size.int: size,
    aten.sym_numel.default: lambda x: math.prod(sizes(x)),
    aten._local_scalar_dense.default: lambda x: x.reshape([]),
}
for _operator, _function in _ARITHMETIC.items():
    # The wrapper has the signature that built-in functions lack.
    translates(_operator)(lambda *args, function=_function: function(*args))


@translates(aten.sym_stride.int)
def stride(x: Tensor, dim: int, *, node: Any) -> Any:
    example = node.args[0].meta["val"]
    if isinstance(example.stride(dim), int):
        return example.stride(dim)
    if not example.is_contiguous():
        return NotImplemented
    return math.prod(ops.maximum(n, 1) for n in sizes(x)[dim:][1:])


@translates(aten.sym_storage_offset, aten.sym_is_contiguous)
def layout(*args: Any, node: Any, out: TensorType | None) -> Any:
    if out is None:
        return node.meta["val"]
    # After a slice at a bound from data, export asserts that its offset is not negative.
    only_asserted = all(user.target is operator.ge and user.args[1] == 0 for user in node.users)
    return 0 if only_asserted else NotImplemented


@translates(aten._assert_scalar, aten._assert_async)
def assertion(condition: Any, message: str = "a tensor that must be true is zero") -> None:
    assert_that(condition, message)


@translates(aten.sym_constrain_range, aten.sym_constrain_range_for_size)
def constrain_range(x: Any, *, min: int | None, max: int | None) -> None:
    if min is not None:
        assert_that(x >= min, f"a size must be at least {min}")
    if max is not None:
        assert_that(x <= max, f"a size must be at most {max}")


@translates(aten._assert_tensor_metadata)
def checked_by_export(*args: Any, **kwargs: Any) -> None:
    return None
