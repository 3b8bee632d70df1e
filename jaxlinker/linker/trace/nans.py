"""Finding the node that makes a NaN or an infinity."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxlinker.linker.plan.describe import describe
from jaxlinker.linker.plan.program import Program, Step
from jaxlinker.linker.trace.observe import Observer, observing
from jaxlinker.lowering.checks import FailedCheck
from jaxlinker.lowering.masked import Masked
from jaxlinker.lowering.scope import current_scope
from jaxlinker.lowering.values import Array, Value, is_known, is_traced

_NOUNS = {"isnan": "a NaN", "isinf": "an infinity"}
# Which of "isnan" and "isinf" must be false for all results of a direct call.
wanted: ContextVar[tuple[str, ...]] = ContextVar("debug_nans", default=())


def debug_nans() -> AbstractContextManager[None]:
    """Return a context manager that [finds the source of a NaN](explain.md#find-a-nan).

    Inside it, a direct call whose result holds a NaN or an infinity raises `FloatingPointError`.
    The error names the first node that made such a value, and the line that built that node. It
    has no effect under `jax.jit`.

    Examples:
        >>> x = jl.scalar("x")
        >>> f = jl.function([x], jl.log(x) + 1)
        >>> with jl.debug_nans():
        ...     f(-1.0)
        Traceback (most recent call last):
        FloatingPointError: a node made a NaN
          in node log
        ...
    """
    return looking_for("isnan", "isinf")


@contextmanager
def looking_for(*tests: str) -> Iterator[None]:
    """Add to the `wanted` tests."""
    token = wanted.set((*wanted.get(), *tests))
    try:
        yield
    finally:
        wanted.reset(token)


def _holds(test: str, values: Value) -> bool | Array:
    """Whether ``isnan`` or ``isinf`` is true anywhere in `values`."""
    found: bool | Array = False
    for x in jax.tree.leaves(values):
        x = jnp.where(x.valid, x.data, 0) if isinstance(x, Masked) else x
        if jnp.issubdtype(getattr(x, "dtype", type(x)), jnp.inexact):
            found = found | getattr(np if is_known(x) else jnp, test)(x).any()
    return found


class _Search(Observer):
    """Checks that no step makes a NaN or an infinity of inputs that hold none."""

    def __init__(self, tests: dict[str, str]) -> None:
        super().__init__()
        self.tests = tests

    def saw(
        self, program: Program, step: Step, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        # A node that picks a constant -inf, as a log density does, is where that value starts.
        folded = is_known(outputs) or not is_traced(inputs)
        given = inputs if folded else [x for x in inputs if not is_known(x)]
        for test, noun in self.tests.items():
            made = _holds(test, outputs)
            if made is False:
                continue
            fine = _holds(test, given) | ~made
            where = describe(program.dialect, step.node, inputs)
            check = FailedCheck(FloatingPointError, f"a node made {noun}", where=where)
            if is_traced(fine) or not current_scope().concrete:
                current_scope().record(fine, check)
            elif not fine:
                raise FloatingPointError(check.message)


def checked_run(
    program: Program, run: Callable[[Sequence[Value]], list[Value]], values: Sequence[Value]
) -> list[Value]:
    """Return ``run(values)`` if that is finite, and else name the node or argument at fault."""
    asked = wanted.get()
    token = wanted.set(())
    try:
        outputs = run(values)
        tests = {test: _NOUNS[test] for test in _NOUNS if test in asked and _holds(test, outputs)}
        if not tests:
            return outputs
        with observing(_Search(tests)):
            run(values)
    finally:
        wanted.reset(token)
    names = [
        f"argument {program.dialect.label(variable) or i!r}"
        for i, (variable, value) in enumerate(zip(program.inputs, values))
        if any(_holds(test, value) for test in tests)
    ]
    source = " or ".join(names) or "a constant"
    raise FloatingPointError(f"{' and '.join(tests.values())} in the result came from {source}")
