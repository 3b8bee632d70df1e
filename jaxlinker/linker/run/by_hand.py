"""``jax_funcify(op)`` where the user calls it, and not the linker."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax

from jaxlinker.graph import Graph, Node, Port
from jaxlinker.linker.plan.dialect import NATIVE, Dialect
from jaxlinker.linker.plan.lower import Options, lower_node
from jaxlinker.linker.plan.program import Program
from jaxlinker.linker.run.checkable import checkable
from jaxlinker.linker.run.linked import LinkContext, LinkedGraph, link
from jaxlinker.linker.trace.settings import lenient
from jaxlinker.lowering.registry import by_hand, call_factory, jax_funcify, pack, unsupported
from jaxlinker.lowering.scope import is_linked
from jaxlinker.lowering.values import Value, is_traced


def lower_by_hand(
    dialect: Dialect, op: object, node: Node | None, keywords: dict[str, object]
) -> Callable[..., Value]:
    """Return the JAX function of `op`. Given its `node`, that is linked as a graph of one step."""
    options = Options(dialect)
    if node is not None and node.op is op and not keywords:
        return _of_node(node, options)

    def link_inner(inputs: Sequence[Port], outputs: Sequence[Port]) -> LinkedGraph:
        return link(Graph(inputs, outputs), options)

    count = getattr(op, "n_outputs", 1) if node is None else len(node.outputs)
    offered = {"output_storage": [[None] for _ in range(count)], "link": link_inner, **keywords}
    try:
        return call_factory(jax_funcify.dispatch(type(op)), op, node=node, **offered)
    except AttributeError as error:
        if node is None and error.obj is None:
            error.add_note(f"If the lowering of {op} reads its node: jax_funcify(op, node=node).")
        raise


def _of_node(node: Node, options: Options) -> Callable[..., Value]:
    dialect, n = options.dialect, len(node.inputs)
    context = LinkContext(options)
    if dialect.factory(node) is None:
        raise unsupported([node.op])
    step = lower_node(node, tuple(range(n)), n, options, context.findings, context.linked)
    context.findings.report(options)
    slots = n + len(step.outputs)
    linked = context.linked(Program(dialect, (*node.inputs,), {}, (step,), step.outputs, slots))

    def function(*inputs: Value) -> Value:
        if len(inputs) != n:
            raise TypeError(f"{dialect.name(node)} takes {n} inputs here, got {len(inputs)}")
        if is_linked():
            return pack(linked(*inputs))
        if is_traced(inputs):
            return pack(checkable(linked.trace, list(map(dialect.value, node.inputs, inputs))))
        with jax.enable_x64(True), lenient():  # As in any direct call.
            return pack(linked.run(list(map(dialect.value, node.inputs, inputs))))

    return replace(step.lowering, fn=function) if step.declared else function


by_hand.register(object, partial(lower_by_hand, NATIVE))
