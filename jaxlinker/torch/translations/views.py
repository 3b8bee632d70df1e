"""Operators that rearrange elements. In a functional graph a view is a value like any other."""

from typing import Any

import torch

from jaxlinker import ops
from jaxlinker.ops import Tensor
from jaxlinker.torch.registry import translates

aten = torch.ops.aten


@translates(aten.clone, aten.alias, aten._to_copy, aten.lift_fresh_copy)
def same(x: Tensor) -> Tensor:
    return x


@translates(aten.view.default)
def view(x: Tensor, shape: list[Any]) -> Tensor:
    return ops.reshape(x, shape)


@translates(aten.permute)
def permute(x: Tensor, dims: list[int]) -> Tensor:
    return ops.transpose(x, dims)


@translates(aten._assert_tensor_metadata)
def checked_by_export(*args: Any, **kwargs: Any) -> None:
    return None
