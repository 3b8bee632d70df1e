"""Makes all clients of a value agree on which side of a kink, such as that of `abs`, it lies.

XLA recomputes cheap arithmetic in each kernel that reads it, and uses a fused multiply-add in some
kernels but not in others. A difference that is zero in exact arithmetic, as on the diagonal of a
matrix of squared distances, then has one sign here and another there. The terms of the gradient of
``clip(difference, 0, inf)`` see different masks, and no longer cancel. `Pin` prevents that.

Only terms computed from the same inputs can cancel. Elsewhere a tie is an accident, at which any
mixture of the two slopes will do, so ordinary residuals are not pinned and stay fused.
"""

from typing import Any

import numpy as np
from pytensor.compile import optdb
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import copy_stack_trace, graph_rewriter
from pytensor.scalar import basic as ps
from pytensor.tensor.elemwise import CAReduce, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.subtensor import Subtensor, indices_from_subtensor
from pytensor.tensor.type import TensorType

from jaxlinker.lowering.registry import Lowering, jax_funcify
from jaxlinker.lowering.values import Operand
from jaxlinker.numerics.cpu.fusion import pinned
from jaxlinker.pytensor.rewrites.inner import is_loop_body
from jaxlinker.pytensor.rewrites.patterns import CHEAP, op_of
from jaxlinker.pytensor.rewrites.switch_gradient import (
    Gate,
    is_float,
    is_infinite,
    validity_conditions,
)
from jaxlinker.pytensor.versions import ResolvesDtypes

_COMPARES = (ps.LogicalComparison, ps.Maximum, ps.Minimum, ps.Clip)
_NOT_SMOOTH = (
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
_MAY_CANCEL = (ps.Add, ps.Sub, Dot, *_COMPARES)
_RECOMPUTED = (*CHEAP, *_NOT_SMOOTH, ps.Pow, ps.Identity, Gate)


class Pin(ResolvesDtypes, ps.UnaryScalarOp):
    """The identity, but XLA must compute its input once and store it."""

    def resolve_dtypes(self, dtypes: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        return dtypes, dtypes

    def impl(self, x: Operand) -> Operand:
        return x


@jax_funcify.register(Pin)
def lower_pin(op: Pin) -> Lowering:
    return Lowering(pinned)


def _positions_taken(node: Apply) -> range | None:
    """Return the positions that a Subtensor takes from a vector, if they are constant."""
    if not isinstance(node.op, Subtensor) or len(shape := node.inputs[0].type.shape) != 1:
        return None
    bounds: list[Any] = [int(x.data) for x in node.inputs[1:] if isinstance(x, Constant)]
    if len(node.op.idx_list) != 1 or len(bounds) != len(node.inputs[1:]):
        return None
    index: Any = indices_from_subtensor(bounds, node.op.idx_list)[0]
    positions = range(np.iinfo("int32").max if shape[0] is None else shape[0])
    try:
        return positions[index if isinstance(index, slice) else slice(index, index + 1 or None)]
    except ValueError:  # A step of zero, which the linker will report.
        return None


def _sources(fgraph: FunctionGraph, order: list[Apply]) -> dict[Variable, int]:
    """Return a bit mask for each variable. Two share a bit if they depend on the same input."""
    found: dict[Variable, int] = {}
    used = 0
    for x in filter(is_float, fgraph.inputs):
        # Samplers pass all parameters in one vector, whose slices count as separate inputs.
        parts = {node: part for node, _ in fgraph.clients[x] if (part := _positions_taken(node))}
        spans = {node: sorted((part[0], part[-1])) for node, part in parts.items()}
        starts = sorted({first for first, _ in spans.values()})
        for node, (first, last) in spans.items():
            bits = sum(1 << i for i, start in enumerate(starts) if first <= start <= last)
            found[node.outputs[0]] = bits << used
        count = max(len(starts), 1)
        found[x] = ((1 << count) - 1) << used
        used += count
    if is_loop_body(fgraph):  # Its inputs may all come from one number.
        found = dict.fromkeys(found, 1)
    for node in order:
        bits = 0
        for x in node.inputs:
            bits |= found.get(x, 0)
        for y in filter(is_float, node.outputs):
            found.setdefault(y, bits)
    return found


def _overlap(variables: list[Variable], sources: dict[Variable, int]) -> bool:
    seen = 0
    for bits in (sources.get(x, 0) for x in variables):
        if seen & bits:
            return True
        seen |= bits
    return False


def _tests_for_infinity(node: Apply) -> bool:
    return len(node.inputs) == 2 and any(map(is_infinite, node.inputs))


def _operands_to_pin(fgraph: FunctionGraph) -> list[Variable]:
    """Return the operands of kinks whose terms may cancel, so that rounding picks the side."""
    order = fgraph.toposort()
    sources = _sources(fgraph, order)
    validating = validity_conditions(fgraph)
    cancelling: set[Variable] = set()
    found = []
    for node in order:
        result = node.outputs[0]
        op = op_of(result)
        operands = [x for x in node.inputs if x in sources and sources[x]]
        may_cancel = isinstance(op, _MAY_CANCEL) and _overlap(operands, sources)
        if isinstance(op, CAReduce) and isinstance(op.scalar_op, _COMPARES):
            found += operands  # The gradient looks for the element that equals the result.
        elif isinstance(op, _NOT_SMOOTH) or (isinstance(op, ps.Cast) and not is_float(result)):
            if result not in validating and not _tests_for_infinity(node):
                found += [x for x in operands if may_cancel or x in cancelling]
        # XLA already stores the result of a costly function.
        stored = isinstance(op, ps.ScalarOp) and not isinstance(op, _RECOMPUTED)
        if may_cancel or not (stored or cancelling.isdisjoint(operands)):
            cancelling.update(node.outputs)
    return list(dict.fromkeys(found))


@graph_rewriter
def pin_kinks(fgraph: FunctionGraph) -> None:
    for x in _operands_to_pin(fgraph):
        if isinstance(x.type, TensorType) and x.owner and not isinstance(op_of(x), Pin):
            pinned = copy_stack_trace(x, Elemwise(Pin())(x))  # type: ignore[abstract]
            for client, position in list(fgraph.clients[x]):
                fgraph.change_node_input(client, position, pinned, "pin", check=False)


# Before the gates of `switch_gradient`, which copy what a branch shares with its condition.
optdb.register("jaxlinker_pin_kinks", pin_kinks, "jaxlinker", position=99.94)
