"""Giving one value to all who ask on which side of a kink a number lies.

XLA computes cheap arithmetic again in each kernel that reads it, and joins a multiplication with
an addition in some kernels but not in others. A difference that is zero in exact arithmetic, as
on the diagonal of a matrix of squared distances, then has one sign here and another there. The
terms of the gradient of ``clip(difference, 0, inf)`` see different masks, and no longer cancel.

Only terms that lead back to the same numbers can cancel. Elsewhere a tie is an accident, at which
any mixture of the two slopes will do, so ordinary residuals stay fused with their readers.
"""

from typing import Any

import numpy as np
from pytensor.compile import optdb
from pytensor.graph import Apply, Constant, FunctionGraph
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.scalar import basic as ps
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor
from pytensor.tensor.type import TensorType

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.numerics.cpu.fusion import pinned
from jaxlinker.pytensor.rewrites.inner import is_loop_body
from jaxlinker.pytensor.rewrites.patterns import CHEAP, op_of
from jaxlinker.pytensor.rewrites.switch_gradient import Gate, is_float, is_infinite, only_rejects
from jaxlinker.pytensor.versions import ResolvesDtypes

_COMPARES = (ps.LogicalComparison, ps.Maximum, ps.Minimum, ps.Clip)
_BREAKS = (
    *_COMPARES,
    ps.Abs,
    ps.Sign,
    ps.Floor,
    ps.Ceil,
    ps.Trunc,
    ps.RoundHalfToEven,
    ps.RoundHalfAwayFromZero,
    ps.IntDiv,
    ps.Mod,
)
_REPEATED = (*CHEAP, *_BREAKS, ps.Pow, ps.Identity, Gate)


class Pin(ResolvesDtypes, ps.UnaryScalarOp):
    """Its input, computed once and stored."""

    def resolve_dtypes(self, dtypes: Any) -> Any:
        return dtypes, dtypes

    def impl(self, x: Any) -> Any:
        return x


@jax_funcify.register(Pin)
def lower_pin(op: Pin) -> Lowering:
    return Lowering(pinned)


def _part(node: Apply) -> range | None:
    """Return the positions that a node takes from a vector, if they are known."""
    if not isinstance(node.op, Subtensor) or len(shape := node.inputs[0].type.shape) != 1:
        return None
    if len(node.op.idx_list) != 1 or not all(isinstance(x, Constant) for x in node.inputs[1:]):
        return None
    (index,) = indices_from_subtensor([int(x.data) for x in node.inputs[1:]], node.op.idx_list)
    positions = range(np.iinfo("int32").max if shape[0] is None else shape[0])
    try:
        return positions[index if isinstance(index, slice) else slice(index, index + 1 or None)]
    except ValueError:  # A step of zero, which is the linker's to report.
        return None


def _sources(fgraph: FunctionGraph, order: list[Any]) -> dict[Any, int]:
    """Return a set of bits for each variable. Two share a bit if they read the same numbers."""
    found: dict[Any, int] = {}
    used = 0
    for x in filter(is_float, fgraph.inputs):
        # Samplers pass all parameters in one vector, whose parts are as good as separate inputs.
        parts = {node: part for node, _ in fgraph.clients[x] if (part := _part(node))}
        spans = {node: sorted((part[0], part[-1])) for node, part in parts.items()}
        starts = sorted({first for first, _ in spans.values()})
        for node, (first, last) in spans.items():
            bits = sum(1 << i for i, start in enumerate(starts) if first <= start <= last)
            found[node.outputs[0]] = bits << used
        count = max(len(starts), 1)
        found[x], used = ((1 << count) - 1) << used, used + count
    if is_loop_body(fgraph):  # Its inputs may all come from one number.
        found = dict.fromkeys(found, 1)
    for node in order:
        bits = 0
        for x in node.inputs:
            bits |= found.get(x, 0)
        for y in filter(is_float, node.outputs):
            found.setdefault(y, bits)
    return found


def _overlap(variables: list[Any], sources: dict[Any, int]) -> bool:
    seen = 0
    for bits in (sources.get(x, 0) for x in variables):
        if seen & bits:
            return True
        seen |= bits
    return False


def _tests_for_infinity(node: Apply) -> bool:
    return len(node.inputs) == 2 and any(map(is_infinite, node.inputs))


def _unsteady_operands(fgraph: FunctionGraph) -> list[Any]:
    """Return what a kink reads, where rounding may decide the side for many arguments."""
    order = fgraph.toposort()
    sources, rejecting = _sources(fgraph, order), only_rejects(fgraph)
    cancelling: set[Any] = set()
    found = []
    for node in order:
        result, op = node.outputs[0], op_of(node.outputs[0])
        operands = [x for x in node.inputs if x in sources and sources[x]]
        meet = isinstance(op, (ps.Add, ps.Sub, Dot, *_COMPARES)) and _overlap(operands, sources)
        if isinstance(op, CAReduce) and isinstance(op.scalar_op, _COMPARES):
            found += operands  # The gradient looks for the element that equals the result.
        elif isinstance(op, _BREAKS) or (isinstance(op, ps.Cast) and not is_float(result)):
            if result not in rejecting and not _tests_for_infinity(node):
                found += [x for x in operands if meet or x in cancelling]
        # XLA stores the result of a costly function of its own accord.
        stored = isinstance(op, ps.ScalarOp) and not isinstance(op, _REPEATED)
        if meet or not (stored or cancelling.isdisjoint(operands)):
            cancelling.update(node.outputs)
    return list(dict.fromkeys(found))


@graph_rewriter
def pin_kinks(fgraph: FunctionGraph) -> None:
    for x in _unsteady_operands(fgraph):
        if isinstance(x.type, TensorType) and x.owner and not isinstance(op_of(x), Pin):
            pinned = copy_stack_trace(x, Elemwise(Pin())(x))
            for client, position in list(fgraph.clients[x]):
                fgraph.change_node_input(client, position, pinned, "pin", check=False)


# Before the gates of `switch_gradient`, which copy what a branch shares with its condition.
optdb.register("jaxlinker_pin_kinks", pin_kinks, "jaxlinker", position=99.94)
