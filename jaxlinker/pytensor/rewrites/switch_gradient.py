"""Keeps ``jax.grad`` out of the branch that a switch does not take.

An untaken branch gets a cotangent of zero, and zero times its infinite or NaN derivative is NaN.
PyTensor rewrites its own gradients to avoid that. For JAX's, each value that enters the branch
passes a `Gate`, which applies ``where`` to the cotangent. The branch gets its own copy of the nodes
that it shares with the condition or with other branches, and XLA merges the copies' values.
"""

from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.compile import optdb
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.fg import Output
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as ps
from pytensor.tensor.basic import MakeVector
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import All, Sum
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.type import float_dtypes

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import Operand
from jaxlinker.pytensor.dispatch.exponentials import AlongAxes, Softmaxes
from jaxlinker.pytensor.dispatch.scalar import Pair
from jaxlinker.pytensor.rewrites.inner import is_loop_body
from jaxlinker.pytensor.rewrites.patterns import op_of, shuffled
from jaxlinker.pytensor.values import is_dense
from jaxlinker.pytensor.versions import ResolvesDtypes

# Ops whose first input is their result.
_CHECKS = (CheckAndRaise, SpecifyShape)
_LINEAR = (ps.Add, ps.Sub, ps.Neg, ps.Switch, ps.Cast, Sum, DimShuffle, *_CHECKS)
_COPYABLE = (Elemwise, DimShuffle, CAReduce, AlongAxes, *_CHECKS)
# Ops whose result is not finite if an input is not.
_KEEP_INFINITE = (ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.Cast, Sum, MakeVector, DimShuffle, *_CHECKS)
# Copies could double with each nested switch. Past this many, shared nodes are no longer copied.
_MAX_COPIES = 5000
_MAX_PATHS = 8
# For each axis of a variable, the axis of a condition that runs along it, or "x".
Axes = tuple[int | str, ...]
# The branches that a cotangent passes, each as a switch and a position among its inputs.
Path = frozenset[tuple[Apply, int]]


class Gate(ResolvesDtypes, ps.BinaryScalarOp):
    """Returns its first input, but passes a gradient only where ``bool(second) == taken``."""

    def __init__(self, taken: bool) -> None:
        self.taken = taken

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Gate) and self.taken == other.taken

    def __hash__(self) -> int:
        return hash((Gate, self.taken))

    def resolve_dtypes(self, dtypes: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return dtypes, dtypes[:1]

    def impl(self, x: Operand, condition: Operand) -> Operand:
        return x


@jax.custom_jvp
def _gate(x: jax.Array, is_open: jax.Array) -> jax.Array:
    return x


@_gate.defjvp
def _gate_jvp(primals: Pair, tangents: Pair) -> Pair:
    return primals[0], jnp.where(primals[1], tangents[0], 0)


@jax_funcify.register(Gate)
def lower_gate(op: Gate) -> Lowering:
    def gate(x: jax.Array, condition: jax.Array) -> jax.Array:
        return _gate(*jnp.broadcast_arrays(x, condition.astype(bool) == op.taken))

    return Lowering(gate)


def is_float(variable: Variable) -> bool:
    return is_dense(variable.type) and variable.type.dtype in float_dtypes


def is_infinite(variable: Variable) -> bool:
    return isinstance(variable, Constant) and bool(np.all(np.isinf(variable.data)))


def _is_switch(node: Apply) -> bool:
    return isinstance(node.op, Elemwise) and isinstance(node.op.scalar_op, ps.Switch)


def _support_switches(fgraph: FunctionGraph) -> set[Apply]:
    """Return the switches like ``switch(valid, logp, -inf)`` whose infinity reaches the outputs.

    They need no gate, since the gradient of an infinite output means nothing.
    """
    if is_loop_body(fgraph):
        return set()
    support, infinite = set(), set()
    for node in reversed(fgraph.toposort()):
        clients = (client for y in node.outputs for client, _ in fgraph.clients[y])
        if all(isinstance(client.op, Output) or client in infinite for client in clients):
            if _is_switch(node) and any(map(is_infinite, node.inputs[1:])):
                support.add(node)
            if node in support or isinstance(op_of(node.outputs[0]), _KEEP_INFINITE):
                infinite.add(node)
    return support


def validity_conditions(fgraph: FunctionGraph) -> set[Variable]:
    """Return the conditions that only feed assertions and `_support_switches`."""
    support = _support_switches(fgraph)
    found: set[Variable] = set()

    def only_validates(client: Apply, position: int) -> bool:
        if isinstance(client.op, CheckAndRaise):
            return position > 0
        return position == 0 if client in support else client.outputs[0] in found

    for node in reversed(fgraph.toposort()):
        y = node.outputs[0]
        logical = isinstance(op_of(y), ps.ScalarOp | All | MakeVector | DimShuffle)
        if logical and y.type.dtype == "bool":
            if all(client.outputs and only_validates(client, i) for client, i in fgraph.clients[y]):
                found.add(y)
    return found


def _differentiated(node: Apply) -> list[int]:
    """Return the positions of the inputs that get a cotangent from a node."""
    op = op_of(node.outputs[0])
    positions = [0] if isinstance(op, (Gate, *_CHECKS)) else range(len(node.inputs))
    if _is_switch(node):
        positions = positions[1:]
    inputs = node.inputs
    return [i for i in positions if is_float(inputs[i]) and not isinstance(inputs[i], Constant)]


def reached(fgraph: FunctionGraph, hiding: Sequence[Apply]) -> set[Variable]:
    """Return the variables that get a cotangent by a path through none of the `hiding` switches."""
    stops = set(hiding)
    found = set(fgraph.outputs)
    for node in reversed(fgraph.toposort()):
        if node not in stops and any(y in found and is_float(y) for y in node.outputs):
            found.update(node.inputs[i] for i in _differentiated(node))
    return found


def hiding_switches(fgraph: FunctionGraph) -> list[Apply]:
    """Return, in topological order, the switches whose untaken branch needs a gate."""
    support = _support_switches(fgraph)
    switches = (node for node in fgraph.toposort() if _is_switch(node) and node not in support)
    return [node for node in switches if is_float(node.outputs[0])]


def is_passed(variable: Variable) -> bool:
    """Whether the node that makes `variable` can be copied, with gates at its inputs."""
    return variable.owner is not None and isinstance(variable.owner.op, _COPYABLE)


def _cotangent_paths(fgraph: FunctionGraph, hiding: list[Apply]) -> dict[Variable, list[Path]]:
    """Return for each variable the shortest paths by which it gets cotangents."""
    stops = set(hiding)
    found: dict[Variable, list[Path]] = {y: [frozenset()] for y in fgraph.outputs}
    for node in reversed(fgraph.toposort()):
        paths = [path for y in node.outputs if is_float(y) for path in found.get(y, ())]
        for i in _differentiated(node):
            known = found.setdefault(node.inputs[i], [])
            for path in paths:
                _add_path(known, path | {(node, i)} if node in stops else path)
    return found


def _add_path(known: list[Path], path: Path) -> None:
    if any(other <= path for other in known):
        return
    for switch, position in path:
        rest = path - {(switch, position)}
        if rest | {(switch, 3 - position)} in known:  # One of the two branches is always taken.
            return _add_path(known, rest)
    known[:] = [other for other in known if not path <= other][: _MAX_PATHS - 1] + [path]


def _is_hidden(paths: dict[Variable, list[Path]], switch: Apply, x: Variable) -> bool:
    """Whether x may get no cotangent where a switch gets one. Only then does a gate help."""
    above, own = paths.get(switch.outputs[0], ()), paths.get(x, ())
    return not all(any(way <= path for way in own) for path in above)


def _axes_of_inputs(variable: Variable, axes: Axes) -> Axes | None:
    """Follow a condition's axes back through a node, or return None if it mixes elements."""
    node = variable.owner
    if node is None or any(a != "x" and b for a, b in zip(axes, variable.type.broadcastable)):
        return None
    if isinstance(node.op, (Elemwise, *_CHECKS)):
        return axes
    if not isinstance(node.op, _COPYABLE):
        return None
    if isinstance(node.op, Softmaxes):
        return axes if all(axes[i] == "x" for i in node.op.axis) else None
    rank = node.inputs[0].type.ndim
    if isinstance(node.op, DimShuffle):
        moved = dict(zip(node.op.new_order, axes))
    elif isinstance(node.op, CAReduce | AlongAxes) and variable.index == 0:
        kept = [i for i in range(rank) if node.op.axis is not None and i not in node.op.axis]
        moved = dict(zip(kept, axes))
    else:
        return None
    return tuple(moved.get(i, "x") for i in range(rank))


def _exclusive(
    fgraph: FunctionGraph, switch: Apply, position: int, unreached: set[Variable]
) -> set[Variable]:
    """Return the variables that get cotangents from this branch alone. `unreached` get none."""
    found: set[Variable] = set()

    def leaves_branch(client: Apply, i: int) -> bool:
        if isinstance(client.op, Output):
            return True
        outside = any(y not in found and y not in unreached for y in client.outputs)
        return outside and (client, i) != (switch, position) and i in _differentiated(client)

    stack = [switch.inputs[position]]
    while stack:
        variable = stack.pop()
        node = variable.owner
        if variable not in found and is_passed(variable):
            if not any(leaves_branch(*use) for use in fgraph.clients[variable]):
                found.add(variable)
                stack.extend(node.inputs[i] for i in _differentiated(node))
    return found


def _gated(
    switch: Apply, position: int, may_copy: Callable[[Variable], bool]
) -> tuple[Variable, list[Variable]]:
    """Return a copy of one branch with gates at its inputs, and the variables that it copies."""
    condition = switch.inputs[0]
    gate = Elemwise(Gate(position == 1))  # type: ignore[abstract]
    axes = tuple("x" if flag else i for i, flag in enumerate(condition.type.broadcastable))
    root = switch.inputs[position], axes
    built: dict[tuple[Variable, Axes], Variable] = {}
    copied, stack = [], [root]
    while stack:
        variable, axes = top = stack.pop()
        if top in built:
            continue
        inner = _axes_of_inputs(variable, axes) if may_copy(variable) else None
        if inner is None:
            built[top] = copy_stack_trace(variable, gate(variable, shuffled(condition, axes)))
            continue
        node = variable.owner
        parts = {i: (node.inputs[i], inner) for i in _differentiated(node)}
        if missing := [part for part in parts.values() if part not in built]:
            stack += [top, *missing]
            continue
        inputs = [built[parts[i]] if i in parts else x for i, x in enumerate(node.inputs)]
        copy = node.op(*inputs, return_list=True)[variable.index]
        built[top] = copy_stack_trace(variable, copy)
        copied.append(variable)
    if all(isinstance(op_of(x), (*_LINEAR, Gate)) for x in copied):
        return root[0], []
    return built[root], copied


@graph_rewriter
def gate_switch_branches(fgraph: FunctionGraph) -> None:
    hiding = hiding_switches(fgraph)
    paths = _cotangent_paths(fgraph, hiding)
    unreached = fgraph.variables - reached(fgraph, [])
    copies = 0
    for switch in hiding:
        is_hidden = partial(_is_hidden, paths, switch)
        for position in _differentiated(switch) if switch.outputs[0] not in unreached else ():
            own = _exclusive(fgraph, switch, position, unreached)
            may_copy = is_hidden if copies < _MAX_COPIES else own.__contains__
            branch, copied = _gated(switch, position, may_copy)
            fgraph.change_node_input(switch, position, branch, "gate", check=False)
            unreached.update(own.intersection(copied))
            copies += len(copied)


optdb.register("jaxlinker_gate_switch_branches", gate_switch_branches, "jaxlinker", position=99.95)
