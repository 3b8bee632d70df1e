"""JAX's control flow and ``vmap``, in forms that carry `require` out of their bodies."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun

from jaxlinker.errors import TracedValueError
from jaxlinker.lowering.checks import FailedCheck, has_passed, least, passed
from jaxlinker.lowering.registry import EVERY_INPUT, Linked, Lowering
from jaxlinker.lowering.scope import (
    NeedsValue,
    Scope,
    Signal,
    StepScope,
    current_scope,
    current_step,
    entering,
)
from jaxlinker.lowering.values import Array, Operand, Value, cast, is_traced, to_device
from jaxlinker.numerics import bounded, varying

T = TypeVar("T")
Carry = TypeVar("Carry")
# What a while loop carries: the caller's carry and the condition for it, and the status.
_LoopState = tuple[tuple[Carry, Array], Any]


def with_inner_graphs(
    fn: Callable[..., Value], *inner: Linked, offset: int = 0, static: Sequence[int] = ()
) -> Lowering:
    """Return the lowering of a node whose inputs, from `offset` on, are those of inner graphs."""
    wanted = {offset + position for graph in inner for position in graph.wanted}
    eager = any(graph.eager for graph in inner)

    def on_alike(*inputs: Value) -> Value:
        return fn(*varying.alike(inputs))

    return Lowering(on_alike, static=static, peek=EVERY_INPUT, wanted=wanted, eager=eager)


class Branch(Lowering):
    """The lowering of a node that calls `cond` on its first input."""


def truth(predicate: Operand) -> Array:
    """Return an array of one element as a boolean scalar."""
    if np.size(predicate) != 1:
        raise ValueError(f"a condition must have one element, got shape {np.shape(predicate)}")
    return cast(predicate, bool).reshape(())


class _BodyChecks:
    """Runs the bodies of a loop or branch, and reports their status to the enclosing scope.

    Where checks are off a status is None, which JAX carries at no cost.
    """

    def __init__(self) -> None:
        self.scope = current_scope()
        self.passed = None if self.scope.table is None else passed()
        self.describe = current_step().describe
        self.used = False

    def call(self, body: Callable[..., T], *args: object) -> tuple[T, Any]:
        inner = replace(self.scope, concrete=False, stepwise=False, statuses=[])
        with entering(inner, StepScope(describe=self.describe)):
            result = body(*args)
        self.used |= bool(inner.statuses)
        return result, None if self.passed is None else inner.status()

    def first(self, earlier: jax.Array, later: jax.Array) -> jax.Array:
        return jnp.where(has_passed(earlier), later, earlier) if self.used else earlier

    def report(self, status: Any) -> None:
        if self.used:
            self.scope.statuses.append(least(status))


class TracedBody:
    """A body traced once, on arrays like `layouts`, so that its `results` can be seen first.

    A call replays the trace, with its checks.
    """

    def __init__(self, body: Callable[..., object], layouts: Sequence[object] = ()) -> None:
        checks = _BodyChecks()
        trace = jax.make_jaxpr(partial(checks.call, body), return_shape=True)
        self.closed, layout = trace(*layouts)
        self.results, self._structure = layout[0], jax.tree.structure(layout)
        self._has_checks = checks.used

    def __call__(self, *arguments: Array) -> Any:
        results, status = jax.tree.unflatten(self._structure, jaxpr_as_fun(self.closed)(*arguments))
        if self._has_checks:
            current_scope().statuses.append(status)
        return results


def eval_shape(body: Callable[..., object], *args: object) -> Any:
    """``jax.eval_shape``. No run-time check of the body is kept."""
    with entering(Scope()):
        return jax.eval_shape(body, *args)


def vmap(
    body: Callable[..., T], in_axes: int | Sequence[int | None] | None = 0, **options: Any
) -> Callable[..., T]:
    """``jax.vmap``."""

    def mapped(*args: object) -> T:
        checks = _BodyChecks()
        result, status = jax.vmap(lambda *a: checks.call(body, *a), in_axes, **options)(*args)
        checks.report(status)
        return result

    return mapped


def grad(body: Callable[..., jax.Array], primals: Sequence[Value]) -> list[jax.Array]:
    """``jax.grad`` of a real scalar, in all its arguments. On values, it goes step by step."""
    checks = _BodyChecks()
    checks.scope, outer = replace(checks.scope, transformed=True), checks.scope

    def checked(values: list[jax.Array]) -> tuple[jax.Array, object]:
        if not (outer.concrete or outer.stepwise):
            return checks.call(body, *values)
        with entering(Scope(checking=outer.checking, transformed=True, stepwise=True)):
            try:
                return body(*values), None
            except NeedsValue as request:  # All values are known, so it is their derivatives.
                refusal = TypeError(f"a step needs the value of what is differentiated: {request}")
                raise request.__cause__ or refusal from None

    gradients, status = jax.grad(checked, has_aux=True)(to_device(list(primals)))
    checks.report(status)
    return gradients


def scan(
    step: Callable[[Carry, Any], tuple[Carry, T]],
    init: Carry,
    xs: object,
    length: int,
    reverse: bool = False,
) -> tuple[Carry, T]:
    """``lax.scan``."""
    checks = _BodyChecks()

    def checked_step(state: tuple[Carry, Any], x: tuple[object, object]) -> tuple[Any, T]:
        (carry, y), status = checks.call(step, state[0], x[0])
        return (carry, checks.first(state[1], status)), y

    # JAX takes a symbolic length only from the sequences, so add a dummy one.
    is_symbolic = jax.export.is_symbolic_dim(length)
    sequences = xs, jnp.zeros(length, bool) if is_symbolic else None
    (carry, status), ys = varying.scan(
        checked_step, (init, checks.passed), sequences, None if is_symbolic else length, reverse
    )
    checks.report(status)
    return carry, ys


def while_loop(
    condition: Callable[[Carry], Array],
    body: Callable[[Carry], Carry],
    init: Carry,
    max_steps: int | None = None,
) -> Carry:
    """``lax.while_loop``. A failed check ends the loop, which might not end otherwise.

    With `max_steps` it ends there at the latest, and ``jax.grad`` can differentiate it.
    """
    limited = partial(bounded.while_loop, max_steps=max_steps or 0)
    loop = varying.while_loop if max_steps is None else limited
    checks = _BodyChecks()

    def advance(carry: Carry) -> tuple[Carry, Array]:
        carry = body(carry)
        return carry, condition(carry)

    def checked_body(state: _LoopState[Carry]) -> _LoopState[Carry]:
        return checks.call(advance, state[0][0])

    def checked_condition(state: _LoopState[Carry]) -> Array:
        (_, running), status = state
        return running if status is None else running & has_passed(status)

    running = condition(init)
    start = (init, running), None if checks.passed is None else checks.scope.status()
    (carry, _), status = loop(checked_condition, checked_body, start)
    checks.report(status)
    return carry


def defer(error: Exception, avoided: Operand) -> None:
    """Turn an error from tracing a body into a run-time check, which fails unless `avoided`."""
    if isinstance(error, Signal | TracedValueError | NotImplementedError):
        raise error
    current_scope().record(avoided, FailedCheck(lambda _: copy.copy(error), ""))


def cond(predicate: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """``lax.cond``, where a branch that cannot be traced fails only the calls that take it.

    Raises `NeedsValue` for the first input if the shapes of the branches differ.
    """
    if not is_traced(predicate):
        return if_true() if predicate else if_false()
    checks = _BodyChecks()
    traced = {}
    for taken, branch in ((True, if_true), (False, if_false)):
        try:
            traced[taken] = TracedBody(branch)
        except Exception as error:
            defer(error, predicate != taken)
    results = [body.results for body in traced.values()]
    shapes = [jax.tree.map(lambda leaf: leaf.shape, layout) for layout in results]
    if not shapes or shapes[0] != shapes[-1]:
        raise NeedsValue([0], "the branches have different shapes")
    dtypes = jax.tree.map(jnp.result_type, *results)

    def run(taken: bool) -> tuple[T, object]:
        if taken not in traced:
            return jax.tree.map(_failed_result, results[0], dtypes), checks.passed
        result, status = checks.call(traced[taken])
        return jax.tree.map(lambda x, dtype: jnp.asarray(x, dtype), result, dtypes), status

    result, status = varying.cond(predicate, partial(run, True), partial(run, False))
    checks.report(status)
    return result


def _failed_result(layout: jax.ShapeDtypeStruct, dtype: np.dtype) -> jax.Array:
    """Return NaNs or zeros for a branch that failed. A caller sees them if checks are off."""
    return jnp.full(layout.shape, jnp.nan if jnp.issubdtype(dtype, jnp.inexact) else 0, dtype)
