"""Lowerings of Ops that take derivatives, or stop them."""

from typing import NoReturn

import jax
import jax.numpy as jnp

from jaxlinker.dispatch.elementwise import broadcasting
from jaxlinker.lowering import control
from jaxlinker.lowering.control import with_inner_graphs
from jaxlinker.lowering.registry import EVERY_INPUT, Link, Lowering, jax_funcify, pack
from jaxlinker.lowering.scope import Scope, current_scope, entering
from jaxlinker.lowering.values import Value, cast, is_known, to_device
from jaxlinker.numerics import varying
from jaxlinker.ops import gradients as ops

_Arrays = list[jax.Array]
_Residuals = tuple[_Arrays, list[Value]]  # The results, and the other traced inputs of `backward`.


@jax_funcify.register(ops.StopGradient)
def lower_stop_gradient(op: ops.StopGradient) -> Lowering:
    return broadcasting(jax.lax.stop_gradient)


@jax_funcify.register(ops.RefuseGradient)
def lower_refuse_gradient(op: ops.RefuseGradient) -> Lowering:
    def refuse(primals: object, tangents: object) -> NoReturn:
        raise NotImplementedError(op.message)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return Lowering(lambda x: identity(to_device(x)))


def _may_be_differentiated() -> bool:
    return not (current_scope().direct or current_scope().concrete)


@jax.custom_jvp
def _keep_gradient(new: jax.Array, old: jax.Array) -> jax.Array:
    return new


_keep_gradient.defjvp(lambda x, dx: (_keep_gradient(*x), cast(dx[1], x[0].dtype)))


@jax_funcify.register(ops.KeepGradient)
def lower_keep_gradient(op: ops.KeepGradient) -> Lowering:
    def keep(new: jax.Array, old: jax.Array) -> jax.Array:
        return _keep_gradient(*varying.alike((jax.lax.stop_gradient(new), old)))

    return broadcasting(keep)


@jax_funcify.register(ops.CustomGradient)
def lower_custom_gradient(op: ops.CustomGradient, link: Link) -> Lowering:
    graph = link(op.backward.inputs, op.backward.outputs)
    split = op.n_results + len(op.backward.outputs)

    def custom_gradient(*inputs: Value) -> Value:
        if not _may_be_differentiated():
            return pack(inputs[: op.n_results])
        inputs = varying.alike(inputs)
        results, primals = to_device([[*inputs[: op.n_results]], [*inputs[op.n_results : split]]])
        known = [x if is_known(x) else None for x in inputs[split:]]
        dtypes = [x.dtype for x in primals]

        def forward(
            results: _Arrays, primals: _Arrays, traced: list[Value]
        ) -> tuple[_Arrays, _Residuals]:
            outputs = attach(results, primals, traced)  # For second derivatives.
            return outputs, (outputs, traced)

        def backward(saved: _Residuals, cotangents: _Arrays) -> tuple[None, _Arrays, None]:
            read = [old if new is None else new for old, new in zip(known, saved[1])]
            with entering(Scope()):
                found = graph(*map(jnp.conj, cotangents), *saved[0], *read)
            gradients = [jnp.conj(cast(g, dtype)) for g, dtype in zip(found, dtypes)]
            return None, varying.alike((gradients, cotangents))[0], None

        attach = jax.custom_vjp(lambda results, primals, traced: results)
        attach.defvjp(forward, backward)
        return pack(attach(results, primals, [None if is_known(x) else x for x in inputs[split:]]))

    return Lowering(custom_gradient, peek=EVERY_INPUT)


@jax_funcify.register(ops.Checkpoint)
def lower_checkpoint(op: ops.Checkpoint, link: Link) -> Lowering:
    graph = link(op.graph.inputs, op.graph.outputs)

    def checkpoint(*inputs: Value) -> Value:
        # The status of a check could not leave ``jax.checkpoint``.
        if current_scope().table is None and _may_be_differentiated():
            return pack(jax.checkpoint(lambda: graph(*inputs))())
        return pack(graph(*inputs))

    return with_inner_graphs(checkpoint, graph)


@jax_funcify.register(ops.Pullback)
def lower_pullback(op: ops.Pullback, link: Link) -> Lowering:
    graph, count = link(op.graph.inputs, op.graph.outputs), len(op.graph.outputs)

    def pullback(*values: Value) -> Value:
        cotangents, inputs = to_device(values[:count]), values[count:]
        primals, fixed = to_device(inputs[: op.n_primals]), inputs[op.n_primals :]
        with entering(Scope()):  # The forward pass made the checks.
            results, transposed = jax.vjp(lambda *xs: graph(*xs, *fixed), *primals)
        return pack(transposed([cast(g, y.dtype) for g, y in zip(cotangents, results)]))

    return with_inner_graphs(pullback, graph, offset=count)


@jax_funcify.register(ops.Gradient)
def lower_gradient(op: ops.Gradient, link: Link) -> Lowering:
    graph = link(op.graph.inputs, op.graph.outputs)

    def gradient(*inputs: Value) -> Value:
        primals, fixed = to_device(inputs[: op.n_primals]), inputs[op.n_primals :]
        for x in primals:
            ops.require_differentiable(x.dtype, "one of wrt")

        def scalar(*xs: jax.Array) -> jax.Array:
            (y,) = graph(*xs, *fixed)
            ops.require_real_scalar(y.dtype, y.shape)
            return y

        return pack(control.grad(scalar, primals))

    return with_inner_graphs(gradient, graph)
