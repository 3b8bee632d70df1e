"""Writes that autograd does not record: under ``no_grad``, or through ``detach`` and ``.data``.

They change a tensor's value but not its gradient. Functionalization would turn them into ordinary
operations, which do change the gradient, so they get markers first.
"""

from collections.abc import Collection
from operator import getitem

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.fx import GraphModule, Node

from jaxlinker.torch import upstream
from jaxlinker.torch.capture import graphs, marks
from jaxlinker.torch.capture.graphs import Edits, arg, call_with
from jaxlinker.torch.capture.modes import Func, is_differentiable, tensors_of

aten = torch.ops.aten


def _view_chain(node: Node) -> list[Node]:
    """Return a node, the one that it is a view of, and so on down to the base."""
    chain = [node]
    while True:
        maker = arg(node) if node.target is getitem else node
        schema = upstream.schema(maker.target)
        shares = schema and schema.returns and schema.returns[0].alias_info is not None
        if not (shares and node.args and isinstance(node.args[0], Node)):
            return chain
        node = node.args[0]
        chain.append(node)


def _written(module: GraphModule, node: Node) -> list[Node]:
    """Return the operands that a call or a region writes to."""
    if graphs.is_region(node):
        body, at = graphs.region_body(module, node)
        bases = {_view_chain(x)[-1] for inner in body.graph.nodes for x in _written(body, inner)}
        return [arg(node, i) for i, x in enumerate(graphs.placeholders(body), at + 1) if x in bases]
    if not upstream.mutates(node.target) or upstream.has_tag(node.target, torch.Tag.inplace_view):
        return []
    operands = upstream.written_arguments(node.target, node.args, node.kwargs)
    return [x for x in operands if isinstance(x, Node)]


def _reaching_results(graph: torch.fx.Graph) -> set[Node]:
    """Return the nodes through which a gradient of the results may pass."""
    found = {graph.output_node()}
    for node in reversed(graph.nodes):
        if node in found or upstream.mutates(node.target):
            found.add(node)
            if node.target is not torch.ops.aten.detach.default:
                for x in node.all_input_nodes:
                    if any(map(is_differentiable, tensors_of(x.meta.get("val")))):
                        found.add(x)
    return found


def _operands_that_need(node: Node, changed: Collection[Node], with_views: bool) -> list[Node]:
    """Return the operands of a call whose gradients read one of the `changed` tensors.

    Those may be operands of the call, or its result. With `with_views`, a saved view of a changed
    tensor counts too.
    """
    if node.target is marks.with_backward:
        results, primals, saved = arg(node, 0), arg(node, 1), arg(node, 2)
        return list(primals) if any(x in changed for x in (*results, *saved)) else []
    if upstream.schema(node.target) is None or str(node.target).startswith("jaxlinker."):
        return []
    operands = [x for x in node.all_input_nodes if is_differentiable(x.meta.get("val"))]
    return [x for x in operands if _needs(node, x, changed, with_views)]


def _needs(node: Node, operand: Node, changed: Collection[Node], with_views: bool) -> bool:
    """Run the call on fake tensors, with a gradient for `operand` only, and see what it saves."""
    values = {x: x.meta.get("val") for x in node.all_input_nodes}
    saved: list[torch.Tensor] = []
    with upstream.fake_mode_of(list(values.values())), torch.inference_mode(False):
        for x, value in values.items():
            if isinstance(value, torch.Tensor):
                values[x] = value.detach().clone().requires_grad_(x is operand).clone()
        try:
            with saved_tensors_hooks(saved.append, lambda x: x):
                values[node] = call_with(node.target, node, values)
        except RuntimeError:  # The operator has no such gradient.
            return False
    watched = tensors_of([value for x, value in values.items() if x in changed])
    if with_views:
        return any(x.untyped_storage() is y.untyped_storage() for x in saved for y in watched)
    return any(x is y for x in saved for y in watched)


def _stale_operands(module: GraphModule) -> list[tuple[Node, Node]]:
    """Return each call and operand whose gradient reads a tensor that ``.data`` changes later.

    Autograd does not notice that its saved tensor changed, so the eager gradient mixes old and new
    values. JAX cannot reproduce that, so those gradients are refused.
    """
    nodes = list(module.graph.nodes)
    # The position of each change, its tensor, and whether it writes to that tensor's memory.
    changes: list[tuple[int, Node, bool]] = []
    for at, node in enumerate(nodes):
        if node.target is marks.rewritten:  # An assignment, which leaves the memory alone.
            changes.append((at, arg(node, 1), False))
        for *views, base in map(_view_chain, _written(module, node)):
            sources = [_view_chain(x)[-1] for x in node.all_input_nodes[1:]]
            is_written_back = any(x.target is marks.rewritten for x in sources)
            if any(x.target is aten.detach.default for x in views) and not is_written_back:
                changes.append((at, base, True))
    if not changes:
        return []
    found: set[tuple[Node, Node]] = set()
    reaching = _reaching_results(module.graph)
    bases = {node: _view_chain(node)[-1] for node in nodes}
    for at, tensor, is_write in changes:
        changed = {x for x in nodes if bases[x] is tensor} if is_write else {tensor}
        for node in reaching.intersection(nodes[:at]):
            if (is_write and node in changed) or not changed.isdisjoint(node.all_input_nodes):
                found |= {(node, x) for x in _operands_that_need(node, changed, is_write)}
    return sorted(found, key=lambda pair: (nodes.index(pair[0]), pair[1].name))


def mark_unrecorded_writes(edits: Edits, module: GraphModule) -> None:
    """Add the markers to one graph of a program that is not yet functional."""
    nodes = list(module.graph.nodes)
    order = {node: i for i, node in enumerate(nodes)}

    def add(before: Node, target: Func, *args: Node) -> Node:
        """Insert a call with the metadata of the current `node`."""
        added = edits.insert(before, target, *args, meta=node.meta | {"val": args[0].meta["val"]})
        added.meta.pop("unbacked_bindings", None)
        order[added] = order.get(before, 0)
        return added

    def is_only_read_through(view: Node, base: Node) -> bool:
        """Whether nothing but the detached `view` reads the memory of `base` from then on."""
        chains = map(_view_chain, order)
        aliases = [chain[0] for chain in chains if chain[-1] is base and view not in chain]
        later = (order[user] > order[view] for x in aliases for user in x.users)
        return base.op == "call_function" and not any(later)

    for node, operand in _stale_operands(module):
        marked = add(node, marks.spoiled, operand)
        if operand in _written(module, node):
            add(node, aten.copy_.default, operand, marked)
        else:
            edits.changing(node).replace_input_with(operand, marked)

    for node in nodes:
        no_grad = graphs.is_no_grad_region(node)
        for operand in [x for x in _written(module, node) if is_differentiable(x.meta.get("val"))]:
            *views, base = _view_chain(operand)
            detached = next((x for x in views if x.target is aten.detach.default), None)
            if detached is not None and not no_grad and is_only_read_through(detached, base):
                # Then the view may as well be a copy, and autograd may record the write to that.
                edits.replace_uses(detached, add(detached.next, aten.clone.default, detached))
            elif (no_grad or detached is not None) and is_differentiable(base.meta.get("val")):
                after = node.next
                old = add(node, aten.clone.default, base)
                new = add(after, marks.rewritten, base, old)
                add(after, aten.copy_.default, add(after, aten.detach.default, base), new)
