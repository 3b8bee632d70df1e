"""Reading the nodes of an FX graph."""

from collections.abc import Mapping
from operator import attrgetter
from typing import cast

import torch
from torch.fx import Node
from torch.fx.node import Target

from jaxlinker.ops import Tensor

# What each earlier node was translated to. A translation may ask for it by the keyword `values`.
Values = Mapping[Node, Tensor]


def first_argument(node: Node) -> Node:
    """Return the first argument of a call that takes a tensor there."""
    return cast(Node, node.args[0])


def first_example(node: Node) -> torch.Tensor:
    """Return the fake tensor that export recorded for a call's first argument."""
    return first_argument(node).meta["val"]


def namespace_of(node: Node) -> str:
    """Return "aten" for a call of an ATen operator, and "" for a node that calls no operator."""
    return getattr(node.target, "namespace", "")


def has_tag(operator: Target, tag: torch.Tag) -> bool:
    return tag in getattr(operator, "tags", ())


def operator_of(node: Node) -> Target:
    """Return the operator that a node calls. Export wraps those that mutate or have effects."""
    if str(node.target).startswith(("auto_functionalized", "with_effects")):
        return cast(Target, next(x for x in node.args if not isinstance(x, Node)))
    return node.target


def allows_tf32(node: Node, settings: str = "cuda.matmul") -> bool:
    """Whether a call would use TensorFloat-32, by the `settings` under ``torch.backends``."""
    example = first_example(node)
    is_eligible = example.is_cuda and example.dtype == torch.float32
    return is_eligible and attrgetter(settings)(torch.backends).fp32_precision == "tf32"
