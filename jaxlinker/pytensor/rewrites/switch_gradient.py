"""Keeping ``jax.grad`` out of the branch that a switch does not take.

An untaken branch gets a cotangent of zero, and zero times its infinite or NaN derivative is NaN.
PyTensor rewrites its own gradients to avoid that. For JAX's, each value that enters the branch
passes a gate, which selects the cotangent instead of multiplying it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.compile import optdb
from pytensor.graph import Constant
from pytensor.graph.fg import Output
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as ps
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Sum
from pytensor.tensor.type import float_dtypes

from jaxlinker.dispatch.registry import Lowering, jax_funcify
from jaxlinker.dispatch.scope import current_scope

_LINEAR = (ps.Add, ps.Sub, ps.Neg, ps.Switch, ps.Cast)


class Gate(ps.BinaryScalarOp):
    """Its first input, whose gradient flows only where the truth of the second is `taken`."""

    def __init__(self, taken: bool) -> None:
        self.taken = taken

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gate) and self.taken == other.taken

    def __hash__(self) -> int:
        return hash((Gate, self.taken))

    def resolve_dtypes(self, dtypes: Any) -> Any:
        return dtypes, dtypes[:1]

    def impl(self, x: Any, condition: Any) -> Any:
        return x


@jax.custom_jvp
def _gate(x: jax.Array, is_open: jax.Array) -> jax.Array:
    return x


@_gate.defjvp
def _gate_jvp(primals: Any, tangents: Any) -> Any:
    return primals[0], jnp.where(primals[1], tangents[0], 0)


@jax_funcify.register(Gate)
def lower_gate(op: Gate) -> Lowering:
    def gate(x: jax.Array, condition: jax.Array) -> jax.Array:
        if current_scope().table is not None:  # A direct call, which nobody differentiates.
            return x
        return _gate(*jnp.broadcast_arrays(x, condition.astype(bool) == op.taken))

    return Lowering(gate)


def _is(node: Any, scalar_ops: Any) -> bool:
    return isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, scalar_ops)


def _is_minus_infinity(variable: Any) -> bool:
    return isinstance(variable, Constant) and bool(np.all(variable.data == -np.inf))


def _only_summed(fgraph: Any, variable: Any) -> bool:
    """Whether a value reaches the outputs only as a term, so that minus infinity ruins them."""
    stack, seen = [variable], set()
    while stack:
        for client, _ in fgraph.clients[stack.pop()]:
            passes = isinstance(client.op, Sum | MakeVector | DimShuffle | CheckAndRaise | Output)
            if not (passes or _is(client, ps.Add | ps.Switch)):
                return False
            if client not in seen:
                seen.add(client)
                stack.extend(client.outputs)
    return True


def _branch(fgraph: Any, switch: Any, position: int) -> list[Any]:
    """Return the elementwise nodes that only one branch of a switch reads, readers first."""
    varying = [not flag for flag in switch.inputs[0].type.broadcastable]
    nodes: dict[Any, None] = {}
    stack = [switch.inputs[position]]
    while stack:
        variable = stack.pop()
        node = variable.owner
        if node is None or node in nodes or not _is(node, ps.ScalarOp) or len(node.outputs) > 1:
            continue
        narrower = any(a and b for a, b in zip(varying, variable.type.broadcastable))
        uses = fgraph.clients[variable]
        if not narrower and all(use == (switch, position) or use[0] in nodes for use in uses):
            nodes[node] = None
            stack.extend(node.inputs)
    return list(nodes)


@graph_rewriter
def gate_switch_branches(fgraph: Any) -> None:
    for switch in fgraph.toposort():
        if not _is(switch, ps.Switch) or switch.outputs[0].type.dtype not in float_dtypes:
            continue
        for position, other in ((1, 2), (2, 1)):
            if _is_minus_infinity(switch.inputs[other]) and _only_summed(fgraph, switch.outputs[0]):
                continue
            nodes = _branch(fgraph, switch, position)
            if all(_is(node, (*_LINEAR, Gate)) for node in nodes):
                continue
            gate, inside, gated = Elemwise(Gate(position == 1)), set(nodes), {}
            for node in nodes:
                for i, x in enumerate(node.inputs):
                    fixed = isinstance(x, Constant) or x.type.dtype not in float_dtypes
                    if not fixed and x.owner not in inside:
                        if x not in gated:
                            gated[x] = copy_stack_trace(x, gate(x, switch.inputs[0]))
                        fgraph.change_node_input(node, i, gated[x], "gate", check=False)


optdb.register("jaxlinker_gate_switch_branches", gate_switch_branches, "jaxlinker", position=99.95)
