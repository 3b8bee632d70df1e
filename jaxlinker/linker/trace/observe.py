"""Hooks into the linker's loop, in inner graphs too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import jax

from jaxlinker.linker.plan.program import Program, Step
from jaxlinker.linker.plan.stages import Stage
from jaxlinker.lowering.values import Value


class Observer:
    """Sees every step that is traced or run. What is compiled meanwhile is cached separately."""

    def __init__(self) -> None:
        # The cache of each `LinkedGraph` that has run under this observer.
        self.revisions: dict[object, Any] = {}

    def inside(self, step: Step) -> AbstractContextManager[None]:
        """Return the context in which a step runs."""
        return nullcontext()

    def saw(
        self, program: Program, step: Step, inputs: Sequence[Value], outputs: Sequence[Value]
    ) -> None:
        """Take note of a step's values."""

    def called(
        self,
        step: Step,
        fn: Callable[..., Value],
        inputs: Sequence[Value],
        arguments: Sequence[Value],
        outputs: Sequence[Value],
    ) -> Sequence[Value]:
        """Return the outputs of a step's lowering, which got `arguments` for its `inputs`."""
        return outputs

    def compiled(self, stage: Stage, compiled: jax.stages.Compiled) -> None:
        """Take note of a compiled stage."""

    def resolve(self, value: Value) -> Value:
        """Return what can stand for a traced value at compile time, or else that value."""
        return value


current: ContextVar[Observer | None] = ContextVar("observer", default=None)


@contextmanager
def observing(observer: Observer | None) -> Iterator[None]:
    """Make `observer` the current one."""
    token = current.set(observer)
    try:
        yield
    finally:
        current.reset(token)
