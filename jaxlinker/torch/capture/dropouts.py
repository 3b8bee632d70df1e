"""Dropouts that drop nothing, because ``p`` is 0 or the module is in evaluation mode.

In eager mode such a dropout returns its input itself, so a later write to either shows in both.
PyTorch's tracing makes a copy instead. Other operators that may return their input trace correctly.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from jaxlinker.torch.capture.graphs import Edits
from jaxlinker.torch.capture.modes import Func

# The key in ``node.meta`` that flags the replacement of such a dropout.
WAS_DROPOUT = "jaxlinker_was_dropout"
_DROPOUTS = (
    torch.nn.functional.dropout,
    torch.dropout,
    torch.ops.aten.dropout,
    torch.ops.aten.dropout.default,
)


def _returned_input(node: Node) -> Node | None:
    """Return the input of a dropout that drops nothing, and None for any other node."""
    if node.target not in _DROPOUTS:
        return None
    given: dict[str, Any] = dict(zip(("input", "p", "train"), node.args)) | node.kwargs
    trains = given.get("train", given.get("training", True))
    p = given.get("p", 0.5)
    is_valid = isinstance(p, Node) or 0 <= p <= 1
    return given["input"] if is_valid and (not trains or p == 0) else None


def _graphs(module: GraphModule, may_alias: bool = True) -> Iterator[tuple[GraphModule, bool]]:
    """Yield each graph, and whether it may return a view: a branch or a loop's body may not."""
    yield module, may_alias
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(inner := getattr(module, node.target, None), GraphModule):
            is_region = all(str(user.target).startswith(("wrap", "tag_")) for user in node.users)
            yield from _graphs(inner, may_alias and is_region)


def replace_inactive_dropouts(edits: Edits, identity: Func) -> None:
    """Replace each dropout that drops nothing by a call of `identity`."""
    for module, may_alias in _graphs(edits.modules[0]):
        for node in module.graph.nodes:
            is_returned = any(user.op == "output" for user in node.users)
            if (x := _returned_input(node)) is not None and (may_alias or not is_returned):
                edits.changing(node).target = identity
                node.args, node.kwargs = (x,), {}
                node.meta[WAS_DROPOUT] = True
                edits.callback(node.meta.pop, WAS_DROPOUT, None)
