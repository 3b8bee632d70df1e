"""Falls back to the original graph when a regrouped sum is not finite.

Regrouping keeps finite results, but may change which of NaN and the infinities comes out, and a
partial sum can overflow where no row does.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from pytensor.graph import Apply, Constant, Op, Variable
from pytensor.graph.op import OutputStorageType
from pytensor.raise_op import CheckAndRaise

from jaxlinker.graph import toposort
from jaxlinker.graph.protocols import Port
from jaxlinker.lowering import control
from jaxlinker.lowering.registry import Link, Lowering, jax_funcify
from jaxlinker.pickles import Portable
from jaxlinker.pytensor.dialect import PyTensorGraph
from jaxlinker.pytensor.foreign import run_node


def evaluate_in_python(output: Port, inputs: Mapping[Port, np.ndarray]) -> np.ndarray:
    """Evaluate a graph node by node, with no rewrites."""
    values = dict(inputs)
    for node in toposort([output], list(inputs)):
        operands = [x.data if isinstance(x, Constant) else values[x] for x in node.inputs]
        values.update(zip(node.outputs, run_node(node, operands)))
    return values[output]


class IfFinite(Portable, Op):
    """Returns its first input if that is finite, and otherwise the graph `plain` of the others."""

    def __init__(self, plain: PyTensorGraph) -> None:
        self.plain = plain

    def make_node(self, *inputs: Variable) -> Apply:
        return Apply(self, inputs, [inputs[0].type()])

    def perform(
        self, node: Apply, inputs: Sequence[np.ndarray], outputs: OutputStorageType
    ) -> None:
        result, *others = inputs
        if not np.isfinite(result).all():
            result = evaluate_in_python(self.plain.outputs[0], dict(zip(self.plain.inputs, others)))
        outputs[0][0] = np.array(result)


@jax.custom_jvp
def _unless_differentiated(plain: jax.Array, tuned: jax.Array) -> jax.Array:
    return plain


@_unless_differentiated.defjvp
def _tuned_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # A sampler treats NaN and the infinities alike, so its gradient need not compile the fallback.
    return primals[1], tangents[1]


@jax_funcify.register(IfFinite)
def lower_if_finite(op: IfFinite, link: Link) -> Lowering:
    plain = link(op.plain.inputs, op.plain.outputs)

    def if_finite(tuned: jax.Array, *inputs: jax.Array) -> jax.Array:
        value, *others = map(jax.lax.stop_gradient, (tuned, *inputs))
        result = control.cond(jnp.isfinite(value).all(), lambda: value, lambda: plain(*others)[0])
        return _unless_differentiated(result, tuned)

    return Lowering(if_finite)


def if_finite(tuned: Variable, old: Variable, repeats: Callable[[Variable], bool]) -> Variable:
    """Return `tuned`, with a copy of `old` as its fallback.

    The copy recomputes those ancestors of `old` that `repeats` accepts, and takes others as inputs.
    """
    inputs: dict[Variable, Variable] = {}
    copies: dict[Variable, Variable] = {}
    stack = [old]
    while stack:
        x = stack.pop()
        if x in copies:
            continue
        if isinstance(x, Constant):
            copies[x] = x
        elif x is not old and (x.owner is None or not repeats(x)):
            copies[x] = inputs[x] = x.type()
        else:
            # The copy drops checks, since the tuned form makes them.
            is_check = isinstance(x.owner.op, CheckAndRaise)
            parts = x.owner.inputs[:1] if is_check else x.owner.inputs
            if missing := [part for part in parts if part not in copies]:
                stack += [x, *missing]
                continue
            parts = [copies[part] for part in parts]
            copies[x] = parts[0] if is_check else Apply(x.owner.op, parts, [x.type()]).outputs[0]
    if not inputs:
        return tuned
    plain = PyTensorGraph(list(inputs.values()), [copies[old]])
    return IfFinite(plain).make_node(tuned, *inputs).outputs[0]
