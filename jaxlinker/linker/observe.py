"""Watching the linker's loop, in inner graphs too."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

from jaxlinker.linker.program import Program, Step


class Observer:
    """Sees every step that is traced or run. What is compiled meanwhile is kept apart."""

    def __init__(self) -> None:
        self.revisions: dict[Any, Any] = {}

    def inside(self, step: Step) -> AbstractContextManager[None]:
        """Return the context in which a step runs."""
        return nullcontext()

    def saw(
        self, program: Program, step: Step, inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> None:
        """Take note of a step's values."""

    def called(
        self,
        step: Step,
        fn: Callable[..., Any],
        inputs: Sequence[Any],
        arguments: Sequence[Any],
        outputs: Sequence[Any],
    ) -> None:
        """Take note of a call of a step's lowering, which got `arguments` for its `inputs`."""

    def compiled(self, variant: Any) -> None:
        """Take note of a compiled stage."""

    def resolve(self, value: Any) -> Any:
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
