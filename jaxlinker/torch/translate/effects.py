"""What a translation does besides returning values: it draws random keys and asserts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from jaxlinker import ops
from jaxlinker.graph import Apply
from jaxlinker.ops import Tensor
from jaxlinker.ops.base import as_tensor
from jaxlinker.ops.seeds import FoldIn
from jaxlinker.pickles import Portable


class Effects:
    """The random key of one graph, the number of keys drawn from it, and its assertions.

    `lengths` holds those that depend on data, in the order of their marks.
    """

    def __init__(self, key: Tensor) -> None:
        self.key = key
        self.draws = 0
        self.assertions: list[Apply] = []
        self.lengths: list[Tensor] = []

    def next_key(self) -> Tensor:
        """Return the key for the next call, or for the next step of a loop."""
        return FoldIn()(self.key, 0)

    def guarded(self, outputs: list[Any]) -> list[Any]:
        """Return the outputs, of which the first now depends on every assertion."""
        if not (outputs and self.assertions):
            return outputs
        first = as_tensor(outputs[0])
        for node in self.assertions:
            condition = node.inputs[1]
            made = Tensor(first.type)
            first = Apply(node.op, [first, condition], [made], node.source).outputs[0]
        return [first, *outputs[1:]]


_effects: ContextVar[Effects] = ContextVar("effects")


@contextmanager
def recording(key: Tensor) -> Iterator[Effects]:
    """Gather the effects of the translations that run inside."""
    effects = Effects(key)
    token = _effects.set(effects)
    try:
        yield effects
    finally:
        _effects.reset(token)


@contextmanager
def drawing_from(key: Tensor) -> Iterator[None]:
    """Let the translations that run inside draw from `key` alone."""
    outer = _effects.get()
    with recording(key) as inner:
        yield
    outer.assertions += inner.assertions


def fresh_key() -> Tensor:
    """Return a random key, as two uint32 words, that no other node and no other call has."""
    effects = _effects.get()
    effects.draws += 1
    return FoldIn()(effects.key, effects.draws)


def within(step: Any, body: Callable[..., list[Any]], *inputs: Any) -> list[Any]:
    """Translate a branch or the body of a loop, which draws other keys at each `step`."""
    outer = _effects.get()
    with recording(FoldIn()(FoldIn()(outer.key, outer.draws + 1), step)) as inner:
        outputs = inner.guarded(body(*inputs))
    outer.draws += bool(inner.draws)
    return outputs


def note_length(length: Tensor) -> None:
    """Keep a length that depends on data."""
    _effects.get().lengths.append(length)


class InvalidValue(Portable, ValueError):
    """A ValueError of PyTorch's Python code, which unlike a node's stays one."""

    pickled_as = "invalid value"


def assert_that(condition: Any, message: str, error: type[Exception] = RuntimeError) -> None:
    """Make a call raise `error` unless all of `condition` is true."""
    node = ops.check(0, condition, message, error).owner
    assert node is not None
    _effects.get().assertions.append(node)
