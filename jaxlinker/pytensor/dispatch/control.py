"""Lowerings of branches, assertions, inner graphs, and Ops that only steer gradients."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from pytensor import gradient
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.graph import Apply
from pytensor.link.jax.ops import JAXOp
from pytensor.raise_op import CheckAndRaise

from jaxlinker.dispatch.control import lower_cond
from jaxlinker.lowering import control
from jaxlinker.lowering.control import truth, with_inner_graphs
from jaxlinker.lowering.fallback import with_checked_pullback
from jaxlinker.lowering.masked import Masked, NoFixedShape
from jaxlinker.lowering.registry import EVERY_INPUT, Link, Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import current_scope, is_concrete, require
from jaxlinker.lowering.values import Array, Value, cast, is_known, to_device
from jaxlinker.ops.control import Cond
from jaxlinker.pytensor.dispatch.basic import lower_identity
from jaxlinker.pytensor.foreign import SymbolicMethods
from jaxlinker.pytensor.versions import IfElse, LazyIfElse

jax_funcify.register(DeepCopyOp, lower_identity)
jax_funcify.register(TypeCastingOp, lower_identity)


@jax_funcify.register(gradient.ZeroGrad)
@jax_funcify.register(gradient.DisconnectedGrad)
def lower_zero_grad(op: gradient.ZeroGrad | gradient.DisconnectedGrad) -> Lowering:
    return Lowering(jax.lax.stop_gradient)


def _on_cotangent(change: Callable[[jax.Array], jax.Array]) -> Lowering:
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (change(cotangent),))
    return Lowering(identity)


@jax_funcify.register(gradient.GradClip)
def lower_grad_clip(op: gradient.GradClip) -> Lowering:
    return _on_cotangent(lambda g: jnp.clip(g, op.clip_lower_bound, op.clip_upper_bound))


@jax_funcify.register(gradient.GradScale)
def lower_grad_scale(op: gradient.GradScale) -> Lowering:
    return _on_cotangent(lambda g: cast(op.multiplier * g, g.dtype))


@jax_funcify.register(CheckAndRaise)
def lower_check(op: CheckAndRaise) -> Lowering:
    def check(value: Value, *conditions: Array) -> Value:
        for condition in conditions:
            condition = cast(condition, bool)
            require(condition, op.exc_type, op.msg)
            # With checks off, a bad parameter gives a log density of -inf, as in PyMC.
            silent = not (is_known(condition) or current_scope().checking)
            if silent and getattr(op, "can_be_replaced_by_ninf", False):
                if isinstance(value, Masked):
                    raise NoFixedShape
                value = jnp.where(condition, value, -jnp.inf)
        return value

    return Lowering(check, peek=EVERY_INPUT, masked=check)


@jax_funcify.register(IfElse)
def lower_if_else(op: Any) -> Lowering:
    # A rewrite has moved the work that only one branch needs into a LazyIfElse.
    def if_else(condition: Array, *values: Value) -> Value:
        first, second = list(values[: op.n_outs]), list(values[op.n_outs :])
        if is_known(condition):
            return pack(first if condition else second)
        branches = (lambda: to_device(first)), (lambda: to_device(second))
        return pack(control.cond(truth(condition), *branches))

    return control.Branch(if_else, peek=EVERY_INPUT)


@jax_funcify.register(LazyIfElse)
def lower_lazy_if_else(op: LazyIfElse, link: Link) -> Callable[..., Value]:
    return lower_cond(Cond(op.true_branch.fgraph, op.false_branch.fgraph), link)


def has_own_gradient(op: OpFromGraph) -> bool:
    """Whether the user gave an OpFromGraph a gradient other than that of its inner graph."""
    return op.pullback_overrides is not None


@jax_funcify.register(OpFromGraph)
def lower_op_from_graph(op: OpFromGraph, node: Apply, link: Link) -> Lowering:
    inner = link(op.fgraph.inputs, op.fgraph.outputs)
    symbolic = SymbolicMethods(node, link) if has_own_gradient(op) else None

    def op_from_graph(*inputs: Value) -> Value:
        if symbolic and not (current_scope().direct or is_concrete()):
            return pack(with_checked_pullback(lambda xs: inner(*xs), symbolic.pullback, [*inputs]))
        return pack(inner(*inputs))

    return with_inner_graphs(op_from_graph, inner)


@jax_funcify.register(JAXOp)
def lower_wrapped_jax(op: JAXOp) -> Lowering:
    return Lowering(op.perform_jax)
