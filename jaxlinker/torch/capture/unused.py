"""Keeping the errors of calls whose results are unused.

Eager mode raises for an index out of range even if nothing reads the result, but tracing drops
such a call.
"""

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from jaxlinker.torch.capture import marks
from jaxlinker.torch.capture.graphs import Edits

# Prefixes of the names of the calls that can raise, in an exported graph and in Dynamo's.
_MAY_RAISE = (
    "bernoulli", "binary_cross_entropy", "cross_entropy", "div", "embedding", "floor_divide",
    "floordiv", "fmod", "gather", "getitem", "index", "masked_scatter", "mod", "multinomial",
    "nll_loss", "one_hot", "put", "remainder", "scatter", "setitem", "take",
)  # fmt: skip


def _example(node: Node) -> object:
    return node.meta.get("val", node.meta.get("example_value"))


def _checked_result(node: Node) -> Node | None:
    """Return the tensor that a call makes or changes, if the call can raise for some values."""
    name = getattr(node.target, "__name__", str(node.target))
    if node.op not in ("call_function", "call_method") or not name.startswith(_MAY_RAISE):
        return None
    read = [x for x in map(_example, node.all_input_nodes) if isinstance(x, torch.Tensor)]
    if name.startswith(("getitem", "setitem")) and len(read) < 2:
        return None
    if name.startswith("div") and any(x.is_floating_point() for x in read):
        return None
    result = node.all_input_nodes[0] if name == "setitem" else node
    example = _example(result)
    is_sized = isinstance(example, torch.Tensor) and not has_free_unbacked_symbols(example)
    return result if is_sized else None


def _unused(graph: torch.fx.Graph) -> list[Node]:
    used = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in used:
            used.update(node.all_input_nodes)
    return [node for node in graph.nodes if node not in used]


def keep_unused_checks(edits: Edits) -> None:
    """Pass each such result to a marker with a side effect, which tracing keeps."""
    for module in edits.modules:
        for node in _unused(module.graph):
            if (result := _checked_result(node)) is not None:
                edits.insert(node.next, marks.made, result, meta=node.meta | {"val": None})
