"""Arithmetic on SymInts, SymFloats and SymBools, such as dynamic lengths, and assertions."""

import math
import operator
from collections.abc import Callable

import torch
from torch.fx import Node
from torch.fx.node import Target

from jaxlinker import ops
from jaxlinker.graph import TensorType
from jaxlinker.ops import Tensor
from jaxlinker.torch import upstream
from jaxlinker.torch.translate.effects import assert_that
from jaxlinker.torch.translate.fx import first_example
from jaxlinker.torch.translate.registry import Integer, Numeric, aten, translates
from jaxlinker.torch.translate.types import cast, size, sizes


def _round(x: Tensor, digits: int = 0) -> Tensor:
    return ops.round(x * 10.0**digits) / 10.0**digits


# The walker casts each result to the kind of number that PyTorch expects.
_ARITHMETIC: dict[Target, Callable[..., Numeric]] = {
    **{
        getattr(operator, name): getattr(operator, name)
        for name in "add sub mul truediv floordiv mod pow neg abs lshift rshift".split()
        + "and_ or_ xor eq ne lt le gt ge".split()
    },
    **{upstream.on_symbols(f"a{f}"): getattr(ops, f"arc{f}") for f in ("sin", "cos", "tan")},
    **{upstream.on_symbols(f): getattr(ops, f) for f in "sqrt sin cos tan sinh cosh tanh".split()},
    upstream.on_symbols("log2"): ops.log2,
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
    # The registry needs ``inspect.signature``, which some built-in functions lack.
    translates(_operator)(lambda *args, function=_function: function(*args))


@translates(aten.sym_stride.int)
def stride(x: Tensor, dim: int, *, node: Node) -> Integer:
    example = first_example(node)
    if isinstance(example.stride(dim), int):
        return example.stride(dim)
    if not example.is_contiguous():
        return NotImplemented
    return math.prod(ops.maximum(n, 1) for n in sizes(x)[dim:][1:])


@translates(aten.sym_storage_offset, aten.sym_is_contiguous)
def layout(*args: object, node: Node, out: TensorType | None) -> Integer:
    if out is None:
        return node.meta["val"]
    # After a slice with a data-dependent bound, export only asserts that the offset is >= 0.
    only_asserted = all(user.target is operator.ge and user.args[1] == 0 for user in node.users)
    return 0 if only_asserted else NotImplemented


@translates(aten._assert_scalar, aten._assert_async)
def assertion(condition: Numeric, message: str = "a tensor that must be true is zero") -> None:
    assert_that(condition, message)


@translates(aten.sym_constrain_range, aten.sym_constrain_range_for_size)
def constrain_range(x: Integer, *, min: int | None, max: int | None) -> None:
    if min is not None:
        assert_that(x >= min, f"a size must be at least {min}")
    if max is not None:
        assert_that(x <= max, f"a size must be at most {max}")


# Export has already checked these dtypes and devices.
translates(aten._assert_tensor_metadata)(lambda *args, **kwargs: None)
