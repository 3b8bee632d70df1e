"""PyTorch's own decompositions, for the operators that have no translation."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table  # The public table has only the core ones.
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from jaxlinker.torch.registry import TRANSLATIONS


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Return the table that takes a program to the core operators and the translated ones."""
    table = torch.export.default_decompositions().materialize()
    return {operator: rule for operator, rule in table.items() if operator not in TRANSLATIONS}


def expand(node: torch.fx.Node) -> tuple[torch.fx.GraphModule, list[torch.fx.Node]] | None:
    """Return the decomposition of one call and the nodes that it reads, if PyTorch has one."""
    operator = node.target
    rule = decomposition_table.get(operator) or getattr(operator, "decompose", None)
    if rule is None:
        return None
    read = node.all_input_nodes
    examples = [source.meta["val"] for source in read]
    declined = False

    def call(*values: Any) -> Any:
        nonlocal declined
        given = dict(zip(read, values))
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), given.__getitem__)
        result = rule(*args, **kwargs)
        declined = result is NotImplemented
        return [] if declined else pytree.tree_leaves(result)

    mode = detect_fake_mode([examples, node.meta.get("val")])
    with mode, torch.no_grad():
        module = make_fx(call)(*examples)
        if any(_mutates(inner.target) for inner in module.graph.nodes):
            module = make_fx(torch.func.functionalize(module))(*examples)
    return None if declined else (module, read)


def _mutates(operator: Any) -> bool:
    return hasattr(operator, "_schema") and operator._schema.is_mutable
