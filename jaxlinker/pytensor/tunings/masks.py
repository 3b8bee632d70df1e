"""Skips costly functions on rows where constant data show that their result is not used."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply, Constant, FunctionGraph, Variable
from pytensor.graph.rewriting.basic import copy_stack_trace
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as ps
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum

from jaxlinker.pytensor.rewrites.patterns import (
    constant,
    is_costly,
    is_elementwise,
    is_long,
    is_scalar,
    op_of,
    replace,
)
from jaxlinker.pytensor.rewrites.switch_gradient import (
    hiding_switches,
    is_float,
    is_passed,
    reached,
)

# Gathering and scattering an element costs as much as several logarithms.
_MAX_NONZERO_SHARE = 1 / 8
_MAX_BRANCH_NODES = 64


def _operands(variable: Variable, scalar_op: type) -> tuple[TensorVariable, np.ndarray] | None:
    """Match a binary Op of a variable and a constant, in either order, and return the two."""
    if is_elementwise(variable) and isinstance(op_of(variable), scalar_op):
        if len(variable.owner.inputs) == 2:
            x, data = sorted(variable.owner.inputs, key=lambda x: isinstance(x, Constant))
            if isinstance(data, Constant) and not isinstance(x, Constant):
                return x, data.data
    return None


def _counts_times_log(switch: Apply) -> tuple[TensorVariable, np.ndarray] | None:
    """Match PyMC's ``switch(eq(log(x), -inf) & (k == 0), 0, k * log(x))``. Return x and k."""
    condition, limit, product = switch.inputs
    guard = _operands(condition, ps.AND)
    factors = _operands(product, ps.Mul)
    if not (guard and factors and isinstance(limit, Constant)):
        return None
    log, counts = factors
    vanishing = _operands(guard[0], ps.EQ)
    if not (vanishing and vanishing[0] is log and isinstance(op_of(log), ps.Log)):
        return None
    (x,) = log.owner.inputs
    zero = counts == 0
    fits = x.type == switch.outputs[0].type and x.type.shape == counts.shape
    guarded = (vanishing[1] == -np.inf).all() and (guard[1] == zero).all()
    return (x, counts) if fits and guarded and not ((limit.data != 0) & zero).any() else None


def _is_masked(fgraph: FunctionGraph, terms: Variable, x: Variable) -> bool:
    """Whether `terms` are used only through switches, not counting those that test x."""
    masks = [s for s in hiding_switches(fgraph) if x not in ancestors(s.inputs[:1], [x])]
    return terms not in reached(fgraph, masks)


# Both tunings run after `layouts`, and before `switch_gradient` adds the `Gate` Ops that keep NaN
# in untaken branches out of the gradient. It cannot move a gate through a gather or a scatter, so
# neither tuning may add one where a gate will be needed.
def skip_logarithms_of_zero_counts(fgraph: FunctionGraph) -> None:
    """Where nearly all counts in ``counts * log(x)`` are zero, take only the other logarithms."""
    for node in fgraph.toposort():
        old = node.outputs[0]
        if not (isinstance(op_of(old), ps.Switch) and is_elementwise(old) and is_long(old)):
            continue
        if found := _counts_times_log(node):
            x, counts = found
            few = np.count_nonzero(counts) <= _MAX_NONZERO_SHARE * counts.size
            if few and not _is_masked(fgraph, old, x):
                where = tuple(map(constant, np.nonzero(counts)))
                number = x.type.numpy_dtype.type
                zeros = pt.switch((x >= 0) & (x < np.inf), number(0), number(np.nan))
                terms = constant(counts[counts != 0]).astype(x.dtype) * pt.log(x[where])
                replace(fgraph, old, zeros[where].set(terms))


def _by_rows(node: Apply) -> list[Variable]:
    """Return the inputs that a node reads row by row: all but the conditions of a check."""
    return node.inputs[:1] if isinstance(node.op, CheckAndRaise) else node.inputs


def _branch(switch: Apply, order: dict[Apply, int], unmasked: set[Variable]) -> list[Apply]:
    """Return, in order, the elementwise nodes that feed a switch and make nothing `unmasked`."""
    shape = switch.outputs[0].type.shape
    nodes = {switch}
    pending = list(switch.inputs)
    while pending and len(nodes) < _MAX_BRANCH_NODES:
        x = pending.pop()
        movable = is_elementwise(x) or isinstance(op_of(x), CheckAndRaise)
        if movable and x.type.shape == shape and x.owner not in nodes and x not in unmasked:
            nodes.add(x.owner)
            pending.extend(_by_rows(x.owner))
    return sorted(nodes - {switch}, key=order.__getitem__)


def _needs_a_gate(x: Variable, unmasked: set[Variable]) -> bool:
    """Whether computing x on all rows could take NaN from an unused row into the gradient."""
    while isinstance(op_of(x), DimShuffle):
        x = x.owner.inputs[0]
    return is_float(x) and not is_scalar(x) and is_passed(x) and x not in unmasked


def _on_rows(variable: Variable, nodes: list[Apply], rows: np.ndarray) -> TensorVariable:
    """Rebuild ``variable[rows]``, with `nodes` computing only those rows."""
    found: dict[Variable, Variable] = {}

    def part(x: Variable) -> Variable:
        if x not in found and not is_scalar(x):
            if isinstance(x, Constant):
                found[x] = constant(x.data[rows])
            else:
                found[x] = pt.as_tensor(x)[constant(rows)]
        return found.get(x, x)

    for node in nodes:
        (old,) = node.outputs
        inputs = list(map(part, _by_rows(node)))
        found[old] = copy_stack_trace(old, node.op(*inputs, *node.inputs[len(inputs) :]))
    result = pt.as_tensor(part(variable))
    return pt.broadcast_to(result, rows.shape) if is_scalar(variable) else result


def sum_branches_apart(fgraph: FunctionGraph) -> None:
    """Where data choose a branch for each row, as in censoring, run each on its own rows."""
    for node in fgraph.toposort():
        if not (isinstance(node.op, Sum) and node in fgraph.apply_nodes):
            continue
        (terms,), (total,) = node.inputs, node.outputs
        if not (isinstance(op_of(terms), ps.Switch) and is_elementwise(terms) and is_long(terms)):
            continue
        condition, *branches = terms.owner.inputs
        alone = len(fgraph.clients[terms]) == 1 and (terms.type.ndim, total.type.ndim) == (1, 0)
        if not (alone and terms.type.dtype == "float64" and isinstance(condition, Constant)):
            continue
        order = {other: i for i, other in enumerate(fgraph.toposort())}
        unmasked = reached(fgraph, [s for s in hiding_switches(fgraph) if not s.inputs[0].owner])
        nodes = _branch(terms.owner, order, unmasked)
        read = [x for n in (terms.owner, *nodes) for x in _by_rows(n)]
        if any(x.owner not in nodes and _needs_a_gate(x, unmasked) for x in read):
            continue
        # A gather would lose the check that undeclared lengths broadcast against each other.
        declared = all(x.type.shape in ((), (1,), terms.type.shape) for x in read)
        mixed = condition.data.any() and not condition.data.all()
        if declared and mixed and any(is_costly(n.outputs[0]) for n in nodes):
            rows = np.flatnonzero(condition.data), np.flatnonzero(condition.data == 0)
            first, second = (_on_rows(x, nodes, i) for x, i in zip(branches, rows))
            dtype = total.type.dtype
            replace(fgraph, total, first.sum(dtype=dtype) + second.sum(dtype=dtype))
