"""Lowerings of Ops that take derivatives, or stop them."""

from typing import Any

import jax

from jaxlinker.dispatch.control import around
from jaxlinker.dispatch.elementwise import broadcasting
from jaxlinker.dispatch.registry import Lowering, jax_funcify, pack
from jaxlinker.dispatch.scope import Scope, entering
from jaxlinker.dispatch.values import cast, to_device
from jaxlinker.ops.gradients import Pullback, RefuseGradient, StopGradient


@jax_funcify.register(StopGradient)
def lower_stop_gradient(op: StopGradient) -> Lowering:
    return broadcasting(jax.lax.stop_gradient)


@jax_funcify.register(RefuseGradient)
def lower_refuse_gradient(op: RefuseGradient) -> Lowering:
    def refuse(primals: Any, tangents: Any) -> Any:
        raise NotImplementedError(op.message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return Lowering(lambda x: identity(to_device(x)))


@jax_funcify.register(Pullback)
def lower_pullback(op: Pullback, link: Any) -> Lowering:
    graph = link(op.graph.inputs, op.graph.outputs)

    def pullback(cotangent: Any, *inputs: Any) -> Any:
        primals, fixed = to_device(inputs[: op.n_primals]), inputs[op.n_primals :]
        with entering(Scope()):  # The forward pass made the checks.
            result, transposed = jax.vjp(lambda *moving: graph(*moving, *fixed)[0], *primals)
        return pack(transposed(cast(to_device(cotangent), result.dtype)))

    return around(pullback, graph, offset=1)
