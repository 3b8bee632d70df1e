"""The side effects of translations: drawing random keys and adding run-time assertions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from jaxlinker import ops
from jaxlinker.graph import Apply
from jaxlinker.ops import Tensor
from jaxlinker.ops.base import as_tensor
from jaxlinker.ops.seeds import FoldIn
from jaxlinker.pickles import Portable
from jaxlinker.torch.translate.registry import Integer, Numeric

# Translates an inner FX graph: it takes the graph's inputs and returns its flat outputs.
Subgraph = Callable[..., list[Tensor]]


class Effects:
    """The random key of one graph, the number of keys drawn from it, and its assertions.

    `lengths` holds the lengths that depend on data, one for each call of ``marks.measured``.
    """

    def __init__(self, key: Tensor) -> None:
        self.key = key
        self.draws = 0
        self.assertions: list[Apply] = []
        self.lengths: list[Tensor] = []

    def next_key(self) -> Tensor:
        """Return the key for the next call, or for the next step of a loop."""
        return FoldIn()(self.key, 0)

    def with_assertions(self, outputs: list[Tensor]) -> list[Tensor]:
        """Make the first output depend on every assertion, which the graph would otherwise lack."""
        if not (outputs and self.assertions):
            return outputs
        first = as_tensor(outputs[0])
        for node in self.assertions:
            condition = node.inputs[1]
            first = Apply(node.op, [first, condition], [Tensor(first.type)], node.source).outputs[0]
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


def in_subgraph(step: Integer, body: Subgraph, *inputs: object) -> list[Tensor]:
    """Translate a branch or a loop's body, with its own assertions and keys for each `step`."""
    outer = _effects.get()
    with recording(FoldIn()(FoldIn()(outer.key, outer.draws + 1), step)) as inner:
        outputs = inner.with_assertions(body(*inputs))
    outer.draws += bool(inner.draws)
    return outputs


def record_length(length: Tensor) -> None:
    """Record a length that depends on data, so that a call can compute it."""
    _effects.get().lengths.append(length)


class InvalidValue(Portable, ValueError):
    """A ValueError of ``torch.distributions``. Those of Ops reach the user as RuntimeError."""

    pickled_as = "invalid value"


def assert_that(condition: Numeric, message: str, error: type[Exception] = RuntimeError) -> None:
    """Make a call raise `error` unless all of `condition` is true."""
    node = ops.check(0, condition, message, error).owner
    assert node is not None
    _effects.get().assertions.append(node)
