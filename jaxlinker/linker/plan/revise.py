"""Changing a program when tracing shows that a step needs more than its lowering declared."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from jax import errors

from jaxlinker.errors import is_located, with_context
from jaxlinker.graph import Node
from jaxlinker.linker.plan.describe import describe
from jaxlinker.linker.plan.program import Program, Step
from jaxlinker.linker.plan.stages import is_small
from jaxlinker.lowering.scope import NeedsSize, NeedsValue, Signal
from jaxlinker.lowering.values import Value, is_known, is_traced

T = TypeVar("T")
# JAX's ways to say that a value is needed, as for a shape or a branch.
ASKS_FOR_A_VALUE = (
    errors.ConcretizationTypeError,
    errors.NonConcreteBooleanIndexError,
    errors.TracerIntegerConversionError,
)


@dataclass(eq=False)
class Revise(Exception):
    """The one way back from tracing to planning: change the program, and trace it again.

    Either masked values from the nodes `unmask` met a use that needs their true shape, or `step`
    could not run on `inputs`. Then `cause` is its request or error, or None for a traced static
    input, and `is_fault` says whether that error would occur with known values too.
    """

    step: Step | None = None
    inputs: Sequence[Value] = ()
    cause: Exception | None = None
    is_fault: Callable[[], bool] = bool
    unmask: frozenset[Node] = frozenset()


def revised(program: Program, request: Revise) -> Program | None:
    """Return the program with the least change that might let it run, if one is left."""
    step, cause, inputs = request.step, request.cause, request.inputs
    if step is None:
        sources = [s for s in program.steps if s.node in request.unmask]
        return program.with_steps({s: replace(s, may_mask=False) for s in sources})
    if isinstance(cause, NeedsSize):
        return program.with_size(step)
    if cause is None:
        return None
    if isinstance(cause, NeedsValue):
        static = step.static.union(cause.positions)
    else:
        small = [i for i, x in enumerate(inputs) if is_small(x) or type(x) in (bool, int)]
        static = step.static.union(small)
    unknown = frozenset(i for i, x in enumerate(inputs) if not is_known(x))
    if static != step.static:
        change = partial(replace, static=static)
    elif isinstance(cause, NeedsValue) and step.has_inner_graph and not unknown <= step.wanted:
        change = partial(replace, wanted=step.wanted | unknown)
    elif not step.eager:
        is_jax = isinstance(cause, (Signal, *ASKS_FOR_A_VALUE))
        change = partial(replace, eager=True, calls_python=bool(unknown) and not is_jax)
    else:
        return None
    return program.with_steps({s: change(s) for s in program.steps if s.node is step.node})


def with_revisions(
    program: Program,
    attempt: Callable[[Program], T],
    last_resort: Callable[[Program, Revise], Program | None] = lambda *_: None,
) -> tuple[Program, T]:
    """Run `attempt`, revising the program until it works. Return that program and the result.

    If no revision helps a lowering that declares nothing, its first error is raised. If a value
    is needed that is traced here, `NeedsValue` passes the request to whoever traces it.
    """
    first_failures: dict[Node, Revise] = {}
    explained: Exception | None = None
    while True:
        try:
            return program, attempt(program)
        except Revise as caught:
            request = caught
        step, cause = request.step, request.cause
        if isinstance(cause, NeedsValue):
            explained = cause if str(cause) else explained
        elif step is not None and cause is not None and not isinstance(cause, Signal):
            first_failures.setdefault(step.node, request)
        if (changed := revised(program, request) or last_resort(program, request)) is None:
            break
        program = changed
    assert step is not None
    first = first_failures.get(step.node)
    if first is not None and first.cause is not None:
        if (cause is not None and not is_traced(request.inputs)) or first.is_fault():
            raise first.cause
        explained = first.cause
        reason = f"{type(explained).__name__}: {explained}"
    else:
        reason = str(explained or "")
    named = explained is not None and is_located(explained)
    where = "" if named else describe(program.dialect, step.node, request.inputs)
    raise with_context(NeedsValue(reason=reason), where) from (first.cause if first else None)
