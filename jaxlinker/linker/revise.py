"""Changing a program when tracing shows that a step needs more than its lowering declared."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax
import numpy as np

from jaxlinker.dispatch.scope import NeedsSize, NeedsValue, Signal, with_context
from jaxlinker.dispatch.values import is_known
from jaxlinker.linker.program import Program, Step
from jaxlinker.linker.report import describe

T = TypeVar("T")
_SMALL_SIZE = 8


class Stuck(Exception):
    """A step could not run. `cause` is its request or error, or None for a traced static input."""

    def __init__(self, step: Step, inputs: list[Any], cause: Exception | None) -> None:
        self.step, self.inputs, self.cause = step, inputs, cause


class Unmask(Exception):
    """A masked value from one of the nodes `origins` met a use that needs its true shape."""

    def __init__(self, origins: frozenset[Any]) -> None:
        self.origins = origins


def is_small(value: Any) -> bool:
    """Whether a value is the kind that sizes are made of, and so worth recompiling for."""
    if not isinstance(value, jax.Array | jax.ShapeDtypeStruct | np.ndarray):
        return False
    if value.ndim == 0:
        return value.dtype.kind in "biu"
    return value.ndim == 1 and value.dtype.kind in "iu" and value.size <= _SMALL_SIZE


def _revised(program: Program, stuck: Stuck) -> Program | None:
    """Return the program with the least change that might let a step run, if one is left."""
    step, cause = stuck.step, stuck.cause
    if isinstance(cause, NeedsSize):
        return program.with_size(step)
    if cause is None:
        return None
    if isinstance(cause, NeedsValue):
        static = step.static.union(cause.positions)
    else:
        small = [i for i, x in enumerate(stuck.inputs) if is_small(x) or type(x) in (bool, int)]
        static = step.static.union(small)
    unknown = frozenset(i for i, x in enumerate(stuck.inputs) if not is_known(x))
    if static != step.static:
        changes: dict[str, Any] = {"static": static}
    elif isinstance(cause, NeedsValue) and step.has_inner_graph and not unknown <= step.wanted:
        changes = {"wanted": step.wanted | unknown}
    elif not step.eager:
        changes = {"eager": True}
    else:
        return None
    twins = [other for other in program.steps if other.node is step.node]
    return program.with_steps({twin: replace(twin, **changes) for twin in twins})


def with_revisions(program: Program, attempt: Callable[[Program], T]) -> tuple[Program, T]:
    """Run `attempt`, revising the program until it works. Return that program and the result.

    If no revision helps a lowering that declares nothing, its first error is raised. If a value
    is needed that is traced here, `NeedsValue` passes the request to whoever traces it.
    """
    first_errors: dict[Any, Exception] = {}
    reason = ""
    while True:
        try:
            return program, attempt(program)
        except Unmask as unmask:
            sources = [s for s in program.steps if s.node in unmask.origins]
            program = program.with_steps({s: replace(s, may_mask=False) for s in sources})
            continue
        except Stuck as caught:
            stuck = caught
        node, cause = stuck.step.node, stuck.cause
        if isinstance(cause, NeedsValue):
            reason = str(cause) or reason
        elif cause is not None and not isinstance(cause, Signal):
            first_errors.setdefault(node, cause)
        revised = _revised(program, stuck)
        if revised is not None:
            program = revised
            continue
        first = first_errors.get(node)
        if first is not None and cause is not None and not _has_tracers(stuck):
            raise first
        reason = reason if first is None else f"{type(first).__name__}: {first}"
        request = NeedsValue(reason=reason)
        if "  in node " not in reason:
            with_context(request, describe(program.dialect, node, stuck.inputs))
        raise request from first


def _has_tracers(stuck: Stuck) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(stuck.inputs))
